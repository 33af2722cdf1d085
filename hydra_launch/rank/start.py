"""The first moments of a rank, just forked: its log, its signals and its environment."""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from omegaconf import DictConfig

from hydra_launch.config.freeze import escaped
from hydra_launch.config.settings import DEFAULT_RESTARTS, Settings, read_settings
from hydra_launch.protocol import ATTEMPT_VARIABLE, CHANNEL_VARIABLE, LOOPBACK, RUN_DIR_VARIABLE, Arrived, ForkRank
from hydra_launch.rank import imports
from hydra_launch.runs.folder import RunFolder
from hydra_launch.runs.snapshot import Snapshot
from hydra_launch.training.supervisor_channel import channel


def main(task: ForkRank, pipe: int, page: int, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if task.rank:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Until it trains, a rank has nothing to save and may die of TERM. It goes on ignoring Slurm's warning, USR2.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ[CHANNEL_VARIABLE] = f"{pipe},{page},{os.fstat(page).st_ino}"
    if channel().page.must_stop:  # the supervisor's TERM may have come while it was still ignored
        signal.raise_signal(signal.SIGTERM)

    run = RunFolder(Path(task.run))
    os.chdir(run.record.cwd)
    config = run.load_config()
    settings = read_settings(config)
    _set_environment(task, run, settings)
    _fill_in(config, task, run)
    snapshot = Snapshot.open(run.code)
    first = [task.launcher_path, *snapshot.import_path]
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in snapshot.imports)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*first, os.environ.get("PYTHONPATH")]))
    os.environ[imports.CODE_VARIABLE] = json.dumps(
        {tree: str(run.code / copy) for tree, copy in snapshot.trees.items()}
    )

    if settings.is_script:
        os.set_inheritable(pipe, True)
        os.set_inheritable(page, True)
        channel().send(Arrived())
        _execute([str(word) for word in config.script], snapshot)
    from hydra_launch.rank.entry import run_entry

    os.set_inheritable(pipe, False)
    imports.redirect()
    run_entry(run, config, settings, snapshot, task.rendezvous.url)


def _set_environment(task: ForkRank, run: RunFolder, settings: Settings) -> None:
    """What torchrun would set, and a little more."""
    if task.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus)
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # Where `srun_args` bind each task to its GPU, that is its device 0.
    bound = bool(settings.profile and visible and "," not in visible)
    restarts = settings.max_restarts
    if restarts is None:
        restarts = 0 if settings.is_script else DEFAULT_RESTARTS
    values = {
        "RANK": task.rank,
        "ROLE_RANK": task.rank,
        "LOCAL_RANK": 0 if bound else task.local_rank,
        "GROUP_RANK": task.machine,
        "NODE_RANK": task.machine,
        "WORLD_SIZE": task.world_size,
        "ROLE_WORLD_SIZE": task.world_size,
        "LOCAL_WORLD_SIZE": task.world_size // task.machines,
        "GROUP_WORLD_SIZE": task.machines,
        "ROLE_NAME": "default",
        "MASTER_ADDR": task.rendezvous.host,
        "MASTER_PORT": task.rendezvous.port,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": task.attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        RUN_DIR_VARIABLE: run.path,
        ATTEMPT_VARIABLE: task.attempt,
    }
    os.environ.update({name: str(value) for name, value in values.items()})
    defaults = {"WANDB_RUN_ID": run.id, "WANDB_RESUME": "allow", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if task.rendezvous.host == LOOPBACK:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_nameindex()[0][1])
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _fill_in(config: DictConfig, task: ForkRank, run: RunFolder) -> None:
    # A key that the project defines itself, such as the `rank` of a LoRA, keeps its value.
    for key, name in {"gpu": "LOCAL_RANK", "rank": "RANK", "world_size": "WORLD_SIZE"}.items():
        if key not in config:
            config[key] = int(os.environ[name])
    config.machine_rank = task.machine
    config.dist_url = task.rendezvous.url
    config.output_dir = escaped(str(run.path))
    if config.slurm is not None:
        config.slurm.jobid = task.job_id


def _execute(script: list[str], snapshot: Snapshot) -> NoReturn:
    """Becomes the user's script, in a fresh interpreter."""
    program = script[0] if script[0] == "-m" or not os.path.exists(script[0]) else str(snapshot.copy_of(script[0]))
    if program == "-m":
        # `python -m` would put the working folder, with its live code, ahead of the snapshot.
        bootstrap = "import runpy, sys; del sys.path[0], sys.argv[0]; runpy._run_module_as_main(sys.argv[0])"
        command = [sys.executable, "-c", bootstrap, *script[1:]]
    else:
        command = [*([sys.executable] if program.endswith(".py") else []), program, *script[1:]]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
