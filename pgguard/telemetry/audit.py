"""The audit log: one JSON line for each attempt."""

import errno
import hashlib
import json
import os
import stat
import time
from pathlib import Path
from typing import Final, NamedTuple

import structlog

from pgguard.session.record.attempt import Attempt, timestamp
from pgguard.session.record.events import Vitals
from pgguard.sql.outline import outline
from pgguard.telemetry.chain import Chain
from pgguard.telemetry.names import agent
from pgguard.telemetry.spool import Spool

FORMAT_VERSION: Final = 1
STDOUT: Final = 1
NOT_OPEN: Final = -1
CLOSE_SECONDS: Final = 2.0
_DISK_FAULTS: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)

log = structlog.get_logger()
to_json: Final = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AuditLog(Spool):
    def __init__(self, path: str, key: bytes | None = None) -> None:
        """Raises OSError, unless the fault is one that can clear while the proxy runs."""
        self.path = path
        self.failing = False
        self._reopen_wanted = False
        self._key = key
        self._chain: Chain | None = None
        self._head_failing = False
        try:
            opened = self._open()
        except OSError as error:
            if not can_clear(error, path):
                raise
            self.write_ended(error)
            super().__init__(NOT_OPEN)
        else:
            super().__init__(opened.descriptor)
            for first in self._opening(opened):
                self.put(first)

    def is_behind(self) -> bool:
        """Whether a new line would have to wait for a fault to clear, or be lost."""
        return self.failing or self._gap > 0

    def record(self, vitals: Vitals, attempt: Attempt, trace: dict[str, str]) -> None:
        self.put(line("attempt", describe(vitals, attempt) | trace))

    def reopen(self) -> None:
        self._reopen_wanted = self.path != "-"

    def close(self) -> None:
        """Blocks for up to CLOSE_SECONDS."""
        if self._key is not None:
            self.put(line("chain_closed", {"at": timestamp(time.time())}))
        unwritten = self.flush(CLOSE_SECONDS)
        self.stop()
        if self._chain is not None:
            log.info("audit_chain_closed", **self._chain.position._asdict())
        if unwritten:
            log.error("audit_log_incomplete", path=self.path, lines=unwritten)

    def gap_line(self, dropped: int) -> bytes:
        return line("gap", {"at": timestamp(time.time()), "lines_dropped": dropped})

    def gap_began(self) -> None:
        log.error("audit_log_dropping_lines", path=self.path)

    def switch_file(self) -> list[bytes] | None:
        if self.descriptor == NOT_OPEN:
            return self._open_late()
        if not self._reopen_wanted:
            return None
        self._reopen_wanted = False
        try:
            opened = None if self._is_in_place() else self._open()
        except OSError as error:
            self.write_errors += 1
            log.error("audit_log_reopen_failed", path=self.path, cause=error.strerror)
            return None
        log.info("audit_log_reopened", path=self.path)
        if opened is None:
            return None
        previous, self.descriptor = self.descriptor, opened.descriptor
        os.close(previous)
        return self._opening(opened)

    def _open(self) -> "Opened":
        """Raises OSError."""
        if self.path == "-":
            self._start_chain(None)
            return Opened(STDOUT, None, False)
        # O_NONBLOCK makes a named pipe with no reader an error, where open would wait for ever.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(self.path, flags, 0o600)
        try:
            status = os.fstat(descriptor)
            is_file = stat.S_ISREG(status.st_mode)
            self._start_chain(Path(self.path) if is_file else None)
            # Last, since a second try would no longer see that the line was torn.
            if was_torn := ends_in_torn_line(self.path, status):
                os.write(descriptor, b"\n")
        except OSError:
            os.close(descriptor)
            raise
        return Opened(descriptor, not status.st_size if is_file else None, was_torn)

    def _start_chain(self, file: Path | None) -> None:
        if self._key is not None and self._chain is None:
            self._chain = Chain(self._key, file)

    def _open_late(self) -> list[bytes] | None:
        try:
            opened = self._open()
        except OSError:
            self.write_errors += 1
            return None
        self.descriptor = opened.descriptor
        opening = self._opening(opened)
        if not (opening or self._in_hand):  # otherwise their write will tell
            self.write_ended(None)
        return opening

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(Path(self.path).stat(), os.fstat(self.descriptor))
        except OSError:
            return False

    def _opening(self, opened: "Opened") -> list[bytes]:
        """It shows that nothing was cut from the top of a file."""
        if self._chain is None:
            return []
        follows = self._chain.follows if self._chain.position.number == 0 else None
        fields: dict[str, object] = {
            "at": timestamp(time.time()),
            "follows": follows and follows._asdict(),
            "file_was_empty": opened.was_empty,
            "after_torn_line": opened.was_torn,
        }
        return [line("chain_opened", fields)]

    def finish(self, lines: list[bytes]) -> list[bytes]:
        return lines if self._chain is None else self._chain.seal(lines)

    def written(self, line: bytes) -> None:
        if self._chain is None:
            return
        try:
            self._chain.advance(line)
        except OSError as error:
            self.write_errors += 1
            if not self._head_failing:
                log.error("audit_head_write_failed", path=self.path, cause=error.strerror)
            self._head_failing = True
        else:
            self._head_failing = False

    def write_ended(self, error: OSError | None) -> None:
        if error is not None and not self.failing:
            log.error("audit_log_write_failed", path=self.path, cause=error.strerror)
        elif error is None and self.failing:
            log.info("audit_log_resumed", path=self.path)
        self.failing = error is not None


