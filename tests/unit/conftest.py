import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_other_process(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a test that starts a process belongs in tests/local")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)
