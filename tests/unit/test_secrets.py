"""What counts as a secret, and who may read a copy."""

import stat

import pytest

from hydra_launch.config.names import folder_name
from hydra_launch.config.secrets import has_secret, masked_config, masked_text, masked_words
from hydra_launch.runs.snapshot import Sources


@pytest.mark.parametrize(
    "words",
    [
        ["+token=hunter2"],
        ["launch.env.HF_TOKEN=hunter2"],
        ["++db.password='hunter2 and more'"],
        ["+auth={user:me,apiKey:hunter2}"],
        ["train.py", "--api-key", "hunter2"],
        ["--wandb_key=hunter2"],
        ["+backend_token=hunter2"],
        ["--env=HF_TOKEN=hunter2"],
        ["+setup='export WANDB_API_KEY=hunter2'"],
        ["+url='https://example.org/data?token=hunter2'"],
        ["+url=https://me:hunter2@example.org/data"],
        ["+x=hf_hunter2hunter2hunter2hunter2"],
    ],
)
def test_secret_is_masked(words):
    assert "hunter2" not in repr([masked_words(words), masked_config({"script": words})]) and has_secret(words)


def test_all_below_a_secret_key_is_masked():
    assert "hunter2" not in repr(masked_config({"api_key": ["hunter2"], "credentials": {"key": "hunter2"}}))


def test_commands_that_differ_in_a_secret_get_two_folders_that_name_neither():
    names = {folder_name([f"train --token {value}"]) for value in ("hunter2", "hunter3")}
    assert len(names) == 2 and "hunter" not in repr(names)


def test_secret_in_a_line_of_shell_is_masked():
    assert (
        masked_text("export HF_TOKEN='a b'; login --token c --user d")
        == "export HF_TOKEN=***; login --token *** --user d"
    )


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer": "gpt2", "max_tokens": 512, "pad_token": "<pad>", "tokens_per_step": "1M", "key": "loss"},
        {"token": "${oc.env:TOKEN}", "password": None, "use_token": True, "secret": "???"},
        {"setup": ["export HF_TOKEN=$(cat ~/.token)", "git clone me@host:repo"], "script": ["--max-token", "12"]},
    ],
)
def test_these_are_no_secrets(config):
    assert not has_secret(config)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_copies_are_no_more_readable_than_their_sources_or_the_folders_above_them(tmp_path):
    root = tmp_path / "home/project"
    for name in ("open.py", "private/keys.yaml", "mine.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("")
    for path, bits in {root / "private": 0o700, root / "mine.py": 0o600, root.parent: 0o750}.items():
        path.chmod(bits)
    sources = Sources({root: ["open.py", "private/keys.yaml", "mine.py"]}, [root])
    sources.write(copy := tmp_path / "scratch/code")
    assert [mode(copy / name) & 0o077 for name in (".", "private", "mine.py", "open.py")] == [0o050, 0, 0, 0o044]
