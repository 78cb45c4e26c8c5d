"""`pgguard mcp --listen`: each caller is who its bearer token says."""

import ssl
import subprocess
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
from click.testing import CliRunner
from mcp.client.streamable_http import streamable_http_client
from mcp_server.hosts import calling

from pgguard.cli.main import main
from support import PGGUARD
from support.proxy import policy_toml
from support.tokens import LocalIssuer, passfile

TENANT = "SELECT current_setting('app.tenant')"
DISCOVERY = ["--url", "https://localhost/mcp", "--issuer-url", "https://localhost/login"]


@contextmanager
def listening(proxy, *flags):
    dsn = f"postgresql://agent@127.0.0.1:{proxy.port}/{proxy.db.name}"
    command = [*PGGUARD, "mcp", "--dsn", dsn, "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline().split()[-1], process
        finally:
            process.kill()


@asynccontextmanager
async def transport(url, token, verify):
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, verify=verify, trust_env=False, timeout=60) as client,
        streamable_http_client(url, http_client=client) as streams,
    ):
        yield streams


def test_callers_are_kept_apart_and_strangers_out(db, guard, certificates, tmp_path):
    db.install_ledger()
    issuer = LocalIssuer(tmp_path)
    policy = issuer.policy(settings={"app.tenant": "{tenant}"})
    proxy = guard(policy, flags=passfile(tmp_path, db.server))
    trusting = ssl.create_default_context(cafile=certificates.ca)
    tokens = {name: issuer.token(sub=name, tenant=name) for name in ("acme", "zenith")}
    with (
        listening(proxy, *certificates.flags, *DISCOVERY) as (url, process),
        httpx2.Client(verify=trusting, trust_env=False) as web,
    ):
        for number, (tenant, token) in enumerate(tokens.items()):
            with calling(transport(url, token, trusting)) as call:
                assert call("query", sql=TENANT)["rows"] == [[tenant]]
                job = [f"INSERT INTO t VALUES ({number})"]
                assert call("commit", statements=job, key=tenant)["outcome"] == "committed"
        assert db.ids() == [0, 1]

        def post(token):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return web.post(url, json={}, headers=headers)

        expired = issuer.token(tenant="acme", exp=1)
        for bad in None, expired, issuer.token(), db.password, "x" * 20_000:
            reply = post(bad)
            assert reply.status_code == 401
            assert "/.well-known/oauth-protected-resource/mcp" in reply.headers["WWW-Authenticate"]
        found = web.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")).json()
        assert found["authorization_servers"] == ["https://localhost/login"]

        proxy.reload(policy_toml())
        assert post(db.password).status_code == 503
        process.terminate()
        log = process.stderr.read()
    assert "Login failed" in log
    assert not any(secret in log for secret in [db.password, expired, *tokens.values()])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "0.0.0.0:0"], "unencrypted"),
        (["--listen", "9000"], "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--tls-cert", "c.pem"], "go together"),
        (["--listen", "127.0.0.1:0", "--tls-cert", "c.pem", "--tls-key", "k.pem"], "cannot load"),
        (["--listen", "127.0.0.1:0", "--url", "a", "--issuer-url", "b"], "https://HOST"),
        (["--listen", "127.0.0.1:0", "--dsn", "password=x"], "leave the password out"),
        (["--allow-plaintext-clients"], "go with --listen"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, words):
    result = CliRunner().invoke(main, ["mcp", "--dsn", f"host={tmp_path}", *flags])
    assert (result.exit_code, words in result.stderr) == (2, True), result.output
