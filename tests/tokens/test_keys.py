"""Where an issuer's keys come from, and what happens when they change."""

import asyncio
import json

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from pgguard.policy.file.model import Issuer
from pgguard.tokens import provider, verifier
from pgguard.tokens.keys import KeysUnavailable, read_keys
from pgguard.tokens.verifier import InvalidToken, Verifier
from support.tokens import LocalIssuer


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(verifier, "PAUSE_SECONDS", 0)


def pem(key):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def jwk(key, algorithm="ES256", **more):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | more


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("PS256", lambda: rsa.generate_private_key(65537, 2048)),
        ("ES384", lambda: ec.generate_private_key(ec.SECP384R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
    ],
)
async def test_each_kind_of_key_is_read_from_pem_and_from_a_jwks(issuer, tmp_path, algorithm, make):
    key = make()
    jwks = json.dumps({"keys": [{"kty": "new"}, jwk(key, algorithm, kid="a")]}, indent=1)
    for content in (
        issuer.public_file.read_bytes() + pem(key),
        b"\xef\xbb\xbf" + pem(key).replace(b"\n", b"\r\n"),
        jwks.encode("utf-8-sig"),
    ):
        (tmp_path / "keys").write_bytes(content)
        checker = Verifier(Issuer(name="corp", keys="keys", audience="pgguard"), tmp_path)
        token = jwt.encode(issuer.claims(), key, algorithm, {"kid": "a"})
        assert (await checker.verify(token)).subject == "ann"


def test_a_bad_file_of_keys_names_its_cause(issuer, tmp_path):
    for content, cause in [
        (issuer.public_file.with_suffix("").read_bytes(), "holds a private key"),
        (pem(rsa.generate_private_key(65537, 1024)), "RSA of 2048 bits or more"),
        (issuer.public_file.read_bytes().replace(b"MF", b"xx"), "damaged"),
        (b'{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}', "holds no public key"),
        (json.dumps(jwk(issuer.key, use="enc")).encode(), "holds no public key"),
        (b"[]", "not a JWKS"),
        (b"", "neither PEM"),
    ]:
        (tmp_path / "keys").write_bytes(content)
        with pytest.raises(KeysUnavailable, match=cause):
            read_keys(tmp_path / "keys")


async def test_a_file_that_changes_needs_no_restart(issuer, tmp_path):
    other = LocalIssuer(tmp_path)
    checker = Verifier(Issuer(name="corp", audience="pgguard", **other.source))
    other.public_file.write_bytes(issuer.public_file.read_bytes())
    assert (await checker.verify(issuer.token())).subject == "ann"
    with pytest.raises(InvalidToken, match="signature is wrong"):
        await checker.verify(other.token())


class Scripted:
    """A provider that can hang, which a real one cannot be asked to."""

    def __init__(self, issuer):
        self.issuer, self.fetches, self.is_up, self.overrides = issuer, 0, asyncio.Event(), {}
        self.is_up.set()

    async def answer(self, request):
        await self.is_up.wait()
        if request.path == "/keys":
            self.fetches += 1
            return web.json_response({"keys": [jwk(self.issuer.key, kid="known")]})
        return web.json_response(
            {"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.overrides
        )

    def verify(self, kid):
        claims = self.issuer.claims(iss=self.url)
        return self.verifier.verify(jwt.encode(claims, self.issuer.key, "ES256", {"kid": kid}))


@pytest.fixture
async def scripted(issuer):
    script, app = Scripted(issuer), web.Application()
    app.router.add_get("/{path:.*}", script.answer)
    async with TestServer(app) as server:
        script.url = str(server.make_url("")).rstrip("/")
        script.verifier = Verifier(Issuer(name="corp", url=script.url, audience="pgguard"))
        yield script
        script.is_up.set()


async def test_a_provider_that_hangs_holds_up_only_an_unknown_key(scripted, monkeypatch):
    await scripted.verify("known")
    scripted.is_up.clear()
    monkeypatch.setattr(verifier, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(provider, "TIMEOUT_SECONDS", 0.2)
    unknown = asyncio.ensure_future(scripted.verify("unknown"))
    assert (await scripted.verify("known")).subject == "ann"
    assert not unknown.done()
    with pytest.raises(InvalidToken, match="did not answer"):
        await unknown
    monkeypatch.setattr(verifier, "MAX_KEY_AGE_SECONDS", 0)
    with pytest.raises(InvalidToken, match="cannot be loaded"):
        await scripted.verify("known")


async def test_a_crowd_of_unknown_keys_shares_one_fetch(scripted):
    crowd = [scripted.verify(f"key {number}") for number in range(50)]
    results = await asyncio.gather(*crowd, return_exceptions=True)
    assert ({type(each) for each in results}, scripted.fetches) == ({InvalidToken}, 1)


async def test_a_configuration_that_is_not_the_issuers_own_gives_no_keys(scripted):
    for overrides, cause in [
        ({"issuer": "https://other.test"}, "another issuer"),
        ({"jwks_uri": "file:///keys"}, "the jwks_uri"),
    ]:
        scripted.overrides = overrides
        with pytest.raises(InvalidToken, match=cause):
            await scripted.verify("known")
