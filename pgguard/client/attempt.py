"""Sends a job once, and keeps track of how far it got."""

import json
from dataclasses import replace

import psycopg

from pgguard.client.answers import Answer, Failure, Outcome, Receipt, Rows
from pgguard.client.connection import Allowance, Connection, UnguardedError
from pgguard.client.job import Job
from pgguard.policy.decide.refusal import Rule


class Attempt:
    def __init__(self, job: Job, previews: bool, allowance: Allowance) -> None:
        self.session = ""  # the proxy's id for it; empty while nothing has been sent
        self.sent_commit = False
        self.failure: Failure | None = None
        self._job = job
        self._previews = previews
        self._allowance = replace(allowance)
        self._results: list[Rows] = []
        self._running: int | None = None

    def send(self, connection: Connection) -> Answer | None:
        """None, or psycopg.Error, when only the ledger can tell what became of the job."""
        connection.require_proxy()
        self.session = connection.info.parameter_status("pgguard.session") or "?"
        outcome = Outcome.ROLLED_BACK
        try:
            self._run_statements(connection)
            if self._previews:
                return replace(self.answer(outcome), preview=_preview(connection))
            self.sent_commit = True
            if connection.command("COMMIT") == "COMMIT":
                outcome = Outcome.COMMITTED
        except psycopg.Error as error:
            self.failure = Failure.of(error, self._running)
            connection.command("ROLLBACK")

        try:
            [(text,)] = connection.fetch("SHOW pgguard.receipt")
        except psycopg.Error:
            if outcome is Outcome.COMMITTED:
                return self.answer(outcome, "The connection broke before the receipt came.")
            raise
        fields = json.loads(text or "")
        # A job that only reads has no receipt, and the proxy then offers an earlier session's.
        if fields.pop("other_session", True):
            return self.answer(outcome)
        outcome = Outcome(fields["outcome"])
        if outcome is Outcome.UNKNOWN:
            return None
        return replace(self.answer(outcome), receipt=Receipt(fields))

    def answer(self, outcome: Outcome, note: str = "") -> Answer:
        return Answer(outcome, failure=self.failure, results=tuple(self._results), note=note)

    def _run_statements(self, connection: Connection) -> None:
        connection.command(self._job.begin)
        for index, statement in enumerate(self._job.statements):
            connection.enter_scope({**self._job.scope, **statement.scope})
            self._running = index
            self._results.append(connection.execute(statement, self._allowance))
            self._running = None


def _preview(connection: Connection) -> Failure:
    try:
        connection.command("SHOW pgguard.preview")
    except psycopg.Error as error:
        preview = Failure.of(error)
        if not preview.is_by(Rule.PREVIEW):
            raise
        # Closing the connection ends the transaction, so the reader has nothing to send.
        return replace(preview, message=preview.message.replace(" Send ROLLBACK first.", ""))
    raise UnguardedError("the proxy is too old to preview")
