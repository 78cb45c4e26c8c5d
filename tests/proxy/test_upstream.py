"""Reaching the server: its URL, its certificate, its name and its absence."""

import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from proxy.common import SERVER_TLS, fall_asleep, turned_away

from pgguard.proxy import host
from pgguard.proxy.host import Unreachable
from pgguard.proxy.probes import probe
from pgguard.proxy.upstream import Upstream
from support import wait_until, wire
from support.link import TO_SERVER, Link
from support.postgres import Certificates
from support.wire import dial


@pytest.fixture(autouse=True)
def no_root_certificate_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Certificates.issue(tmp_path_factory.mktemp("stranger"))


@pytest.fixture
def names(monkeypatch):
    """The addresses and ports at which every name is found."""
    found = []

    def look_up(*_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return found


async def first_attempt(url):
    """Whether it is encrypted, and its port."""
    (server,) = Upstream(url).hosts
    with closing(await server.connect(server.tls_attempts[0])) as channel:
        return channel.tls is not None, channel.socket.getpeername()[1]


@pytest.mark.parametrize(
    ("options", "encrypted"),
    [
        ("", True),
        ("sslmode=disable", False),
        ("sslmode=allow", False),
        ("sslmode=require", True),
        ("sslmode=verify-ca&sslrootcert={ours}", True),
        ("sslmode=verify-full&sslrootcert={ours}", True),
        ("sslmode=prefer&sslrootcert={other}", False),
    ],
)
async def test_sslmode_decides_on_encryption(
    varied_postgres, certificates, stranger, options, encrypted
):
    options = options.format(ours=certificates.ca, other=stranger.ca)
    assert (await first_attempt(f"{varied_postgres.url}?{options}"))[0] == encrypted


@pytest.mark.parametrize("mode", ["require", "verify-ca", "verify-full"])
async def test_a_certificate_of_another_authority_is_refused(varied_postgres, stranger, mode):
    with pytest.raises(Unreachable, match="certificate verify failed"):
        await first_attempt(f"{varied_postgres.url}?sslmode={mode}&sslrootcert={stranger.ca}")


async def test_the_system_roots_do_not_trust_a_private_authority(varied_postgres):
    with pytest.raises(Unreachable, match="certificate verify failed"):
        await first_attempt(f"{varied_postgres.url}?sslrootcert=system")


async def test_only_verify_full_checks_the_name(varied_postgres, certificates, names):
    names.append(("127.0.0.1", varied_postgres.port))
    url = f"postgresql://other.test?sslrootcert={certificates.ca}&sslmode="
    assert await first_attempt(url + "verify-ca") == (True, varied_postgres.port)
    with pytest.raises(Unreachable, match="Hostname mismatch"):
        await first_attempt(url + "verify-full")


async def test_the_root_certificate_is_found_where_libpq_finds_it(
    varied_postgres, certificates, tmp_path
):
    for root in tmp_path / ".postgresql" / "root.crt", tmp_path / "a+b" / "root.crt":
        root.parent.mkdir()
        root.write_bytes(certificates.ca.read_bytes())
    for option in "", f"&sslrootcert={root}":
        assert (await first_attempt(f"{varied_postgres.url}?sslmode=verify-full{option}"))[0]


async def test_require_refuses_a_server_without_tls(postgres):
    assert await first_attempt(postgres.url) == (False, postgres.port)
    with pytest.raises(Unreachable, match="does not offer TLS"):
        await first_attempt(f"{postgres.url}?sslmode=require")


@pytest.mark.parametrize(
    ("query", "user", "encrypted"), [("", "never_tls", "f"), ("?sslmode=allow", "only_tls", "t")]
)
def test_a_login_that_pg_hba_rejects_is_tried_the_other_way(tls_db, serve, query, user, encrypted):
    for version in wire.V3_0, wire.V3_2:
        client = dial(serve(tls_db, query=query), user, version=version)
        assert client.sql(SERVER_TLS).value == encrypted
        assert len(client.greeting.bodies("v")) <= 1


def test_a_server_that_cannot_be_verified_is_not_ready_until_its_root_is_reloaded(
    tls_db, guard, certificates, stranger, tmp_path
):
    root = tmp_path / "root.pem"
    root.write_bytes(stranger.ca.read_bytes())
    proxy = guard(db=tls_db, upstream=f"{tls_db.server.url}?sslmode=verify-full&sslrootcert={root}")
    assert proxy.get("/readyz")[0] == 503
    wait_until(lambda: "certificate verify failed" in proxy.log(), "the cause in the log")
    assert "certificate verify failed" in turned_away(proxy.dsn).message

    root.write_bytes(certificates.ca.read_bytes())
    proxy.reload()
    assert dial(proxy).sql(SERVER_TLS).value == "t"
    assert proxy.get("/readyz")[0] == 200


@pytest.mark.parametrize("mode", ["prefer", "require"])
async def test_a_probe_leaves_nothing_in_the_log_of_postgres(tls_db, mode):
    server = tls_db.server
    start = server.log_file.stat().st_size
    (probed,) = Upstream(f"{server.url}?sslmode={mode}").hosts
    await probe(probed)
    assert not probed.fault
    tls_db.connect().execute("SELECT pg_sleep(0.1)")
    lines = server.log_file.read_bytes()[start:].splitlines()
    assert [line for line in lines if b"checkpoint" not in line] == []


def test_a_unix_socket_carries_logins_and_cancels(db, guard):
    client = dial(guard(upstream=db.server.socket_url))
    assert client.sql("SELECT inet_client_addr() IS NULL").value == "t"
    fall_asleep(client, db)
    client.cancel()
    assert client.read().sqlstate == "57014"


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("postgres://db", "db:5432"),
        ("postgresql://[::1]:6000/", "[::1]:6000"),
        ("postgresql://%2Frun%2FPg:6000", "/run/Pg/.s.PGSQL.6000"),
        ("postgresql://?host=/run/pg&port=6000", "/run/pg/.s.PGSQL.6000"),
        ("postgresql://?host=/my pg", "/my pg/.s.PGSQL.5432"),
        ("postgresql://a:6000,b,[::1]:7000/", "a:6000,b:5432,[::1]:7000"),
        ("postgresql://?host=a,b&port=6000", "a:6000,b:6000"),
    ],
)
def test_the_forms_of_the_url(url, address):
    assert str(Upstream(url)) == address


