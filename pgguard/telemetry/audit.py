"""The audit log: one JSON line for each attempt."""

import hashlib
import json
import os
import stat
import time
from typing import Final

import structlog

from pgguard.session.record.attempt import Attempt, timestamp
from pgguard.session.record.events import Vitals
from pgguard.telemetry.names import agent
from pgguard.telemetry.spool import Spool

FORMAT_VERSION: Final = 1
STDOUT: Final = 1
CLOSE_SECONDS: Final = 2.0

log = structlog.get_logger()
to_json: Final = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AuditLog(Spool):
    def __init__(self, path: str) -> None:
        self.path = path
        self.failing = False
        self._reopen_wanted = False
        super().__init__(STDOUT if path == "-" else open_for_append(path))

    def record(self, vitals: Vitals, attempt: Attempt) -> None:
        self.put(line("attempt", describe(vitals, attempt)))

    def reopen(self) -> None:
        self._reopen_wanted = self.path != "-"

    def close(self) -> None:
        """Blocks for up to CLOSE_SECONDS."""
        unwritten = self.flush(CLOSE_SECONDS)
        self.stop()
        if unwritten:
            log.error("audit_log_incomplete", path=self.path, lines=unwritten)

    def gap_line(self, dropped: int) -> bytes:
        return line("gap", {"at": timestamp(time.time()), "lines_dropped": dropped})

    def gap_began(self) -> None:
        log.error("audit_log_dropping_lines", path=self.path)

    def switch_file(self) -> bool:
        if not self._reopen_wanted:
            return False
        self._reopen_wanted = False
        try:
            descriptor = open_for_append(self.path)
        except OSError as error:
            self.write_errors += 1
            log.error("audit_log_reopen_failed", path=self.path, cause=error.strerror)
            return False
        previous, self.descriptor = self.descriptor, descriptor
        os.close(previous)
        log.info("audit_log_reopened", path=self.path)
        return True

    def write_ended(self, error: OSError | None) -> None:
        if error is not None and not self.failing:
            log.error("audit_log_write_failed", path=self.path, cause=error.strerror)
        elif error is None and self.failing:
            log.info("audit_log_resumed", path=self.path)
        self.failing = error is not None


def open_for_append(path: str) -> int:
    # O_NONBLOCK makes a named pipe with no reader an error, where open would wait for ever.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    try:
        if ends_in_torn_line(path, os.fstat(descriptor)):
            os.write(descriptor, b"\n")
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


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
        "profile": vitals.profile,
        "mode": vitals.mode,
        "policy_hash": vitals.policy_hash,
        "duration_ms": round((attempt.ended - attempt.started) * 1000, 3),
        **entry,
    }


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
