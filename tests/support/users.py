"""A user who is not root."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from support.project import REPOSITORY, Project

USER = pwd.getpwnam("daemon")


@contextmanager
def ordinary_users_project(lab):
    """Its commands run as that user. They can start scripts, but have no torch."""
    with tempfile.TemporaryDirectory() as scratch, closing(Project(Path(scratch, "project"), lab)) as cluster:
        # The interpreter and this checkout may lie where only root can read, so the user gets copies.
        python = Path(scratch, "python")
        bulky = shutil.ignore_patterns("site-packages", "test", "__pycache__", "*.a", "config-*")
        shutil.copytree(
            sysconfig.get_path("stdlib"), python / "lib" / Path(sysconfig.get_path("stdlib")).name, ignore=bulky
        )
        for library in Path(sys.base_prefix, "lib").glob("libpython*.so*"):
            shutil.copy(library, python / "lib")
        (python / "bin").mkdir()
        shutil.copy(os.path.realpath(sys.executable), python / "bin/python")
        packages = Path(scratch, "site-packages")
        shutil.copytree(REPOSITORY / "hydra_launch", packages / "hydra_launch")
        shutil.copytree(REPOSITORY / "configs", packages / "hydra_launch/bundled/configs")
        for name in (
            "hydra",
            "omegaconf",
            "antlr4",
            "yaml",
            "submitit",
            "cloudpickle",
            "psutil",
            "packaging",
            "typing_extensions.py",
        ):
            if (source := Path(sysconfig.get_path("purelib"), name)).exists():
                (shutil.copytree if source.is_dir() else shutil.copy)(source, packages / name)
        subprocess.run(["chown", "-R", USER.pw_name, scratch], check=True)
        become = ["setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
        cluster.program = [*become, python / "bin/python", "-c", "from hydra_launch.commands.cli import main; main()"]
        cluster.env |= {
            "PYTHONPATH": str(packages),
            "LD_LIBRARY_PATH": str(python / "lib"),
            "HOME": scratch,
            "LOGNAME": USER.pw_name,
            "PATH": "/usr/bin:/bin",
        }

        yield cluster
        lab.clear()
