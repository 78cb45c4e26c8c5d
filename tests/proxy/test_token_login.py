"""Logins whose password is a token."""

import base64
import hmac
import json
import time

import jwt
import psycopg
import pytest
from click.testing import CliRunner
from proxy.common import last_words, rejections, turned_away

from pgguard.cli.token import command
from support import pgguard, wait_until, wire
from support.proxy import policy_toml
from support.tokens import LocalIssuer, passfile

INSERT = "BEGIN; INSERT INTO t VALUES (1); COMMIT"


@pytest.fixture
def proxy(db, guard, issuer, tmp_path):
    return guard(issuer.policy(), flags=passfile(tmp_path, db.server))


def forged(issuer, algorithm):
    """Signed with the public key as a shared secret, or not at all."""
    parts = [json.dumps(each).encode() for each in ({"alg": algorithm}, issuer.claims())]
    signed = b".".join(base64.urlsafe_b64encode(each).rstrip(b"=") for each in parts)
    mac = hmac.digest(issuer.public_file.read_bytes(), signed, "sha256") * (algorithm != "none")
    return (signed + b"." + base64.urlsafe_b64encode(mac).rstrip(b"=")).decode()


def test_a_bad_token_is_refused_with_its_cause_in_the_log_alone(db, proxy, issuer, tmp_path):
    (tmp_path / "other").mkdir()
    now = time.time()
    cases = [
        (db.password, "not a signed JWT"),
        ("", "not a signed JWT"),
        (LocalIssuer(tmp_path / "other").token(), "signature is wrong"),
        (forged(issuer, "none"), "algorithm is not one of"),
        (forged(issuer, "HS256"), "algorithm is not one of"),
        (forged(issuer, ["ES256"]), "algorithm is not one of"),
        (jwt.api_jws.encode(b"[]", issuer.key, "ES256"), "not a JSON object"),
        (issuer.token(aud="other"), "audience"),
        (issuer.token(aud="pgguard2"), "audience"),
        (issuer.token(iss="cor"), "issuer (iss)"),
        (issuer.token(exp=now - 1), "expired"),
        (issuer.token(exp=float("nan")), '"exp" is not a time'),
        (issuer.token(exp="9999999999"), '"exp" is not a time'),
        (issuer.token(nbf=now + 300), "not valid for another"),
        (issuer.token(iat=now + 300), "not valid for another"),
        (issuer.token(sub="a\0"), "subject"),
        (issuer.token(role="postgres"), "the login's role"),
        *[(issuer.token(**{n: None}), f'lacks the claim "{n}"') for n in issuer.claims()],
        (issuer.token(padding="x" * 20_000), "larger than the limit"),
        (issuer.token(padding="x" * 1_000_000), "larger than the limit"),
    ]
    errors = [turned_away(proxy.dsn, password=token) for token, _ in cases]
    assert {error.sqlstate for error in errors} == {"28P01"}
    wait_until(lambda: len(proxy.events("connection_rejected")) == len(cases), "the log")
    for (_, cause), event in zip(cases, proxy.events("connection_rejected"), strict=True):
        assert cause in event["cause"]
    assert rejections(proxy, "invalid_token") == len(cases)
    assert db.sessions() == []

    good = issuer.token(aud=["other", "pgguard"], padding="x" * 8000)
    proxy.connect(password=good + "\n").execute(INSERT)
    assert db.ids() == [1]
    wait_until(proxy.audit, "the audit line")
    pages = [proxy.get(path)[1] for path in ("/metrics", "/status.json")]
    shown = "".join([proxy.log(), str(proxy.audit()), str(errors), *pages])
    for secret in (db.password, good, *[token for token, _ in cases if token]):
        assert secret.strip(".").rpartition(".")[2] not in shown


def test_a_token_is_not_asked_for_in_plaintext_over_a_network(
    db, guard, issuer, tmp_path, certificates, own_address
):
    flags = [*passfile(tmp_path, db.server), *certificates.flags, "--allow-plaintext-clients"]
    proxy = guard(issuer.policy(), flags=flags)
    with pytest.raises(wire.LoginError) as raised:
        wire.connect(proxy.dsn, password=issuer.token(), source=own_address)
    assert (raised.value.reply.kinds, raised.value.reply.error.sqlstate) == ("E", "28000")
    client = wire.dial(proxy, password=issuer.token(), source=own_address, tls=True)
    assert client.sql("SELECT session_user").value == "agent"


