"""Commits or previews a job, and settles a lost reply from the ledger."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Final

import psycopg

from pgguard.client.answers import Answer, Failure, KeyStatus, Outcome, Receipt
from pgguard.client.attempt import Attempt
from pgguard.client.connection import Allowance, Connection, pause
from pgguard.client.job import Job
from pgguard.wire import libpq

LEDGER_PATIENCE: Final = 30.0
LEDGER_PAUSE: Final = 0.2


class Client:
    """Each call has a connection of its own, so no setting or lock outlasts it.

    `timeout` is for one transaction, in seconds. `login` overrides parameters of the DSN.
    """

    def __init__(
        self, dsn: str, *, timeout: float = 3600.0, name: str = "pgguard", **login: str
    ) -> None:
        self.timeout = timeout
        self.interruptions = 0
        self._dsn = dsn
        self._login = {"fallback_application_name": name, **login}

    def interrupt(self) -> None:
        """Breaks the wait in progress, from a signal handler or another thread.

        A commit then still asks the ledger, unless that is interrupted too.
        """
        self.interruptions += 1

    def commit(self, job: Job, rows: Allowance | None = None) -> Answer:
        """Raises only UnguardedError. `rows` is how much of the statements' results to keep."""
        return self._run(job, False, rows or Allowance())

    def preview(self, job: Job, rows: Allowance | None = None) -> Answer:
        """The answer has a `preview`, unless the job failed before it."""
        return self._run(job, True, rows or Allowance())

    @contextmanager
    def connect(self, seconds: float | None = None) -> Iterator[Connection]:
        """For reads. Raises psycopg.Error."""
        why_stop = self.limit(self.timeout if seconds is None else seconds)
        with closing(libpq.connect(self._dsn, autocommit=True, **self._login)) as connection:
            if reason := why_stop():
                raise psycopg.OperationalError(reason)
            yield Connection(connection, why_stop)

    def limit(self, seconds: float) -> Callable[[], str]:
        """A function that gives the reason to stop waiting, once there is one."""
        deadline = time.monotonic() + seconds
        interruptions = self.interruptions

        def why_stop() -> str:
            if self.interruptions > interruptions:
                return "interrupted"
            return "the time limit passed" if time.monotonic() >= deadline else ""

        return why_stop

    def _run(self, job: Job, previews: bool, rows: Allowance) -> Answer:
        attempt = Attempt(job, previews, rows)
        if answer := self._send(attempt):
            return answer
        if not attempt.session:
            return attempt.answer(Outcome.ROLLED_BACK, "No connection, so nothing was sent.")

        found = self._ask_ledger(job, attempt.sent_commit) if job.key else None
        if found is not None and found.status in ("committed", "key_reused"):
            if found.receipt is not None and found.receipt.is_from(attempt.session):
                return _settled(attempt, found.receipt)
            # The key is used, so nothing can commit under it again. Only the proxy can tell
            # whether that was this job, whose statements may have set a scope of their own.
            if answer := self._send(Attempt(job, previews, rows)):
                original = answer.receipt and answer.receipt.original
                is_ours = original is not None and original.is_from(attempt.session)
                return _settled(attempt, original) if is_ours else answer
            note = "Work has committed under this key. Send the same job again to compare."
            return attempt.answer(Outcome.UNKNOWN, note)
        if not attempt.sent_commit or (found is not None and found.status == "not_found"):
            note = "This attempt committed nothing. It is safe to send the same job again."
            return attempt.answer(Outcome.ROLLED_BACK, note)
        note = (
            "COMMIT was sent, and the ledger cannot say yet what came of it. Send the same job"
            " again: under the same key it is applied at most once."
            if job.key
            else "COMMIT was sent, and with no key the ledger cannot say what came of it."
        )
        return attempt.answer(Outcome.UNKNOWN, note)

    def _send(self, attempt: Attempt) -> Answer | None:
        try:
            with self.connect() as connection:
                return attempt.send(connection)
        except psycopg.Error as error:
            attempt.failure = attempt.failure or Failure.of(error)
            return None

    def _ask_ledger(self, job: Job, may_commit: bool) -> KeyStatus | None:
        """None if it cannot be reached, or the key is still held, when the time is up."""
        patience = min(self.timeout, LEDGER_PATIENCE)
        deadline = time.monotonic() + patience
        why_stop = self.limit(patience)
        while True:
            with suppress(psycopg.Error), self.connect(deadline - time.monotonic()) as connection:
                found = connection.key_status(job.key, job.scope)
                if found.status != "in_progress" or not may_commit:
                    return found
            if not pause(LEDGER_PAUSE, why_stop):
                return None


def _settled(attempt: Attempt, receipt: Receipt | None) -> Answer:
    note = "The connection broke; this is the ledger's receipt."
    return replace(attempt.answer(Outcome.COMMITTED, note), receipt=receipt, failure=None)
