"""Logging in with the client's own credentials, and the logins that pgguard turns away."""

import hmac
import re
from base64 import b64decode, b64encode
from hashlib import pbkdf2_hmac, sha256

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from proxy.common import SERVER_TLS, fall_asleep, knock, last_words, rejections, turned_away

from pgguard.proxy.scram import prepare
from support import program, psql, run, wait_until, wire
from support.wire import dial

# Spaces, characters that map to nothing, right-to-left ones, and ones that normalising changes.
AWKWARD = "a1 \u200b\u00a0\u00ad\u05d0\u0627\u0340\u2122\ufb1d\u2135\U0002f868\u1d2c"


@pytest.mark.parametrize("server_tls", [False, True], ids=["plain_server", "tls_server"])
@pytest.mark.parametrize("client_tls", [False, True], ids=["plain_client", "tls_client"])
def test_psql_logs_in_by_scram_with_its_defaults(
    request, serve, certificates, client_tls, server_tls
):
    db = request.getfixturevalue("tls_db" if server_tls else "db")
    proxy = serve(db, *(certificates.flags if client_tls else ()))
    result = psql(proxy.dsn, "-c", SERVER_TLS, "-c", r"\conninfo")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("t\n" if server_tls else "f\n")
    assert ("TLSv1" in result.stdout) == client_tls

    before = rejections(proxy, "authentication_failed")
    wrong = psql(proxy.dsn_for(password="wrong"), "-c", "SELECT 1")
    assert (wrong.returncode, wrong.stdout) == (2, "")
    assert 'password authentication failed for user "agent"' in wrong.stderr
    assert rejections(proxy, "authentication_failed") == before + 1
    assert db.password not in proxy.log()


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize(("user", "method"), [("by_md5", 5), ("by_password", 3)])
def test_md5_and_password_logins_are_relayed(tls_db, serve, either, user, method, tls):
    proxy = serve(tls_db, *either)
    client = dial(proxy, user, tls=tls)
    assert int.from_bytes(client.greeting.bodies("R")[0][:4]) == method
    assert client.sql("SELECT current_user").value == user
    assert turned_away(proxy.dsn_for(user, password="wrong"), tls=tls).sqlstate == "28P01"


def test_a_login_shows_what_postgres_shows_and_three_parameters_more(db, guard):
    direct, guarded = (dial(each, application_name="tool").parameters for each in (db, guard()))
    added = {name: guarded.pop(name) for name in guarded.keys() - direct.keys()}
    assert guarded == direct
    assert added.keys() == {"pgguard.version", "pgguard.session", "pgguard.mode"}


@pytest.mark.parametrize("password", ["żółw ½", "x" * 900, "\t", "\U0001f422", "a\u200bb"])
def test_any_text_is_a_password_with_tls_on_both_sides(tls_db, serve, certificates, password):
    role = tls_db.create_role()
    tls_db.execute(f"ALTER ROLE {role} PASSWORD '{password}'")
    connection = serve(tls_db, *certificates.flags).connect(role, password=password)
    assert connection.execute(SERVER_TLS).fetchone() == (True,)


@settings(max_examples=150)
@given(
    st.text(
        st.sampled_from(AWKWARD) | st.characters(min_codepoint=1, codec="utf-8"),
        min_size=1,
        max_size=3,
    )
)
def test_a_password_is_prepared_as_libpq_prepares_it(db, password):
    connection = db.execute("").connection.pgconn
    verifier = connection.encrypt_password(password.encode(), b"agent", b"scram-sha-256")
    _, rounds, salt, stored, _ = re.split(b"[$:]", verifier)
    salted = pbkdf2_hmac("sha256", prepare(password.encode()), b64decode(salt), int(rounds))
    assert sha256(hmac.digest(salted, b"Client Key", "sha256")).digest() == b64decode(stored)


def test_a_password_with_few_iterations_works_with_tls_on_both_sides(tls_db, serve, certificates):
    salt = b"sixteen bytes..."
    salted = pbkdf2_hmac("sha256", b"hasty", salt, 1)
    stored = sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (
        b64encode(x).decode() for x in (salt, stored, hmac.digest(salted, b"Server Key", "sha256"))
    )
    role = tls_db.create_role()
    tls_db.execute("ALTER ROLE {} PASSWORD 'SCRAM-SHA-256$1:{}${}:{}'".format(role, *parts))
    for endpoint in tls_db, serve(tls_db, *certificates.flags):
        assert endpoint.connect(role, password="hasty").execute(SERVER_TLS).fetchone() == (True,)


def test_a_certificate_that_allows_no_channel_binding_works(
    new_postgres, new_db, guard, certificates, tmp_path
):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    run(program("openssl"), *request, "-out", cert, "-keyout", key, check=True)
    proxy = guard(db=new_db(new_postgres(tls=(cert, key))), flags=certificates.flags)
    assert proxy.connect().execute(SERVER_TLS).fetchone() == (True,)
    assert turned_away(proxy.dsn, tls=True, password="wrong").sqlstate == "28P01"