def test_pgguard_answers_each_method_from_the_passfile(tls_db, guard, issuer, tmp_path):
    users = ["agent", "by_md5", "by_password"]
    flags = passfile(tmp_path, tls_db.server, *users)
    with flags[1].open("a") as file:
        file.write("*:*:*:only_tls:outdated\n")
    proxy = guard(issuer.policy(), db=tls_db, flags=flags)
    for user in [*users, "trusted"]:
        connection = proxy.connect(
            user, password=issuer.token(role=user), max_protocol_version="latest"
        )
        assert connection.execute("SELECT session_user").fetchone() == (user,)
    for user, cause in [("only_tls", "password authentication failed"), ("never_tls", "no line")]:
        error = turned_away(proxy.dsn_for(user), password=issuer.token(role=user))
        assert (error.sqlstate, "--passfile" in error.message) == ("28000", True)
        wait_until(lambda cause=cause: cause in proxy.log(), "the cause")


def test_a_session_ends_between_transactions_once_its_token_has_expired(db, proxy, issuer):
    token = issuer.token(exp=time.time() + 2)
    busy, chaining, piping = (wire.dial(proxy, password=token) for _ in range(3))
    idle = wire.dial(proxy, password=token)
    for number, client in enumerate((busy, chaining, piping)):
        client.each("BEGIN", f"INSERT INTO t VALUES ({number})")
    error = last_words(idle.read_to_end())
    assert (error.sqlstate, "token has expired" in error.message) == ("28000", True)

    busy.each("INSERT INTO t VALUES (3)", "COMMIT")
    assert last_words(busy.read_to_end()).sqlstate == "28000"
    chaining.send(wire.Q("COMMIT AND CHAIN"), wire.Q("INSERT INTO t VALUES (4); COMMIT"))
    piping.send(wire.Q("COMMIT; BEGIN; INSERT INTO t VALUES (5); COMMIT"))
    for client in (chaining, piping):
        assert last_words(client.read_to_end()).sqlstate == "28000"
    assert db.ids() == [0, 1, 2, 3]


def test_a_reload_ends_the_sessions_that_it_would_not_admit(db, proxy, issuer):
    staying = wire.dial(proxy, password=issuer.token(groups=["support"]))
    leaving = wire.dial(proxy, password=issuer.token())
    proxy.reload(issuer.policy(claims={"groups": "support"}))
    assert last_words(leaving.read_to_end()).sqlstate == "28000"
    staying.sql(INSERT).ok()
    proxy.reload(policy_toml())
    by_password = wire.dial(proxy)
    proxy.reload(issuer.policy(mode="observe"))
    assert last_words(by_password.read_to_end()).sqlstate == "28000"
    assert turned_away(proxy.dsn).sqlstate == "28P01"


def test_the_commands_make_a_key_and_a_token_that_logs_in(db, guard, tmp_path, monkeypatch):
    def token(*arguments):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            return CliRunner().invoke(command, arguments)

    made = token("keygen")
    assert (tmp_path / "token.key").stat().st_mode & 0o777 == 0o600
    assert "File exists" in token("keygen").stderr
    policy = policy_toml(issuer="local", settings={"app.tenant": "{tenant}"}) + made.stdout
    (tmp_path / "policy.toml").write_text(policy)
    serve = ["serve", "--upstream", db.server.url, "--policy", tmp_path / "policy.toml"]
    assert "--passfile" in pgguard(*serve).stderr

    policy = policy.replace('"token.key.pub"', f'"{tmp_path}/token.key.pub"')
    proxy = guard(policy, flags=passfile(tmp_path, db.server))
    issue = ["issue", "--subject", "ann", "--role", "agent", "--claim", "tenant=a=b"]
    connection = proxy.connect(password=token(*issue).stdout)
    assert connection.execute("SHOW app.tenant").fetchone() == ("a=b",)
    with pytest.raises(psycopg.OperationalError, match='lacks the claim "tenant"'):
        proxy.connect(password=token(*issue[:-2]).stdout)
