"""Where the bundled configs and projects lie, and the user's own profiles."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent

# A wheel carries them inside the package. In a checkout they lie beside it.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent


def user_configs() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hydra-launch"
