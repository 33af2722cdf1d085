"""Finds the code that a run will execute, without importing it."""

import ast
import importlib.machinery
import importlib.util
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra_launch.config.layout import BUNDLED
from hydra_launch.errors import UsageError, suggestion

APP = "__main__"  # stands for the function in the entry of a Hydra app, which is run as a program


def is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location


def locate_entry(entry: str | None) -> Path:
    """The folder from which the entry's module is imported."""
    if not entry:
        raise UsageError("there is nothing to run. Give entry=module:function, or a script after --.")
    location, _, function = entry.rpartition(":")
    if not location or not function.isidentifier():
        raise UsageError(f"entry={entry} must be module:function or file.py:function.")
    file, root = _find_file(location) if is_file(location) else _find_module(location)
    if function != APP and file.suffix == ".py":
        _check_defines(file, function)
    return root


def locate_script(argv: Sequence[str]) -> Path | None:
    """The folder from which a script imports, or None for a program on PATH."""
    if argv[0] == "-m":
        if len(argv) < 2:
            raise UsageError("-- -m needs the name of a module.")
        return _find_module(argv[1])[1]
    if Path(argv[0]).name in ("python", "python3", "torchrun", "srun"):
        raise UsageError(f"leave out '{argv[0]}': after -- comes the script itself, or -m and a module.")
    if is_file(argv[0]) or not shutil.which(argv[0]):
        return _find_file(argv[0])[1]
    return None


class NotFound(UsageError):
    """The module may still exist in the environment that a profile sets up."""


def _find_file(name: str) -> tuple[Path, Path]:
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise UsageError(f"there is no file {name}.{suggestion(file.name, (p.name for p in file.parent.glob('*.py')))}")
    return file, file.parent


def _find_module(name: str) -> tuple[Path, Path]:
    parts = name.split(".")
    for folder in (Path.cwd(), *map(Path, sys.path), BUNDLED):
        path = folder.joinpath(*parts)
        for file in (path.with_name(f"{path.name}.py"), path / "__init__.py", path / "__main__.py"):
            if file.is_file():
                return file, folder.resolve()
    # An editable install may be found only by its import hook.
    spec = importlib.util.find_spec(parts[0]) if parts[0].isidentifier() else None
    if spec and spec.origin:
        file = Path(spec.origin)
        root = file.parents[1] if spec.submodule_search_locations else file.parent
        for part in parts[1:]:
            spec = spec and importlib.machinery.PathFinder.find_spec(part, spec.submodule_search_locations or [])
        if spec and spec.origin:
            return Path(spec.origin), root.resolve()
    raise NotFound(f"there is no module '{name}', in this folder or installed.")


def _check_defines(file: Path, function: str) -> None:
    try:
        module = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise UsageError(f"{file}, line {error.lineno}: {error.msg}") from error
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef) and not node.decorator_list)
    if any(node.name == function and not ast.unparse(node.args) for node in functions):
        raise UsageError(f"{function} in {file} must take the config: def {function}(cfg)")
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
            names.add(getattr(node, "asname", None) or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    if not names & {function, "*", "__getattr__"}:
        raise UsageError(f"{file} has no function '{function}'.{suggestion(function, names)}")
