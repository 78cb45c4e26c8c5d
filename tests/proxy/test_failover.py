"""Several hosts: a real primary and its standby, behind one proxy."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
from drivers.pgbouncer import start_pgbouncer
from proxy.common import fall_asleep, rejections, turned_away

from pgguard.proxy import upstream
from pgguard.proxy.upstream import ServerKind, Upstream
from support import psql, wait_until
from support.postgres import Database, start_server
from support.standby import Standby
from support.wire import dial

WHERE = "SELECT inet_server_port()"


def url(*ports, target="any"):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://{hosts}?target_session_attrs={target}&connect_timeout=2"


@pytest.fixture(scope="module")
def pair():
    with start_server() as primary:
        db = Database(primary)
        with Standby(primary) as standby:
            yield SimpleNamespace(db=db, copy=standby.copy_of(db))
        db.drop()


@pytest.mark.parametrize(
    ("target", "order", "chosen"),
    [
        ("any", "copy db", "copy"),
        ("read-write", "copy db", "db"),
        ("primary", "copy db", "db"),
        ("read-only", "db copy", "copy"),
        ("standby", "db copy", "copy"),
        ("prefer-standby", "db copy", "copy"),
        ("prefer-standby", "db", "db"),
    ],
)
def test_the_first_login_goes_where_libpq_would_go(pair, guard, target, order, chosen):
    hosts = url(*(getattr(pair, name).port for name in order.split()), target=target)
    port = getattr(pair, chosen).port
    login = {"user": "agent", "password": pair.db.password, "dbname": pair.db.name}
    with psycopg.connect(hosts, **login) as direct:
        assert direct.execute(WHERE).fetchone() == (port,)
    proxy = guard(db=pair.db, upstream=hosts)
    assert psql(proxy.dsn, "-c", WHERE).stdout == f"{port}\n"
    # Now that the hosts are known, SCRAM is relayed to the right one.
    assert proxy.connect(require_auth="scram-sha-256").execute(WHERE).fetchone() == (port,)


def test_a_password_is_never_asked_for_in_the_clear_over_a_network(pair, guard, own_address):
    proxy = guard(db=pair.db, upstream=url(pair.copy.port, pair.db.port, target="primary"))
    error = turned_away(proxy.dsn, source=own_address)
    assert error.sqlstate == "57P03"
    assert f"127.0.0.1:{pair.copy.port} is a standby. Connect again" in error.message
    assert rejections(proxy, "no_suitable_host") == 1
    assert dial(proxy, source=own_address).sql(WHERE).value == str(pair.db.port)


def test_with_a_probe_login_no_client_has_to_find_out(pair, guard, own_address):
    role = pair.db.create_role()
    pair.copy.server.catch_up()
    proxy = guard(
        db=pair.db,
        upstream=url(pair.copy.port, pair.db.port, target="primary"),
        flags=["--probe-dsn", f"user={role}"],
        env={"PGPASSWORD": pair.db.server.password(role)},
    )
    for state, db in ("standby", pair.copy), ("primary", pair.db):
        assert proxy.metric("pgguard_upstream_host_state", state=state, host=f"127.0.0.1:{db.port}")
    assert dial(proxy, source=own_address).sql(WHERE).value == str(pair.db.port)


def test_a_probe_login_that_fails_is_shown_and_keeps_nobody_out(guard):
    proxy = guard(flags=["--probe-dsn", "user=agent password=8675309"])
    assert "password authentication failed" in proxy.events("probe_login_failed")[0]["cause"]
    assert "--probe-dsn fails" in proxy.get("/status.json")[1]
    assert proxy.get("/readyz")[0] == 200
    assert "8675309" not in proxy.log()


def test_one_read_only_login_sends_no_other_to_the_standby(pair, guard):
    proxy = guard(db=pair.db, upstream=url(pair.db.port, pair.copy.port, target="read-write"))
    role = pair.db.create_role()
    pair.db.execute(f"ALTER ROLE {role} SET default_transaction_read_only = on")
    pair.copy.server.catch_up()
    for dsn in proxy.dsn_for(role), proxy.dsn_for(options="-c default_transaction_read_only=on"):
        assert f"{pair.db.port} is read-only" in turned_away(dsn).message
        connection = proxy.connect(require_auth="scram-sha-256")
        assert connection.execute(WHERE).fetchone() == (pair.db.port,)


def test_behind_a_pooler_the_server_is_asked_for_its_role(pair, guard):
    with (
        start_pgbouncer(pair.copy.server, "transaction") as first,
        start_pgbouncer(pair.db.server, "transaction") as second,
    ):
        proxy = guard(db=pair.db, upstream=url(first, second, target="read-write"))
        assert dial(proxy).sql(WHERE).value == str(pair.db.port)


def test_hosts_that_refuse_or_hang_are_passed_over_and_delay_no_cancel(db, guard, closed_port):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts = url(closed_port, mute.getsockname()[1], db.port) + "&sslmode=disable"
        one, other = guard(upstream=hosts), guard(upstream=hosts)
        assert one.get("/readyz")[0] == 200
        assert one.metric("pgguard_upstream_host_state", state="down") == 2
        client = dial(one)
        fall_asleep(client, db)
        client.cancel(other.port)
        assert client.read().sqlstate == "57014"


def test_a_cancel_reaches_its_host_through_a_replica_that_prefers_another(pair, guard):
    one = guard(db=pair.copy, upstream=url(pair.copy.port, pair.db.port), statement_timeout="2s")
    other = guard(db=pair.db, upstream=url(pair.db.port, pair.copy.port))
    client = dial(one)
    for port in one.port, other.port:
        fall_asleep(client, pair.copy)
        client.cancel(port)
        assert "user request" in client.read().error.message


def test_a_standby_is_not_ready_for_writers_once_a_login_has_seen_it(pair, guard):
    proxy = guard(db=pair.copy)
    assert dial(proxy).sql("SELECT 1").value == "1"
    status, text = proxy.get("/readyz")
    assert (status, "is a standby, and the policy lets agents write" in text) == (503, True)
    assert proxy.metric("pgguard_upstream_usable") == 0
    proxy.reload(allow=["read"])
    assert proxy.get("/readyz")[0] == 200


def test_old_news_of_a_standby_cannot_keep_a_replica_unready(monkeypatch):
    server = Upstream(url(1, target="primary"))
    server.learn(server.hosts[0], None, ServerKind(standby=True, read_only=True))
    assert not server.health(True).usable
    monkeypatch.setattr(upstream, "ROLE_SECONDS", 0)
    health = server.health(True)
    assert (health.usable, "was a standby at the last login" in health.problem) == (True, True)


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_keyed_writes_carry_on_through_a_promotion(
    new_postgres, new_db, new_standby, guard, ending
):
    db = new_db(new_postgres())
    db.install_ledger()
    db.execute("CREATE TABLE payments (job text)")
    standby = new_standby(db.server, synchronous=True)
    copy = standby.copy_of(db)
    hosts = url(db.port, standby.port, target="read-write")
    proxy = guard(db=db, upstream=hosts, require_key=True)
    done, refused_hosts, finish = [], [], threading.Event()

    def pay(connection, job):
        connection.execute(f"BEGIN /* pgguard key='{job}' */")
        connection.execute("INSERT INTO payments VALUES (%s)", [job])
        connection.execute("COMMIT")

    def work(name):
        """Sends each job until it is told that it is done. Returns what else it was told."""
        told, jobs = [], (f"{name}-{number}" for number in itertools.count())
        job = next(jobs)
        while not finish.is_set():
            connection = wait_until(connect, "a login")
            with closing(connection):
                while not connection.closed and not finish.is_set():
                    try:
                        pay(connection, job)
                    except psycopg.Error as error:
                        told.append((job, str(error)))
                        if "already_applied" not in str(error):
                            break
                        connection.execute("ROLLBACK")
                    done.append(job)
                    job = next(jobs)
        return told

    def connect():
        try:
            return psycopg.connect(proxy.dsn, autocommit=True)
        except psycopg.OperationalError as error:
            refused_hosts.append(str(error))

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, name) for name in "abcd"]
        try:
            wait_until(lambda: len(done) > 40, "work on the primary")
            getattr(db.server, ending)()
            wait_until(lambda: any("is a standby" in each for each in refused_hosts), "a refusal")
            standby.promote()
            before = len(done)
            wait_until(lambda: {job[0] for job in done[before + 40 :]} == set("abcd"), "more work")
        finally:
            finish.set()
    told = [each for worker in workers for each in worker.result()]

    assert sorted(copy.column("SELECT job FROM payments")) == sorted(done)
    applied = {job for job, text in told if "already_applied" in text}
    # The server's FATAL can come right behind a COMMIT's tag, and then names that commit.
    doubts = ("outcome_unknown", "next=inspect; no transaction was open; still committed")
    in_doubt = {job for job, text in told if any(doubt in text for doubt in doubts)}
    assert applied <= in_doubt, f"work that had committed was reported as not kept: {told}"
    assert proxy.get("/readyz")[0] == 200
