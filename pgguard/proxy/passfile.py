"""libpq's password file, for the logins that pgguard makes itself. No message quotes a line."""

import codecs
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import structlog

from pgguard.proxy.settings import SettingError

MAX_BYTES: Final = 1024 * 1024
FORMAT: Final = "hostname:port:database:username:password"
_FIELD: Final = re.compile(rb"(?:^|:)((?:\\.?|[^\\:])*)", re.DOTALL)

log = structlog.get_logger()


@dataclass(frozen=True)
class Entry:
    """None stands for *, which matches anything."""

    host: bytes | None
    port: bytes | None
    database: bytes | None
    user: bytes | None
    password: bytes = field(repr=False)

    def is_for(self, database: str, user: str) -> bool:
        return self.database in (None, database.encode()) and self.user in (None, user.encode())


class LoosePermissionsError(ValueError):
    pass


class Passfile:
    """Without a path it has no entries. Nor has one that others can read, as in libpq."""

    def __init__(self, path: Path | None, is_required: bool = True) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self.fault = ""  # why the file on disk could not be used, at the last try
        try:
            self.reload()
        except SettingError as error:
            if is_required or not isinstance(error.__cause__, LoosePermissionsError):
                raise
            log.error("passfile_ignored", file=str(path), cause=self.fault)

    def reload(self) -> None:
        """Raises SettingError, and then keeps the old entries."""
        if self.path is None:
            return
        try:
            self.entries = _parse(_read(self.path), self.path)
        except OSError as error:
            self.fault = f"cannot read the passfile {self.path}: {error.strerror}"
            raise SettingError(self.fault) from None
        except ValueError as error:
            self.fault = f"the passfile {self.path} {error}"
            raise SettingError(self.fault) from error
        self.fault = ""

    def password(self, host: str, port: int, database: str, user: str) -> bytes | None:
        """That of the first line that matches. `localhost` also matches a Unix socket."""
        hosts = (None, host.encode(), b"localhost" if host.startswith("/") else None)
        for entry in self.entries:
            if entry.host in hosts and entry.port in (None, b"%d" % port):
                if entry.is_for(database, user):
                    return entry.password
        return None


def _read(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would stop the event loop
        raise ValueError("is not a plain file")
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        content = file.read(MAX_BYTES + 1)
    # Postgres's rule for its own key. Kubernetes mounts a Secret as root's, readable by a group.
    if status.st_mode & (0o037 if status.st_uid == 0 else 0o077):
        raise LoosePermissionsError(
            f"has the permissions {stat.S_IMODE(status.st_mode):04o}, which let others at it; "
            "use chmod 0600, or 0640 if root owns it"
        )
    if len(content) > MAX_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_BYTES} bytes")
    return content


def _parse(content: bytes, path: Path) -> list[Entry]:
    def warn(cause: str) -> None:
        log.warning("passfile_warning", file=str(path), cause=cause)

    if b"\0" in content:
        raise ValueError("holds a NUL byte, as UTF-16 does; save it as UTF-8")
    if content.startswith(codecs.BOM_UTF8):
        warn("it begins with a byte order mark, which pgguard skips and libpq does not")
    if b"\r" in content:
        warn("its lines end in CR or CRLF, which is not taken as part of a password")
    entries = []
    for number, line in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith(b"#"):
            continue
        try:
            entries.append(_entry(line))
        except ValueError as error:
            raise ValueError(f"has a mistake on line {number}: {error}") from None
        if entries[-1].password != entries[-1].password.strip():
            warn(f"the password on line {number} begins or ends in white space, which is kept")
    return entries


def _entry(line: bytes) -> Entry:
    if line.startswith(b":"):
        raise ValueError("the hostname is empty; * matches any")
    *patterns, password = fields = _FIELD.findall(line)
    if len(fields) != 5:
        hint = r"; write a colon within a field as \:" if len(fields) > 5 else ""
        raise ValueError(f"it has {len(fields)} of the 5 fields {FORMAT}{hint}")
    for name, pattern in zip(FORMAT.split(":"), patterns, strict=False):
        if not pattern:
            raise ValueError(f"the {name} is empty; * matches any")
        if pattern.decode(errors="replace") != pattern.decode(errors="replace").strip():
            raise ValueError(f"the {name} begins or ends in white space")
    if not re.fullmatch(rb"\*|[1-9]\d{0,4}", patterns[1]):
        raise ValueError(f"the port is neither a number nor *; the fields are {FORMAT}")
    host, port, database, user = (None if each == b"*" else _unescape(each) for each in patterns)
    return Entry(host, port, database, user, _unescape(password))


def _unescape(text: bytes) -> bytes:
    return re.sub(rb"\\(.)", rb"\1", text, flags=re.DOTALL)
