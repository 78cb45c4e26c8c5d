"""A span for each attempt. Only a proxy that is asked for traces imports this."""

import re
import threading
from importlib.metadata import entry_points
from typing import Final

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pgguard import __version__
from pgguard.session.record.attempt import Attempt, Result
from pgguard.session.record.events import Login, Vitals
from pgguard.sql.facts import Kind, Statement
from pgguard.telemetry.names import shown
from pgguard.telemetry.tracing import otlp_setting

CLOSE_SECONDS: Final = 2.0
MAX_SUMMARY_LENGTH: Final = 255
_OTLP: Final = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_FIRST_SCHEMA: Final = re.compile(r'\s*(?:"((?:[^"]|"")*)"|([^\s,]*))')
_PROPAGATOR: Final = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, exporters: list[str]) -> None:
        """Raises LookupError for an exporter that is not installed."""
        own = Resource.create({"service.name": "pgguard", "service.version": __version__})
        resource = own.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in [_exporter(name) for name in exporters]:
            # Its thread does the sending, and its queue drops what does not fit.
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("pgguard", __version__)

    def record(
        self, vitals: Vitals, attempt: Attempt, server: tuple[str, int], parent: str | None
    ) -> dict[str, str]:
        """Returns the ids, for the audit line."""
        summary = _summary(attempt)
        span = self._tracer.start_span(
            summary or _namespace(vitals.login),
            _context(parent),
            SpanKind.CLIENT,
            _attributes(vitals, attempt, server, summary),
            start_time=int(attempt.started * 1e9),
        )
        if attempt.result is not Result.SUCCEEDED:
            span.set_status(StatusCode.ERROR, attempt.result.value)
        span.end(int(attempt.ended * 1e9))
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}

    def close(self) -> None:
        """Blocks for up to CLOSE_SECONDS, where the SDK would wait much longer for a collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSE_SECONDS)


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = otlp_setting("PROTOCOL") or "http/protobuf"
        name = _OTLP.get(protocol, f"otlp over {protocol}")
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise LookupError(f"the exporter {name} is not installed")


def _context(parent: str | None) -> Context:
    """From what `traceparent_in` gives."""
    if parent is None:
        return Context()
    traceparent, _, tracestate = parent.partition(" ")
    return _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": tracestate}, Context())


def _namespace(login: Login) -> str:
    """DATABASE|SCHEMA, where the client gave a search path as it connected."""
    first = _FIRST_SCHEMA.match(login.search_path or "")
    schema = (first[2] or (first[1] or "").replace('""', '"')) if first else ""
    schema = login.user if schema == "$user" else schema
    return "|".join(shown(name) for name in (login.database, schema) if name)


def _work(attempt: Attempt) -> list[Statement]:
    work = [each for each in attempt.statements if each.kind is not Kind.TRANSACTION]
    return work or attempt.statements


def _summary(attempt: Attempt) -> str:
    """Such as "UPDATE accounts INSERT entries"."""
    parts = (
        " ".join([each.command, *map(str, each.targets or each.tables)]) for each in _work(attempt)
    )
    whole = " ".join(dict.fromkeys(parts)).strip()
    return f"{whole} "[: MAX_SUMMARY_LENGTH + 1].rpartition(" ")[0]  # never half a name


def _attributes(
    vitals: Vitals, attempt: Attempt, server: tuple[str, int], summary: str
) -> dict[str, str | int]:
    """The conventions keep db.operation.name and db.collection.name for what no parser found."""
    login = vitals.login
    rule = attempt.rule and attempt.rule.value
    error_type = None
    if attempt.result is Result.FAILED:
        error_type = attempt.sqlstate or "_OTHER"
    elif attempt.result is not Result.SUCCEEDED:
        error_type = f"pgguard.{rule or attempt.result.value}"
    attributes = {
        "db.system.name": "postgresql",
        "db.namespace": _namespace(login),
        "db.query.summary": summary,
        "db.query.text": "; ".join(each.redacted for each in attempt.statements),
        "db.response.status_code": attempt.sqlstate,
        "error.type": error_type,
        "server.address": server[0],
        "server.port": server[1],
        "client.address": login.address,
        "pgguard.attempt": attempt.id,
        "pgguard.session": login.session_id,
        "pgguard.user": shown(login.user),
        "pgguard.application_name": shown(login.application_name),
        "pgguard.profile": vitals.profile,
        "pgguard.mode": vitals.mode,
        "pgguard.result": attempt.result.value,
        "pgguard.outcome": attempt.outcome.value,
        "pgguard.rule": rule,
        "pgguard.statements": attempt.statement_count,
        "pgguard.rows_changed": attempt.rows_changed() if attempt.writing else None,
    }
    return {name: value for name, value in attributes.items() if value is not None and value != ""}
