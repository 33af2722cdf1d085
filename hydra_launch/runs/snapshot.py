"""The code as submitted, which every attempt runs.

Source files are copied. What lies beside them (data, compiled extensions) is linked, so that paths relative to
`__file__` still work.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hydra_launch.config.layout import BUNDLED
from hydra_launch.errors import UsageError
from hydra_launch.runs.files import read_json, write_json
from hydra_launch.runs.folder import OUTPUTS
from hydra_launch.runs.permissions import allowed_by, allowed_by_folders, restrict

MAX_FILES = 20_000
MAX_BYTES = 200_000_000

_CODE = (".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_SETTINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".json", ".jinja", ".gin")
_LARGEST_SETTINGS_FILE = 1_000_000
_CROWD = 500  # a folder with more entries than this that are not code holds data
_INDEX = ".snapshot.json"
# Each marks an environment, a snapshot, a run or a sweep, even a half-made one.
_NOT_CODE = ("pyvenv.cfg", "conda-meta", _INDEX, ".launching.json", "events/000001.json", "sweep.json", "run.json")
_FIRST_PARTS = {mark.partition("/")[0] for mark in _NOT_CODE}


@dataclass(frozen=True)
class Snapshot:
    path: Path
    trees: dict[str, str]  # each original folder, and where its copy lies within the snapshot
    imports: list[str]  # the original folders to import from, in order

    @staticmethod
    def open(path: Path) -> "Snapshot":
        if (index := read_json(path / _INDEX)) is None:
            raise UsageError(f"the run's code is missing from {path}. Take it anew with: resume RUN --new-code")
        return Snapshot(path, **index)

    def copy_of(self, original: str | Path) -> Path:
        """Where a file or folder lies in the snapshot, or else the original."""
        real = Path(original).expanduser().resolve()
        for tree, copy in self.trees.items():
            if real.is_relative_to(tree) and (found := self.path / copy / real.relative_to(tree)).exists():
                return found
        return Path(original)

    @property
    def import_path(self) -> list[str]:
        return [str(self.copy_of(folder)) for folder in self.imports]


@dataclass(frozen=True)
class Sources:
    """What a snapshot will hold. Gathered first, so that one past the limit is refused before anything exists."""

    files: dict[Path, list[str]]  # by tree
    imports: list[Path]

    @staticmethod
    def gather(homes: Sequence[Path]) -> "Sources":
        """`homes` are the folders that entries and scripts are imported from."""
        own = [home for home in homes if not _is_installed(home)]
        roots = list(dict.fromkeys(map(_project_root, own)))
        here = _project_root(Path.cwd())
        if any(root.is_relative_to(here) for root in roots):
            roots.insert(0, here)
        roots = [root for root in dict.fromkeys(roots) if not any(other in root.parents for other in roots)]
        files = {root: _within_limits(root, _source_files(root)) for root in roots}
        # An editable install of the project is on sys.path, and must give way to its copy.
        visible = (Path(entry).resolve() for entry in (".", *sys.path))
        inside = [path for path in visible if any(map(path.is_relative_to, roots)) and not _is_installed(path)]
        return Sources(files, list(dict.fromkeys([*own, *(path for path in inside if path.is_dir())])))

    @property
    def trees(self) -> dict[str, str]:
        return {str(root): f".tree-{number}" if number else "." for number, root in enumerate(self.files)}

    def write(self, path: Path) -> None:
        trees = self.trees
        path.mkdir(parents=True, exist_ok=True)
        for root, names in self.files.items():
            _copy_tree(root, names, path / trees[str(root)])
        write_json(path / _INDEX, {"trees": trees, "imports": [str(folder) for folder in self.imports]})


def git_state() -> dict[str, Any] | None:
    status = _git(Path.cwd(), "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    if status is None:
        return None
    lines = status.splitlines()
    headers = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    return {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": len(lines) > len(headers)}


def _git(folder: Path, *arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=folder, capture_output=True)
    return None if done.returncode else os.fsdecode(done.stdout)


def _is_installed(folder: Path) -> bool:
    return folder != BUNDLED and (
        bool({"site-packages", "dist-packages"} & set(folder.parts)) or folder == Path(os.__file__).parent
    )


def _project_root(folder: Path) -> Path:
    """The git repository that a folder belongs to, or else the folder."""
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)
    if top is None or "site-packages" in folder.parts or (top != folder and _git(folder, "check-ignore", ".")):
        return folder
    return top


def _source_files(root: Path) -> Iterator[str]:
    listing = (
        _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--directory")
        if (root / ".git").exists()
        else None
    )
    if listing is None:
        yield from _walk(root, "")
        return
    names = list(dict.fromkeys(listing.split("\0")[:-1]))
    # Untracked folders are walked here, where environments and data sets can be passed over unread.
    found = [name for folder in names if folder.endswith("/") for name in _walk(root, folder)]
    ignored = subprocess.run(
        ["git", "check-ignore", "-z", "--stdin"], cwd=root, input=os.fsencode("\0".join(found)), capture_output=True
    ).stdout
    yield from set(found) - set(os.fsdecode(ignored).split("\0"))
    marked = {os.path.dirname(name) for name in names if os.path.basename(name) in _NOT_CODE} - {""}
    committed_runs = tuple(f"{folder}/" for folder in marked if _is_not_code(root / folder))
    yield from _worth_copying(name for name in names if not name.endswith("/") and not name.startswith(committed_runs))
    if (root / ".gitmodules").exists():
        for module in (name for name in names if (root / name / ".git").is_file()):
            yield from (f"{module}/{name}" for name in _source_files(root / module))


def _walk(root: Path, prefix: str) -> Iterator[str]:
    if prefix.rpartition("/")[0].rpartition("/")[2].startswith(".") or not os.access(root / prefix, os.R_OK | os.X_OK):
        return
    with os.scandir(root / prefix) as scan:
        entries = list(islice(scan, _CROWD + 1))
        if len(entries) > _CROWD and not any(entry.name.endswith(_CODE) for entry in entries):
            return
        entries += scan
    if prefix and any(entry.name in _FIRST_PARTS for entry in entries) and _is_not_code(root / prefix):
        return
    yield from _worth_copying(prefix + entry.name for entry in entries if entry.is_file())
    for entry in entries:
        if entry.is_dir(follow_symlinks=False) and entry.name not in ("__pycache__", "node_modules"):
            yield from _walk(root, f"{prefix}{entry.name}/")


def _is_not_code(folder: Path) -> bool:
    """A project may have a `run.json` or a `sweep.json` of its own."""
    found = [mark for mark in _NOT_CODE if os.path.exists(folder / mark)]
    for name in {"run.json", "sweep.json"}.intersection(found):
        with contextlib.suppress(OSError):
            fields = read_json(folder / name)
            if not (isinstance(fields, dict) and {"format", "code"} <= fields.keys()):
                found.remove(name)
    return bool(found)


def _worth_copying(names: Iterable[str]) -> Iterator[str]:
    settings = defaultdict(list)
    for name in names:
        folder, _, base = name.rpartition("/")
        if name.endswith(_CODE):
            yield name
        elif name.endswith(_SETTINGS) and not base.startswith("."):
            settings[folder].append(name)
    yield from (name for group in settings.values() if len(group) <= _CROWD for name in group)


def _within_limits(root: Path, names: Iterable[str]) -> list[str]:
    kept, total = [], 0
    for name in names:
        try:
            size = os.stat(f"{root}/{name}").st_size
        except OSError:  # deleted but still tracked, or a broken link
            continue
        if size <= _LARGEST_SETTINGS_FILE or name.endswith(_CODE):
            kept.append(name)
            total += size
        if len(kept) > MAX_FILES or total > MAX_BYTES:
            raise UsageError(
                f"the code in {root} is past the snapshot's limit of {MAX_FILES:,} files or {MAX_BYTES // 10**6} MB"
                f" (reached at {name}).\nLaunch from the project's own folder, or list what is not code in .gitignore."
            )
    return kept


def _copy_tree(root: Path, names: list[str], target: Path) -> None:
    folders = {
        str(parent)
        for folder in {os.path.dirname(name) for name in names}
        for parent in (Path(folder), *Path(folder).parents)
    }
    target.mkdir(exist_ok=True)
    group = target.stat().st_gid
    restrict(target, allowed_by_folders(root, target))
    for folder in sorted(folders | {"."}):
        (target / folder).mkdir(exist_ok=True)
        restrict(target / folder, allowed_by((root / folder).stat(), group) | 0o700)
    for name in names:
        with open(f"{root}/{name}", "rb", buffering=0) as source:
            mode = allowed_by(os.fstat(source.fileno()), group)
            if os.path.islink(source.name):
                mode &= allowed_by_folders(Path(source.name), target)
            with open(os.open(f"{target}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as copy:
                copy.write(source.read())
    for folder in folders:
        others = set(os.listdir(root / folder)) - set(os.listdir(target / folder)) - {"__pycache__", OUTPUTS.name}
        for name in others if len(others) <= _CROWD else ():
            _stand_in_for(root / folder / name, target / folder / name)


def _stand_in_for(original: Path, place: Path) -> None:
    """Marks such as `.git` and `.project-root` too, or code that looks upwards for one would find the live project."""
    if original.name == ".git":
        place.mkdir()  # and no link, through which git would take the snapshot for its work tree
    elif not (original.name.startswith((".git", _INDEX)) or original in place.parents or _is_not_code(original)):
        place.symlink_to(original)