def test_an_unreachable_server_is_named_and_readiness_follows_it(db, guard, closed_port):
    proxy = guard(upstream=f"postgresql://127.0.0.1:{closed_port}")
    error = turned_away(proxy.dsn)
    assert error.sqlstate == "08006"
    assert f"cannot reach Postgres at 127.0.0.1:{closed_port}" in error.message
    assert (proxy.get("/readyz")[0], proxy.get("/healthz")[0]) == (503, 200)


def test_a_server_lost_during_one_login_fails_only_that_login(db, guard):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}")
        link.cut_at(b"SCRAM-SHA-256", TO_SERVER)
        error = turned_away(proxy.dsn)
        assert (error.sqlstate, f"127.0.0.1:{link.port}" in error.message) == ("08006", True)
        assert proxy.get("/readyz")[0] == 200
        assert dial(proxy).sql("SELECT 1").value == "1"


async def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(host, "CONNECT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unreachable, match="answer"):
        await first_attempt(f"postgresql://127.0.0.1:{mute.getsockname()[1]}")


async def test_the_name_is_resolved_anew_for_each_connection(postgres, varied_postgres, names):
    (server,) = Upstream("postgresql://primary.test").hosts
    for port in postgres.port, varied_postgres.port:
        names[:] = [("127.0.0.1", port)]
        with closing(await server.connect(False)) as channel:
            assert channel.socket.getpeername()[1] == port


@pytest.mark.skipif(sys.platform != "linux", reason="a full backlog drops packets on Linux")
async def test_addresses_that_refuse_or_stay_silent_are_passed_over(postgres, names, closed_port):
    with ExitStack() as sockets:
        full = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3):
            waiting = sockets.enter_context(socket.socket())
            waiting.setblocking(False)
            waiting.connect_ex(full.getsockname())
        names += [full.getsockname(), ("127.0.0.1", closed_port)]
        names += [("127.0.0.1", postgres.port)] * 2
        assert await first_attempt("postgresql://primary.test") == (False, postgres.port)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_both_of_a_sessions_sockets_have_tcp_keepalive(db, guard):
    proxy = guard()
    client = dial(proxy)
    outgoing = int(client.sql("SELECT inet_client_port()").value)
    ends = {(proxy.port, client.socket.getsockname()[1]), (outgoing, db.port)}

    def with_a_keepalive_due_in_30_seconds():
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, remote, _, _, timer, *_ = line.split()
            if timer.startswith("02:") and int(timer[3:], 16) <= 3000:
                yield int(local[-4:], 16), int(remote[-4:], 16)

    wait_until(lambda: ends <= set(with_a_keepalive_due_in_30_seconds()), "keepalive timers")