@pytest.mark.parametrize("password", ["", b"\xff"], ids=["empty", "not_utf8"])
def test_an_odd_wrong_password_fails_like_any_other(tls_db, serve, certificates, password):
    proxy = serve(tls_db, *certificates.flags)
    assert turned_away(proxy.dsn, tls=True, password=password).sqlstate == "28P01"


@pytest.mark.parametrize(
    "demand", [{"channel_binding": "require"}, {"require_auth": "scram-sha-256"}]
)
def test_a_client_that_insists_on_scram_fails_with_tls_on_both_sides(
    tls_db, serve, certificates, demand
):
    tls_db.connect(**demand)
    with pytest.raises(psycopg.OperationalError, match=r"channel binding|requirement"):
        serve(tls_db, *certificates.flags).connect(**demand)


def test_an_error_after_the_password_is_not_taken_for_a_failed_login(tls_db, serve, certificates):
    """libpq would try again without TLS, and add that attempt's refusal to the message."""
    proxy = serve(tls_db, *certificates.flags)
    result = psql(proxy.dsn.replace(tls_db.name, "missing"), "-c", "SELECT 1")
    assert 'database "missing" does not exist' in result.stderr
    assert "requires TLS" not in result.stderr


def test_a_remote_client_needs_a_password(tls_db, serve, own_address):
    proxy = serve(tls_db)
    assert dial(proxy, "trusted").sql("SELECT 1").value == "1"
    assert dial(proxy, source=own_address).sql("SELECT 1").value == "1"
    error = turned_away(proxy.dsn_for("trusted"), source=own_address)
    assert error.sqlstate == "28000"
    assert "--allow-passwordless-clients" in error.message

    lenient = serve(tls_db, "--allow-passwordless-clients")
    assert dial(lenient, "trusted", source=own_address).sql("SELECT 1").value == "1"


def test_replication_is_refused(db, guard):
    proxy = guard()
    role = db.create_role("REPLICATION")
    for value in ("database", "true", "1", "ON"):
        error = turned_away(proxy.dsn_for(role), replication=value)
        assert (error.sqlstate, "replication" in error.message) == ("0A000", True)
    assert dial(proxy, role, replication="off").sql("SELECT 1").value == "1"


def test_a_login_that_matches_no_profile_is_refused(db, guard):
    proxy = guard(users=["agent"], databases=[db.name])
    for dsn in proxy.dsn_for(db.create_role()), proxy.dsn.replace(db.name, "postgres"):
        error = turned_away(dsn, application_name="agent")
        assert (error.sqlstate, "no profile matches" in error.message) == ("28000", True)
    assert dial(proxy).sql("SELECT 1").value == "1"


def test_a_name_is_matched_as_postgres_will_cut_it(db, guard):
    role = "r" * 63
    db.server.create_role(role)
    db.cleanup.callback(db.server.execute, f"DROP ROLE {role}")
    proxy = guard(users=[role])
    client = dial(proxy, user=role)
    with wire.connect(proxy.dsn_for(role), user=role + "more") as longer:
        assert longer.sql("SELECT current_user").value == client.sql("SELECT current_user").value


def test_a_query_sent_right_behind_the_startup_packet_runs(tls_db, serve):
    client = knock(serve(tls_db))
    client.send(wire.Startup(user="trusted", database=tls_db.name), wire.Q("SELECT 7"))
    assert client.read(2).value == "7"


def test_a_query_in_place_of_the_password_does_not_run(db, guard):
    client = knock(guard(autocommit_writes="allow"))
    client.send(wire.Startup(user="agent", database=db.name), wire.Q("INSERT INTO t VALUES (1)"))
    assert last_words(client.read_to_end()).sqlstate == "08P01"
    assert db.ids() == []


@pytest.mark.parametrize("version", [wire.V3_0, wire.V3_2], ids=["3.0", "3.2"])
def test_the_server_picks_the_protocol_and_a_cancel_works(db, guard, version):
    direct, client = (dial(each, version=version) for each in (db, guard()))
    assert client.greeting.bodies("v") == direct.greeting.bodies("v")
    is_long = version == wire.V3_2 and db.server.version >= 18
    assert len(client.cancel_key) == len(direct.cancel_key) == (36 if is_long else 8)
    fall_asleep(client, db)
    client.cancel()
    assert client.read().sqlstate == "57014"
    assert client.sql("SELECT 1").value == "1"


def test_libpq_logs_in_asking_for_the_latest_protocol(db, guard):
    connection = guard().connect(max_protocol_version="latest")
    assert connection.info.full_protocol_version == (30002 if db.server.version >= 18 else 30000)


def test_a_cancel_with_the_wrong_key_does_nothing(db, guard):
    proxy = guard()
    client = dial(proxy)
    db.execute("SELECT pg_advisory_lock(1)")
    client.send(wire.Q("SELECT pg_advisory_lock(1)"))
    wait_until(db.blocked, "the client to wait")
    other = knock(proxy)
    other.send(wire.CancelRequest(client.cancel_key[:-1] + bytes([client.cancel_key[-1] ^ 1])))
    assert other.read_to_end().kinds == ""
    db.execute("SELECT pg_advisory_unlock(1)")
    client.read().ok()
