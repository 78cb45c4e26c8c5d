"""The keyed hashes that tie each line of the audit log to the one before.

Each process makes a run of its own, since two may share a file during a restart. A run's first line
names the last line that was written before it, which a small file beside the log remembers.
"""

import codecs
import hmac
import json
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

MIN_KEY_BYTES: Final = 16
MAX_KEY_BYTES: Final = 4096
_HEAD_BYTES: Final = 512
_LINK: Final = re.compile(
    rb',"chain":\{"run":"([0-9a-f]{16})","number":([0-9]{1,19}),"previous":"([0-9a-f]{64})"'
    rb'(,"mac":"([0-9a-f]{64})"\}\})\Z'
)
_LONGEST_LINK: Final = 256


class Position(NamedTuple):
    run: str
    number: int
    mac: str


class Link(NamedTuple):
    position: Position
    previous: str
    covered: bytes

    def is_genuine(self, keys: Sequence[bytes]) -> bool:
        return any(hmac.compare_digest(_mac(key, self.covered), self.position.mac) for key in keys)


def read_key(path: str) -> bytes:
    """Raises ValueError."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_KEY_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    key = content.removeprefix(codecs.BOM_UTF8).strip()
    if len(key) < MIN_KEY_BYTES or len(content) > MAX_KEY_BYTES:
        raise ValueError(
            f"{path} must hold {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes; "
            "make one with: openssl rand -hex 32"
        )
    return key


def link_of(line: bytes) -> Link | None:
    """`line` has no line ending."""
    found = _LINK.search(line, max(len(line) - _LONGEST_LINK, 0))
    if found is None:
        return None
    position = Position(found[1].decode(), int(found[2]), found[5].decode())
    return Link(position, found[3].decode(), line[: found.start(4)])


def head_file(log: Path) -> Path:
    """Hidden, so that neither logrotate nor `audit.jsonl*` takes it for a log."""
    return log.with_name(f".{log.name}.head")


def parse_head(content: bytes, keys: Sequence[bytes]) -> Position | None:
    """None unless one of the keys made it."""
    text, _, mac = content.strip().rpartition(b" ")
    if any(hmac.compare_digest(_mac(key, b"head " + text).encode(), mac) for key in keys):
        return Position(*json.loads(text))
    return None


class Chain:
    """Once made, it belongs to the thread that writes the log."""

    def __init__(self, key: bytes, log: Path | None) -> None:
        """`log` is None for a pipe, which has no place for a head. Raises OSError."""
        self.position = Position(secrets.token_hex(8), 0, "0" * 64)
        self.follows: Position | None = None
        self._key = key
        self._head: int | None = None
        if log is not None:
            self._head = os.open(head_file(log), os.O_RDWR | os.O_CREAT, 0o600)
            self.follows = parse_head(os.pread(self._head, _HEAD_BYTES, 0), [key])

    def seal(self, lines: list[bytes]) -> list[bytes]:
        """The lines as they would follow those written so far."""
        run, number, mac = self.position
        sealed = []
        for line in lines:
            number += 1
            link = f',"chain":{{"run":"{run}","number":{number},"previous":"{mac}"'
            covered = line.removesuffix(b"}\n") + link.encode()
            mac = _mac(self._key, covered)
            sealed.append(b'%b,"mac":"%b"}}\n' % (covered, mac.encode()))
        return sealed

    def advance(self, written: bytes) -> None:
        """Raises OSError, having advanced, if the head cannot be stored."""
        link = link_of(written.removesuffix(b"\n"))
        assert link is not None
        self.position = link.position
        if self._head is not None:
            text = json.dumps(self.position).encode()
            signed = b"%b %b" % (text, _mac(self._key, b"head " + text).encode())
            os.pwrite(self._head, signed.ljust(_HEAD_BYTES - 1) + b"\n", 0)


def _mac(key: bytes, text: bytes) -> str:
    return hmac.digest(key, text, "sha256").hex()
