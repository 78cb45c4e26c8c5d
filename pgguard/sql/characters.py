"""Codecs that add to Python's the characters that only Postgres has, such as EUC_JP's ①."""

import codecs
from functools import cache
from importlib.resources import files
from typing import Any, Final

PREFIX: Final = "pgguard_"


@cache
def _extras(base: str) -> tuple[dict[bytes, str], dict[str, bytes]]:
    lines = files("pgguard.sql").joinpath("characters.txt").read_text("ascii").splitlines()
    rows = [line.split() for line in lines if line.startswith(f"{base} ")]
    decoding = {bytes.fromhex(raw): chr(int(point, 16)) for _, raw, point in rows}
    return decoding, {character: raw for raw, character in decoding.items()}


@cache
def _handler(base: str, errors: str) -> str:
    """The name of an error handler that tries the extra characters before `errors`."""
    decoding, encoding = _extras(base)
    otherwise = codecs.lookup_error(errors)

    def handle(error: Any) -> tuple[str | bytes, int]:
        if isinstance(error, UnicodeDecodeError):
            for end in (error.start + 2, error.start + 3):
                if character := decoding.get(error.object[error.start : end]):
                    return character, end
        elif isinstance(error, UnicodeEncodeError):
            if raw := encoding.get(error.object[error.start]):
                return raw, error.start + 1
        return otherwise(error)

    name = f"{PREFIX}{base}_{errors}"
    codecs.register_error(name, handle)
    return name


def find_codec(name: str) -> codecs.CodecInfo | None:
    """For `codecs.register`: PREFIX and the name of one of Python's codecs."""
    if not name.startswith(PREFIX):
        return None
    base = name.removeprefix(PREFIX)

    def encode(text: str, errors: str = "strict") -> tuple[bytes, int]:
        return text.encode(base, _handler(base, errors)), len(text)

    def decode(data: Any, errors: str = "strict") -> tuple[str, int]:
        return str(data, base, _handler(base, errors)), len(data)

    return codecs.CodecInfo(encode, decode, name=name)
