"""Sends a unit through the proxy, and finds out what became of it."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

import psycopg

from pgguard.policy.decide.refusal import Rule
from pgguard.run.connection import Connector
from pgguard.run.file import Unit
from pgguard.run.scoping import LEDGER_PAUSE, ask_outcome, scoped_key
from pgguard.run.waiting import await_decision
from pgguard.session.record.attempt import Outcome

LEDGER_PATIENCE: Final = 30.0

Report = dict[str, Any]  # a receipt, with "error" and "note" where there is more to say


class UnguardedError(Exception):
    """The DSN does not lead to an enforcing proxy, so the key would be ignored."""


def waiting_request(report: Report) -> str | None:
    error = report.get("error", {})
    if error.get("rule") != Rule.APPROVAL_REQUIRED.value or report.get("expired"):
        return None
    return str(json.loads(error["detail"])["id"]) if "detail" in error else None


class Runner:
    def __init__(self, dsn: str, unit: Unit, timeout: float, previews: bool = False) -> None:
        self._connector = Connector(dsn)
        self._unit = unit
        self._part = unit.parts[0]  # the one last sent
        self._timeout = timeout
        self._previews = previews
        self._session = ""
        self._has_key = unit.is_named  # else the connection's scope will complete it
        self._commit_sent = False
        self._failure: Report | None = None

    def run(self) -> Report:
        if report := self._attempt():
            return report
        if not self._session:
            return self._report(Outcome.ROLLED_BACK, note="No connection, so nothing was sent.")

        status, stored = self._ask_ledger() if self._has_key else (None, None)
        if status == "committed":
            if isinstance(stored, dict) and str(stored.get("id")).startswith(f"{self._session}-"):
                return {**stored, "note": "The connection broke; this is the ledger's receipt."}
            # Another transaction committed the key, so ours did not and no new one can. Only the
            # proxy can tell whether that was the same file.
            note = "Another run has committed this key. Run the same command again to compare."
            return self._attempt() or self._report(Outcome.UNKNOWN, note=note)
        if status == "not_found" or not self._commit_sent:
            note = "This run committed nothing. It is safe to run the same command again."
            return self._report(Outcome.ROLLED_BACK, note=note)
        note = (
            "COMMIT was sent, and the ledger cannot say yet what came of it. Run the same command"
            " again: under the same key the file is applied at most once."
        )
        return self._report(Outcome.UNKNOWN, note=note)

    def run_when_decided(self, on_hold: Callable[[str], None]) -> Report:
        report = self.run()
        while request := waiting_request(report):
            on_hold(request)
            status = await_decision(self._connector, request)
            if status == "pending":
                return report | {"note": "The request is still waiting."}
            if status == "expired":
                return report | {"note": "The request has expired.", "expired": True}
            self._session, self._commit_sent = "", False
            report = self.run()
        return report

    def _attempt(self) -> Report | None:
        """None when no connection lasted long enough to tell."""
        self._failure = None
        try:
            with self._connector.connect(self._timeout) as connection:
                return self._send(connection)
        except psycopg.Error as error:
            cut_by = self._connector.cut_by
            self._failure = self._failure or (
                {"message": cut_by} if cut_by else self._describe(error)
            )
            return None

    def _send(self, connection: psycopg.Connection[Any]) -> Report | None:
        mode = connection.info.parameter_status("pgguard.mode")
        if mode != "enforce":
            raise UnguardedError(
                f"the proxy is in {mode} mode" if mode else "it does not lead to a pgguard proxy"
            )
        self._session = connection.info.parameter_status("pgguard.session") or "?"

        outcome = Outcome.ROLLED_BACK
        try:
            if not self._has_key:
                self._unit = replace(self._unit, key=scoped_key(connection, self._unit.key))
                self._has_key = True
            connection.execute(self._unit.begin)
            for part in self._unit.parts:
                self._part = part
                connection.execute(part.sql)
            if self._previews:
                return self._preview(connection)
            self._commit_sent = True
            if connection.execute("COMMIT").statusmessage == "COMMIT":
                outcome = Outcome.COMMITTED
        except psycopg.Error as error:
            if connection.closed:
                raise
            self._failure = self._describe(error)
            connection.execute("ROLLBACK")

        try:
            [(text,)] = connection.execute("SHOW pgguard.receipt")
        except psycopg.Error:
            if outcome is Outcome.COMMITTED:
                return self._report(outcome, note="The connection broke before the receipt came.")
            raise
        receipt = json.loads(text)
        # A file that only reads has no receipt, and the proxy then offers an earlier session's.
        if receipt.pop("other_session", True):
            return self._report(outcome, writes=[])
        return (
            None if receipt["outcome"] == Outcome.UNKNOWN.value else self._report(outcome) | receipt
        )

    def _preview(self, connection: psycopg.Connection[Any]) -> Report:
        try:
            connection.execute("SHOW pgguard.preview")
        except psycopg.Error as error:
            answer = self._describe(error)
            if answer.get("rule") != Rule.PREVIEW.value:
                raise
            # Closing the connection ends the transaction, so the reader has nothing to send.
            message = answer["message"].replace(" Send ROLLBACK first.", "")
            facts = json.loads(answer.get("detail", "{}"))
            return self._report(Outcome.ROLLED_BACK, preview={"message": message, **facts})
        raise UnguardedError("the proxy is too old to preview")

    def _ask_ledger(self) -> tuple[str | None, object]:
        """The key's status and receipt; no status if the ledger cannot be reached in time."""
        deadline = time.monotonic() + min(self._timeout, LEDGER_PATIENCE)
        interruptions = self._connector.interruptions
        while (left := deadline - time.monotonic()) > 0:
            with suppress(psycopg.Error), self._connector.connect(left) as connection:
                status, receipt = ask_outcome(connection, self._unit.key)
                if status != "in_progress" or not self._commit_sent:
                    return status, receipt
            time.sleep(LEDGER_PAUSE)
            if self._connector.interruptions > interruptions:
                break
        return None, None

    def _report(self, outcome: Outcome, **more: object) -> Report:
        report = {"outcome": outcome.value, "key": self._unit.key, **more}
        return report | {"error": self._failure} if self._failure else report

    def _describe(self, error: psycopg.Error) -> Report:
        fields = error.diag
        message = fields.message_primary or str(error).strip()
        rule = fields.constraint_name if message.startswith("pgguard[") else None
        position = fields.statement_position
        described = {
            "message": message,
            "sqlstate": error.sqlstate,
            "rule": rule,
            "detail": None if rule == Rule.ALREADY_APPLIED.value else fields.message_detail,
            "hint": fields.message_hint,
            "line": self._part.line_at(int(position)) if position else None,
        }
        return {name: value for name, value in described.items() if value is not None}
