"""Sends a file as a job, waits for a decision if asked to, and reports what became of it."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

import psycopg

from pgguard.client.answers import Answer, Failure, Outcome
from pgguard.client.client import LEDGER_PATIENCE, Client
from pgguard.client.connection import pause
from pgguard.policy.decide.refusal import Rule
from pgguard.run.file import Unit
from pgguard.run.scoping import scoped_key

DECISION_PAUSE: Final = 2.0
OUTAGE: Final = 600.0

Report = dict[str, Any]  # a receipt, with "error" and "note" where there is more to say


class Runner:
    def __init__(self, client: Client, unit: Unit, previews: bool = False) -> None:
        self.has_expired = False  # the request that it waited for
        self._client = client
        self._unit = unit
        self._has_key = unit.is_named  # else the connection's scope will complete it
        self._send = client.preview if previews else client.commit

    def run(self) -> Answer:
        if not self._has_key:
            try:
                with self._client.connect() as connection:
                    connection.require_proxy()
                    self._unit = replace(self._unit, key=scoped_key(connection, self._unit.key))
            except psycopg.Error as error:
                note = "The file was not sent."
                return Answer(Outcome.ROLLED_BACK, failure=Failure.of(error), note=note)
            self._has_key = True
        if self._client.interruptions:
            return Answer(Outcome.ROLLED_BACK, failure=Failure("interrupted"))
        return self._send(self._unit.job)

    def run_when_decided(self, on_hold: Callable[[str], None]) -> Answer:
        answer = self.run()
        while answer.is_held and answer.request is not None:
            on_hold(answer.request.id)
            status = self._await_decision(answer.request.id)
            if status == "pending":
                return replace(answer, note="The request is still waiting.")
            if status in ("expired", "withdrawn"):
                self.has_expired = True
                ending = "has expired" if status == "expired" else "was withdrawn"
                return replace(answer, note=f"The request {ending}.")
            answer = self.run()
        return answer

    def report(self, answer: Answer) -> Report:
        report: Report = {"outcome": answer.outcome.value, "key": self._unit.key}
        if answer.failure is not None:
            report["error"] = self._describe(answer.failure)
        if answer.preview is not None:
            report["preview"] = {"message": answer.preview.message, **answer.preview.facts}
        elif answer.receipt is not None:
            report |= answer.receipt.fields
        elif not answer.note:
            report["writes"] = []
        if answer.note:
            report["note"] = answer.note
        if self.has_expired:
            report["expired"] = True
        return report

    def _await_decision(self, request: str) -> str:
        """Its new status. That is still "pending" after any signal so far, or a long outage.

        No connection stays open in between.
        """
        heard = time.monotonic()
        why_stop = self._client.limit(math.inf)
        while not self._client.interruptions and time.monotonic() - heard < OUTAGE:
            if not pause(DECISION_PAUSE, why_stop):
                break
            with suppress(psycopg.Error), self._client.connect(LEDGER_PATIENCE) as connection:
                found = connection.request_status(request)
                heard = time.monotonic()
                if found is None or found.status != "pending":
                    return "expired" if found is None else found.status
        return "pending"

    def _describe(self, failure: Failure) -> Report:
        line = None
        if failure.statement is not None and failure.position:
            line = self._unit.parts[failure.statement].line_at(failure.position)
        described = {
            "message": failure.message,
            "sqlstate": failure.sqlstate,
            "rule": failure.rule,
            "detail": None if failure.is_by(Rule.ALREADY_APPLIED) else failure.detail,
            "hint": failure.hint,
            "line": line,
        }
        return {name: value for name, value in described.items() if value is not None}
