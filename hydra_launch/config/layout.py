"""Where the bundled configs and projects lie."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent

# A wheel carries them inside the package. In a checkout they lie beside it.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
