"""Whatever folder of the project the code puts on `sys.path`, it imports from the snapshot. Needs no other package."""

import json
import os
import sys
from importlib import machinery

CODE_VARIABLE = "HYDRA_LAUNCH_CODE"  # as JSON, the copy of each folder that the snapshot took

_LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]
_THIS_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


class _Finder(machinery.FileFinder):
    """Turns to the live folder only for what the snapshot lacks, such as a module that the run itself generates."""

    def __init__(self, copy: str, live: str) -> None:
        super().__init__(copy, *_LOADERS)
        self._live = machinery.FileFinder(live, *_LOADERS)

    def find_spec(self, name: str, target: object = None) -> machinery.ModuleSpec | None:
        return super().find_spec(name) or self._live.find_spec(name)

    def invalidate_caches(self) -> None:
        self._live.invalidate_caches()


def redirect() -> None:
    copies: dict[str, str] = json.loads(os.environ.get(CODE_VARIABLE, "{}"))

    def finder_for(entry: str) -> _Finder:
        live = os.path.realpath(entry)
        for tree, copy in copies.items():
            if _is_within(live, tree) and not _is_within(live, _THIS_PACKAGE):
                frozen = os.path.normpath(os.path.join(copy, os.path.relpath(live, tree)))
                if os.path.isdir(frozen) and os.path.realpath(frozen) != live:
                    return _Finder(frozen, live)
        raise ImportError  # which leaves it to the next hook

    sys.path_hooks.insert(0, finder_for)
    for entry in list(sys.path_importer_cache):
        if any(_is_within(entry, tree) for tree in copies):
            del sys.path_importer_cache[entry]


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
