"""Encryption between the client and pgguard."""

import ssl

import pytest
from proxy.common import fall_asleep, knock, last_words, turned_away

from support import wire
from support.wire import dial


@pytest.fixture
def proxy(db, serve, certificates):
    return serve(db, *certificates.flags)


def log_in(client, db):
    return client.login("agent", db.name, db.password).sql("SELECT 1").value


def test_libpq_verifies_the_certificate(proxy, certificates):
    connection = proxy.connect(sslmode="verify-full", sslrootcert=certificates.ca)
    assert connection.pgconn.ssl_in_use


def test_gss_is_declined_and_tls_follows_on_the_same_socket(db, proxy):
    client = knock(proxy)
    assert client.ask(wire.GSSENCRequest) == "N"
    client.start_tls()
    assert log_in(client, db) == "1"


def test_with_no_certificate_both_requests_are_declined(db, guard):
    client = knock(guard())
    assert client.ask(wire.GSSENCRequest) + client.ask(wire.SSLRequest) == "NN"
    assert log_in(client, db) == "1"


def test_direct_tls(proxy):
    assert dial(proxy, tls="direct").sql("SELECT 1").value == "1"
    connection = proxy.connect(sslmode="require", sslnegotiation="direct")
    assert connection.execute("SELECT 1").fetchone() == (1,)


@pytest.mark.parametrize("alpn", [(), ("http/1.1",)])
def test_direct_tls_must_name_the_protocol(proxy, alpn):
    client = knock(proxy)
    client.start_tls(direct=True, alpn=alpn)
    assert "ALPN" in last_words(client.read_to_end()).message


def test_direct_tls_to_a_proxy_without_a_certificate_fails_at_once(guard):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        knock(guard()).start_tls(direct=True)


def test_plaintext_behind_the_request_for_tls_is_refused(db, proxy):
    client = knock(proxy)
    client.send(wire.SSLRequest, wire.Startup(user="agent", database=db.name))
    error = last_words(client.read_to_end())
    assert (error.sqlstate, "unencrypted" in error.message) == ("08P01", True)


def test_plaintext_in_place_of_the_handshake_is_refused(db, proxy):
    client = knock(proxy)
    assert client.ask(wire.SSLRequest) == "S"
    client.send(wire.Startup(user="agent", database=db.name))
    assert client.read_to_end().kinds == ""


@pytest.mark.parametrize("again", [wire.SSLRequest, wire.GSSENCRequest], ids=["tls", "gss"])
def test_encryption_cannot_be_negotiated_inside_tls(proxy, again):
    client = knock(proxy)
    client.start_tls()
    client.send(again)
    assert last_words(client.read_to_end()).sqlstate == "08P01"


def test_plaintext_is_refused_before_any_password_is_asked_for(db, proxy):
    client = knock(proxy)
    client.send(wire.Startup(user="agent", database=db.name))
    reply = client.read_to_end()
    assert (reply.kinds, last_words(reply).sqlstate) == ("E", "28000")
    assert "sslmode=require" in turned_away(proxy.dsn).message


def test_a_flag_admits_plaintext_beside_tls(tls_db, serve, either):
    proxy = serve(tls_db, *either)
    assert not proxy.connect(sslmode="disable").pgconn.ssl_in_use
    assert proxy.connect().pgconn.ssl_in_use


@pytest.mark.parametrize("encrypted", [False, True], ids=["as_old_libpq_does", "inside_tls"])
def test_a_cancel_needs_no_tls(tls_db, serve, certificates, encrypted):
    proxy = serve(tls_db, *certificates.flags)
    client = dial(proxy, tls=True)
    fall_asleep(client, tls_db)
    other = knock(proxy)
    if encrypted:
        other.start_tls()
    other.send(wire.CancelRequest(client.cancel_key))
    assert client.read().sqlstate == "57014"
