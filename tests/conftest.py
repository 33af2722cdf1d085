import contextlib
import json
import os
import shutil

import pytest
from hypothesis import settings

from support.lab import Lab, obstacle
from support.needs import need
from support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])


@pytest.fixture(scope="session")
def lab():
    """A cluster for each test process: Slurm's defaults, and no accounting."""
    need("Slurm", obstacle())
    with Lab(1 + WORKER) as lab:
        yield lab


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path / "my project")) as project:
        yield project


@pytest.fixture
def cluster(tmp_path, lab):
    """A project whose commands reach the test cluster."""
    with contextlib.closing(Project(tmp_path / "my project", lab)) as project:
        yield project
    lab.clear()


@pytest.fixture
def site(tmp_path):
    """Makes such a project on a cluster with other settings."""
    need("Slurm", obstacle())
    with contextlib.ExitStack() as stack:

        def make(**settings):
            lab = stack.enter_context(Lab(21 + WORKER, **settings))
            return stack.enter_context(contextlib.closing(Project(tmp_path / "my project", lab)))

        yield make


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The outcome of the workload when it is left alone. Test processes share what they have computed."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def outcome(ranks=1, epochs=3):
        known = shared / f"undisturbed-{ranks}-{epochs}.json"
        if not known.exists():
            project = Project(tmp_path_factory.mktemp("undisturbed"))
            project.train(f"num_gpus={ranks}", f"+epochs={epochs}")
            project.write("outcome.json", json.dumps(project.outcome())).replace(known)
        return tuple(json.loads(known.read_text()))

    return outcome


@pytest.fixture
def chromium():
    need("the page", None if shutil.which("chromium") else "chromium is not installed")
    return shutil.which("chromium")