class Opened(NamedTuple):
    descriptor: int
    was_empty: bool | None  # None for what is not a regular file
    was_torn: bool


def can_clear(error: OSError, path: str) -> bool:
    """A full or failing disk, or a pipe whose reader is away. The rest are mistakes of set-up."""
    return error.errno in _DISK_FAULTS or (error.errno == errno.ENXIO and Path(path).is_fifo())


def ends_in_torn_line(path: str, status: os.stat_result) -> bool:
    if not (stat.S_ISREG(status.st_mode) and status.st_size and os.access(path, os.R_OK)):
        return False
    reader = os.open(path, os.O_RDONLY)
    try:
        return os.pread(reader, 1, status.st_size - 1) != b"\n"
    finally:
        os.close(reader)


def line(kind: str, fields: dict[str, object]) -> bytes:
    return (to_json({"version": FORMAT_VERSION, "type": kind, **fields}) + "\n").encode()


def describe(vitals: Vitals, attempt: Attempt) -> dict[str, object]:
    principal = vitals.login.principal
    entry = attempt.summary()
    receipt = entry["receipt"]
    if isinstance(receipt, dict):
        # A key arrives as a comment or a literal, and the stored receipt repeats it.
        del receipt["key"]
        receipt.pop("original", None)
        receipt["key_sha256"] = digest(attempt.key) if attempt.key else None
    return {
        "session": vitals.login.session_id,
        "agent": agent(vitals.login),
        "subject": principal.subject or None,
        "settings": (attempt.audit_settings or {}) | dict(principal.settings),
        "profile": vitals.profile,
        "mode": vitals.mode,
        "policy_hash": vitals.policy_hash,
        "duration_ms": round((attempt.ended - attempt.started) * 1000, 3),
        **entry,
        **_usage(attempt),
    }


def _usage(attempt: Attempt) -> dict[str, object]:
    """What `policy suggest` and `policy replay` go by."""
    usage = attempt.use()
    later = {to_json(facts): facts for facts in map(outline, usage.later.values())}
    return {
        "breaches": [
            {"rule": rule.value, "table": table or None} for rule, table in usage.breaches
        ],
        "in_transaction": usage.in_transaction,
        "facts": [*map(outline, attempt.statements), *later.values()],
        "facts_omitted": usage.omits,
        "sizes": {
            "rows_written": attempt.tagged_rows,
            "largest_result": usage.largest_result,
            "longest_statement_ms": round(usage.longest_statement * 1000, 3),
            "longest_pause_ms": round(usage.longest_pause * 1000, 3),
        },
    }


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
