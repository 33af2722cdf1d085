"""A stream of Hugging Face's `datasets` keeps a position that was loaded, and begins every later pass there too."""

import sys
from typing import Any


def is_stream(value: Any) -> bool:
    """Until such a stream has given a row, its `state_dict` is still that of the pass before."""
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(value, module.IterableDataset)


def forget_position(value: Any) -> None:
    """Its next pass begins at its start."""
    if is_stream(value):
        value.load_state_dict(None)
