"""Spans, as a receiver gets them over OTLP from a real proxy."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psycopg
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pgguard.telemetry.tracing import traceparent_in, wanted_exporters
from support import wait_until
from support.link import TO_SERVER, Link

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADER = f"00-{TRACE}-{PARENT}-01"
COMMENT = f"/*action='pay',traceparent='{HEADER}'*/"
CLIENT, ERROR = 3, 2


def exporting_to(port):
    url = f"http://127.0.0.1:{port}"
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20", "no_proxy": "*"}


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@pytest.fixture
def collector():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def received():
        return [
            SimpleNamespace(
                raw=span, tags=plain(span.attributes), of=plain(each.resource.attributes)
            )
            for body in list(bodies)
            for each in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in each.scope_spans
            for span in scope.spans
        ]

    def spans(count):
        wait_until(lambda: len(received()) >= count, f"{count} spans")
        return received()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield SimpleNamespace(env=exporting_to(server.server_port), spans=spans, bodies=bodies)
        server.shutdown()


def test_spans_tell_the_four_results_apart_and_hold_no_literal(db, guard, collector):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}", env=collector.env)
        agent = proxy.connect(application_name="teller")
        agent.execute(f"BEGIN {COMMENT}; INSERT INTO t VALUES (8675309); COMMIT")
        for sql in "DELETE FROM t WHERE id = 8675309", "SELECT 'x8675309'::int":
            with pytest.raises(psycopg.DatabaseError):
                agent.execute(sql)
        link.cut_at(b"ROLLBACK", TO_SERVER)
        with pytest.raises(psycopg.Error):
            agent.execute("BEGIN; SELECT 8675309 / 0")
        spans = done, refused, failed, lost = collector.spans(4)

    assert [
        (s.tags["pgguard.result"], s.tags.get("error.type"), s.raw.status.code) for s in spans
    ] == [
        ("succeeded", None, 0),
        ("refused", "pgguard.write_outside_transaction", ERROR),
        ("failed", "22P02", ERROR),
        ("recovery_failed", "pgguard.recovery_failed", ERROR),
    ]
    assert (done.raw.name, done.raw.kind, done.of["service.name"]) == (
        "INSERT t",
        CLIENT,
        "pgguard",
    )
    assert (
        done.tags.items()
        >= {
            "db.system.name": "postgresql",
            "db.namespace": db.name,
            "db.query.text": "BEGIN; INSERT INTO t VALUES (?); COMMIT",
            "db.query.summary": "INSERT t",
            "server.port": link.port,
            "pgguard.outcome": "committed",
            "pgguard.rows_changed": 1,
        }.items()
    )
    assert not done.tags.keys() & {"db.operation.name", "db.collection.name"}
    assert failed.tags["db.response.status_code"] == "22P02"
    assert (done.raw.trace_id.hex(), done.raw.parent_span_id.hex()) == (TRACE, PARENT)
    assert (
        done.raw.start_time_unix_nano
        < done.raw.end_time_unix_nano
        <= refused.raw.start_time_unix_nano
    )
    assert not any(span.raw.parent_span_id for span in (refused, failed, lost))
    assert b"8675309" not in b"".join(collector.bodies)
    wait_until(lambda: len(proxy.audit()) == 4, "the audit lines")
    assert [(line["trace_id"], line["span_id"]) for line in proxy.audit()] == [
        (span.raw.trace_id.hex(), span.raw.span_id.hex()) for span in spans
    ]


def test_a_comment_is_the_parent_of_its_own_attempts_only(guard, collector):
    agent = guard(env={**collector.env, "OTEL_SERVICE_NAME": "ours"}).connect()
    for _ in range(2):
        agent.execute(f"SELECT %s::int {COMMENT}", [1], prepare=True)
    agent.execute(f"{COMMENT} BEGIN; SELECT 1; COMMIT; BEGIN; SELECT 2; COMMIT")
    agent.execute("SELECT 3")
    for sql in "BEGIN", f"SELECT 4 {COMMENT}", "COMMIT":
        agent.execute(sql)
    spans = collector.spans(6)
    assert [span.raw.trace_id.hex() == TRACE for span in spans] == [1, 0, 1, 1, 0, 1]
    assert spans[0].of["service.name"] == "ours"


def test_a_span_keeps_its_parents_tracestate_and_names_the_schema(db, guard, collector):
    proxy = guard(env=collector.env)
    agent = proxy.connect(options="-csearch_path=sales,public")
    for state in "shop%3Dp%3A1%2Cbank%3Dx", "NOT%20VALID":
        agent.execute(f"SELECT 1 /*traceparent='{HEADER}',tracestate='{state}'*/")
    agent.execute("SELECT 1")
    spans = collector.spans(3)
    assert [span.raw.trace_state for span in spans] == ["shop=p:1,bank=x", "", ""]
    assert [span.raw.trace_id.hex() == TRACE for span in spans] == [True, True, False]
    assert spans[0].tags["db.namespace"] == f"{db.name}|sales"
    assert "VALID" not in proxy.log()


def test_a_collector_that_never_answers_holds_up_neither_sessions_nor_shutdown(db, guard):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        # The export outlasts the test, so anything that waited for it would never finish.
        slow = {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
        slow["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = "4"
        proxy = guard(env=exporting_to(mute.getsockname()[1]) | slow)
        agent = proxy.connect()
        agent.execute("SELECT 1")
        mute.settimeout(30)
        with mute.accept()[0]:
            for number in range(200):
                agent.execute(f"BEGIN; INSERT INTO t VALUES ({number}); COMMIT")
            assert db.ids() == list(range(200))
            assert len(proxy.events("library_message")) < 10
            assert proxy.stop() == 0


def test_without_the_extra_the_proxy_says_so_and_serves(guard, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    proxy = guard(env={"OTEL_TRACES_EXPORTER": "console", "PYTHONPATH": path})
    assert "otel extra" in proxy.events("tracing_unavailable")[0]["cause"]
    assert proxy.connect().execute("SELECT 1").fetchone() == (1,)


@pytest.mark.parametrize(
    ("variables", "exporters"),
    [
        ({"SERVICE_NAME": "x"}, []),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, ["otlp"]),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "TRUE"}, []),
        ({"TRACES_EXPORTER": "otlp, console"}, ["otlp", "console"]),
    ],
)
def test_tracing_is_off_unless_it_is_given_a_place(monkeypatch, variables, exporters):
    monkeypatch.setattr(os, "environ", {f"OTEL_{name}": value for name, value in variables.items()})
    assert wanted_exporters() == exporters


@pytest.mark.parametrize(
    ("sql", "found"),
    [
        (f"SELECT 1 -- traceparent={HEADER}", HEADER),
        (f"SELECT '{'x' * 50_000}' {COMMENT};\n", HEADER),
        (f"SELECT $${COMMENT}$$", None),
        (f"SELECT $${'x' * 50_000}{COMMENT}$$", None),
        (f"SELECT $${COMMENT}{'x' * 50_000}$$", None),
        (f"SELECT 1 /*traceparent='{HEADER[:-1]}'*/", None),
        (f"SELECT 1 -- tracestate=a=1,b@c=2 traceparent={HEADER}", f"{HEADER} a=1,b@c=2"),
        (f"SELECT 1 /*traceparent='{HEADER}',tracestate='a%%3D1'*/", f"{HEADER} a=1"),
        (f"SELECT 1 /*traceparent='{HEADER}',tracestate='{'a=1,' * 33}'*/", HEADER),
        (f"SELECT $$tracestate='a=1'$$ {COMMENT}", HEADER),
    ],
    ids=range(10),
)
def test_only_a_comment_gives_a_parent(sql, found):
    assert traceparent_in(sql.encode()) == found
