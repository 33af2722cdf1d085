"""What a test does on a machine that lacks something."""

import os

import pytest


def need(what, missing):
    """CI must run everything that needs no GPU."""
    if missing and os.environ.get("CI"):
        pytest.fail(f"{what}: {missing}")
    if missing:
        pytest.skip(missing)
