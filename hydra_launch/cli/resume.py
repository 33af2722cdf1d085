"""`hydra-launch resume`"""

import argparse

from hydra_launch.cli.start import dry_run, start
from hydra_launch.config.compose import App, Composer
from hydra_launch.config.overrides import parse_overrides
from hydra_launch.results.lookup import lookup_one
from hydra_launch.submit.resume import plan_resume


def resume(args: argparse.Namespace, app: App | None) -> int:
    plan = plan_resume(
        lookup_one(args.run), Composer(app or App.default()), parse_overrides(args.overrides), args.new_code
    )
    return dry_run(plan) if args.dry_run else start(plan, args.wait)
