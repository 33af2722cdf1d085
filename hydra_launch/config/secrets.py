"""Recognises secrets in configs and command lines, so that they reach the code and nobody else."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|pwd|credentials?|(api|access|secret|private|auth|wandb)_?key)$"
)
# A tokenizer's own.
_HARMLESS_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|eot|special|image|placeholder|initializer)_token$"
)
_SECRET_VALUE = re.compile(r"\b(hf_|sk-|ghp_|github_pat_|glpat-|xox[bp]-)[\w-]{20,}|(?<=:)[^\s:/@$]+(?=@[\w.-]+)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(=)("[^"]*"|'[^']*'|\S+)|(--[\w-]+)(\s+)((?!--)\S+)""")
_ENTRY = re.compile(r"(?<=[{,])(\s*[\w-]+)(\s*:\s*)([^,{}]+)")  # of a dict in an override
_NO_SECRET = re.compile(r"""['"]?(\$|\\\$|(true|false|null|none|\?\?\?)['"]?$)""", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    last = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2]).lower()
    return bool(_SECRET_NAME.search(last)) and not _HARMLESS_NAME.search(last)


def masked_text(text: str) -> str:
    """For a line of shell or any other value."""

    def mask(match: re.Match[str]) -> str:
        name, between, value = filter(None, match.groups())
        return name + between + (MASK if _is_secret(name, value) else _ASSIGNMENT.sub(mask, value))

    text = _ASSIGNMENT.sub(mask, text)
    return _SECRET_VALUE.sub(lambda match: MASK if match[1] or "://" in text[: match.start()] else match[0], text)


def masked_words(words: Iterable[str]) -> list[str]:
    """For overrides, and a script's arguments."""
    return [
        MASK
        if before.startswith("--") and _is_secret(before, word) and not word.startswith("-")
        else _masked_word(word)
        for before, word in itertools.pairwise(["", *words])
    ]


@functools.lru_cache(2**16)
def _masked_word(word: str) -> str:
    name, equals, value = word.partition("=")
    if equals and _is_secret(name.lstrip("+~"), value):
        return f"{name}={MASK}"
    return _ENTRY.sub(_masked_entry, masked_text(word))


def masked_config(tree: Any, name: str = "") -> Any:
    if isinstance(tree, dict):
        is_within_one = is_secret_name(name) and not name.lower().endswith("token")  # which may be a tokenizer's
        return {key: masked_config(value, name if is_within_one else str(key)) for key, value in tree.items()}
    if isinstance(tree, list):
        is_words = not is_secret_name(name) and all(isinstance(item, str) for item in tree)
        return masked_words(tree) if is_words else [masked_config(item, name) for item in tree]
    if isinstance(tree, str):
        return MASK if _is_secret(name, tree) else masked_text(tree)
    # Counts such as `max_token` are no secret, but a password may be all digits.
    return MASK if type(tree) is int and tree >= 10**7 and is_secret_name(name) else tree


def has_secret(tree: Any) -> bool:
    return repr(masked_config(tree)) != repr(tree)


def _masked_entry(match: re.Match[str]) -> str:
    return f"{match[1]}{match[2]}{MASK}" if _is_secret(match[1].strip(), match[3]) else match[0]


def _is_secret(name: str, value: str) -> bool:
    """A variable's name is none, nor is a small number."""
    is_count = value.isdecimal() and len(value) < 8
    return bool(value) and is_secret_name(name) and not (is_count or _NO_SECRET.match(value))
