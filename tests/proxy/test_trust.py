"""The server's certificate is believed when libpq believes it, and never when libpq does not."""

import datetime
import shutil
from contextlib import closing
from ipaddress import ip_address
from types import SimpleNamespace

import psycopg
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from pgguard.proxy.host import Unreachable
from pgguard.proxy.trust import names_address
from pgguard.proxy.upstream import Upstream
from pgguard.wire import libpq
from support import program, run
from support.postgres import start_server

PEM = serialization.Encoding.PEM


def revocation_list(authority, *serials):
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    issuer = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
    revoked = [x509.RevokedCertificateBuilder(serial, now - day).build() for serial in serials]
    builder = x509.CertificateRevocationListBuilder(issuer, now - day, now + day, [], revoked)
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(PEM)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server whose certificate has 127.0.0.1 only as its common name, and also serves .2."""
    folder = tmp_path_factory.mktemp("trust")
    authority = trustme.CA()
    leaf = authority.issue_cert("db.test", common_name="127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert")
    leaf.private_key_pem.write_to_path(folder / "key")
    serial = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes()).serial_number
    (folder / "clean").write_bytes(revocation_list(authority))
    (folder / "revoking").write_bytes(revocation_list(authority, serial))
    (folder / "lists").mkdir()
    shutil.copy(folder / "revoking", folder / "lists/one.crl")
    run(program("openssl"), "rehash", folder / "lists", check=True)
    settings = {"listen_addresses": "127.0.0.1,127.0.0.2", "ssl_max_protocol_version": "TLSv1.2"}
    with start_server(tls=(folder / "cert", folder / "key"), settings=settings) as server:
        yield SimpleNamespace(server=server, folder=folder)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".postgresql").mkdir()
    return tmp_path / ".postgresql"


async def verdicts(site, query="", host="127.0.0.1", connect=psycopg.connect):
    """Whether the proxy connects, and whether libpq does."""
    url = f"postgresql://{host}:{site.server.port}?{query.format(site.folder)}"
    (server,) = Upstream(url).hosts
    ours = theirs = True
    try:
        with closing(await server.connect(server.tls_attempts[0])):
            pass
    except Unreachable:
        ours = False
    try:
        password = site.server.password("agent")
        connect(url, user="agent", password=password, dbname="postgres").close()
    except psycopg.OperationalError:
        theirs = False
    return ours, theirs


@pytest.mark.parametrize(
    ("query", "connects"),
    [
        ("sslmode=verify-full&sslrootcert={0}/ca", True),
        ("sslmode=verify-full&sslrootcert={0}/ca&sslcrl={0}/clean", True),
        ("sslmode=verify-ca&sslrootcert={0}/ca&sslcrl={0}/revoking", False),
        ("sslmode=require&sslrootcert={0}/ca&sslcrl={0}/revoking", False),
        ("sslmode=verify-ca&sslrootcert={0}/ca&sslcrldir={0}/lists", False),
        ("sslmode=require&ssl_min_protocol_version=TLSv1.3", False),
    ],
)
async def test_options_and_their_variables_mean_what_they_mean_to_libpq(
    site, monkeypatch, query, connects
):
    assert await verdicts(site, query) == (connects, connects)
    for option in query.format(site.folder).split("&"):
        name, value = option.split("=")
        monkeypatch.setenv("PG" + name.replace("_", "").upper(), value)
    assert await verdicts(site) == (connects, connects)
    assert await verdicts(site, "sslmode=disable") == (True, True)


@pytest.mark.parametrize(
    ("query", "connects"),
    [("", True), ("&sslcrl={0}/clean", True), ("&sslcrl={0}/revoking", False)],
)
async def test_a_revocation_list_holds_beside_the_systems_roots(site, monkeypatch, query, connects):
    monkeypatch.setenv("SSL_CERT_FILE", str(site.folder / "ca"))
    found = await verdicts(site, f"sslrootcert=system{query}", connect=libpq.connect)
    assert found == (connects, connects)


async def test_the_revocation_list_at_home_is_used(site, home):
    shutil.copy(site.folder / "ca", home / "root.crt")
    for name, connects in ("clean", True), ("revoking", False):
        shutil.copy(site.folder / name, home / "root.crl")
        assert await verdicts(site, "sslmode=verify-ca") == (connects, connects)


async def test_another_address_than_the_certificates_is_refused(site):
    query = "sslrootcert={0}/ca&sslmode="
    assert await verdicts(site, query + "verify-ca", "127.0.0.2") == (True, True)
    assert await verdicts(site, query + "verify-full", "127.0.0.2") == (False, False)


def test_the_common_name_counts_only_where_no_address_is_listed():
    subject = {"subject": ((("commonName", "10.0.0.1"),),)}
    listed = {**subject, "subjectAltName": (("IP Address", "0:0:0:0:0:0:0:1"),)}
    assert names_address(subject, ip_address("10.0.0.1"))
    assert not names_address(listed, ip_address("10.0.0.1"))
    assert names_address(listed, ip_address("::1"))


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("sslrootcert={0}/ca&sslcrl={0}/missing", "cannot read the revocation list"),
        ("sslrootcert={0}/ca&sslcrl={0}/key", "cannot read the revocation list"),
        ("sslrootcert={0}/ca&sslcrldir={0}/missing", "not a folder"),
        ("sslcrl={0}/revoking", "needs a root certificate"),
        ("sslmode=require&sslrootcert={0}/missing", "cannot read the root certificate"),
    ],
)
def test_a_file_that_would_go_unused_is_an_error(site, query, complaint):
    url = f"{site.server.url}?{query.format(site.folder)}"
    with pytest.raises(ValueError, match=complaint):
        Upstream(url)
    with pytest.raises(psycopg.OperationalError, match=complaint):
        libpq.connect(url)


def test_a_bad_variable_is_named_and_an_ignored_one_is_logged(guard, monkeypatch):
    proxy = guard(env={"PGCHANNELBINDING": "require", "PGGSSENCMODE": "disable"})
    assert [e["variable"] for e in proxy.events("libpq_variable_ignored")] == ["PGCHANNELBINDING"]
    with monkeypatch.context() as patch:
        patch.setenv("PGSSLMODE", "on")
        with pytest.raises(ValueError, match="PGSSLMODE: sslmode must be"):
            Upstream("postgresql://127.0.0.1")
