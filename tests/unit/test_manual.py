"""The manual's commands and code, run as they are written."""

import re

import pytest

from hydra_launch.cli import arguments
from hydra_launch.config import keys
from support.manual import PAGES
from support.project import REPOSITORY


def test_reference_names_every_key_and_command():
    names = [*(set(keys.TOP) - {"launch"}), *(f"launch.{key}" for key in keys.LAUNCH), *arguments.COMMANDS]
    assert [name for name in names if f"`{name}" not in PAGES["reference.md"]] == []
    assert [key for key in (*keys.PROFILE, *keys.COMMON_OPTIONS) if f"`{key}`" not in PAGES["clusters.md"]] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    folder = REPOSITORY if (REPOSITORY / page).exists() else REPOSITORY / "docs"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = folder / (target or page)
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
            anchor
        )


@pytest.mark.parametrize("module", ["config/private_hydra.py", "config/private_omegaconf.py", "pytorch/private.py"])
def test_each_use_of_a_private_part_has_its_test(module):
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/*/test_private_*.py"))
    functions = re.findall(r"^def ([a-z]\w+)", (REPOSITORY / "hydra_launch" / module).read_text(), re.MULTILINE)
    assert functions and [name for name in functions if f"def test_{name}(" not in tests] == []
