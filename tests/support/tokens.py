"""Issuers of tokens, and proxies that take them."""

import json
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import jwt
import tomli_w

from pgguard.demo.bank import AGENT
from pgguard.demo.postgres import HOST, free_port
from pgguard.tokens import issuing
from support import ROOT, missing, program
from support.proxy import PROFILE


class Issuer:
    def policy(self, **keys):
        """One profile that takes this issuer's tokens."""
        issuer = {"name": "corp", "audience": "pgguard", **self.source}
        profile = {"name": PROFILE, "issuer": "corp", **keys}
        return tomli_w.dumps({"version": 1, "issuer": [issuer], "profile": [profile]})


class LocalIssuer(Issuer):
    """A pair of keys in a folder. `token(role=None)` leaves a claim out."""

    def __init__(self, folder):
        self.public_file = folder / "token.key.pub"
        issuing.generate_keys(folder / "token.key", self.public_file)
        self.key = issuing.read_private_key(folder / "token.key")
        self.source = {"keys": str(self.public_file)}

    def claims(self, **changes):
        claims = {"iss": "corp", "aud": "pgguard", "sub": "ann", "role": AGENT}
        claims |= {"exp": time.time() + 600, **changes}
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, **changes):
        return jwt.api_jws.encode(json.dumps(self.claims(**changes)).encode(), self.key, "ES256")


class Provider(Issuer):
    """A real OpenID provider. Its agents' tokens have the role `agent`, and a `tenant`."""

    client_secret = "a secret: 100%"

    def __init__(self, process, port, console_port):
        self.process = process
        self.url = f"http://{HOST}:{port}"
        self.console_port = console_port
        self.source = {"url": self.url}
        self._await_ready()

    def _await_ready(self):
        assert "ready\n" in iter(self.process.stdout.readline, ""), "the provider has ended"

    def token(self, tenant="acme"):
        form = {"grant_type": "client_credentials", "resource": "urn:pgguard"}
        form |= {"client_id": tenant, "client_secret": "secret"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/token", urlencode(form).encode()) as reply:
            return json.load(reply)["access_token"]

    def rotate(self):
        print(file=self.process.stdin, flush=True)
        self._await_ready()


@contextmanager
def start_provider():
    packages = ROOT / ".tools/node/package.json"
    if not (packages.parent / "node_modules/oidc-provider").exists():
        missing("oidc-provider (from scripts/install-drivers)")
    port, console_port, pipe = free_port(), free_port(), subprocess.PIPE
    script = Path(__file__).with_name("provider.mjs")
    command = [program("node"), script, packages, str(port), f"http://{HOST}:{console_port}"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield Provider(process, port, console_port)
        finally:
            process.kill()


def passfile(folder, server, *users):
    """The flags that give a proxy these roles' passwords, or the agent's."""
    path = folder / "pgpass"
    path.write_text("".join(f"*:*:*:{each}:{server.password(each)}\n" for each in users or [AGENT]))
    path.chmod(0o600)
    return ["--passfile", path]
