"""The package's SQL files, and the answers that its queries give."""

import re
from functools import cache
from importlib.resources import files
from typing import TypeVar

import msgspec

Answer = TypeVar("Answer")


@cache
def _read(name: str) -> str:
    return files("pgguard.masking").joinpath(f"{name}.sql").read_text()


def sql(file: str, /, **parts: str) -> str:
    """With each @name@ replaced by its part, which is SQL."""
    return re.sub(r"@(\w+)@", lambda found: parts[found[1]], _read(file))


def decode(as_hex: bytes | str, form: type[Answer]) -> Answer:
    text = as_hex if isinstance(as_hex, str) else as_hex.decode()
    return msgspec.json.decode(bytes.fromhex(text), type=form)
