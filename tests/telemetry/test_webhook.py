"""Keys, repeats and routes of a delivery. Pauses are recorded, and not waited for."""

import asyncio
import base64
import socket
import time
from email.utils import formatdate

import pytest
import standardwebhooks

from pgguard.session.record.events import Login
from pgguard.telemetry import webhook
from support.receiver import HANG_UP, forget_http_proxies, receiving


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def record(seconds):
        pauses.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    monkeypatch.setattr(webhook, "CLOSING_SECONDS", 30)
    forget_http_proxies(monkeypatch)
    return pauses


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


async def deliver(url, key=None, count=1):
    """How many announcements were given up."""
    sender = webhook.Webhook(url, key, None)
    for number in range(count):
        sender.announce(Login("s", "agent", "shop", "", ""), f"apr_{number}", "Update 1 row")
        await sender.close()
    return sender.failures


@pytest.mark.parametrize(
    "encode",
    [base64.b64encode, base64.encodebytes, lambda key: base64.b64encode(key).rstrip(b"=")],
    ids=["padded", "wrapped", "unpadded"],
)
@pytest.mark.parametrize("size", [24, 64])
async def test_each_spelling_of_a_key_verifies(receiver, tmp_path, encode, size):
    key = bytes(range(256 - size, 256))
    (tmp_path / "key").write_bytes(b"whsec_" + encode(key))
    await deliver(receiver.url, webhook.read_signing_key(tmp_path / "key"))
    ((headers, body),) = receiver.received
    assert standardwebhooks.Webhook(key).verify(body, dict(headers))["id"] == "apr_0"


def test_a_key_that_is_not_base64_is_refused(tmp_path):
    (tmp_path / "key").write_text("whsec_" + "no key! " * 5)
    with pytest.raises(ValueError, match="not base64"):
        webhook.read_signing_key(tmp_path / "key")


@pytest.mark.parametrize(
    ("statuses", "tries", "failures"),
    [([HANG_UP, 408, 429], 4, 0), ([500] * 5, 4, 1), ([302], 1, 1), ([401], 1, 1)],
)
async def test_only_what_may_pass_is_tried_again(receiver, statuses, tries, failures):
    receiver.statuses = list(statuses)
    assert (await deliver(receiver.url), len(receiver.received)) == (failures, tries)


@pytest.mark.parametrize(
    ("scheme", "limit"), [("https", "CONNECT_SECONDS"), ("http", "TIMEOUT_SECONDS")]
)
async def test_a_timeout_is_tried_again(monkeypatch, pauses, scheme, limit):
    monkeypatch.setattr(webhook, limit, 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await deliver(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/") == 1
    assert len(pauses) == 4


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (lambda: "900", 900),
        (lambda: formatdate(time.time() + 900, usegmt=True), 900),
        (lambda: "9" * 400, 3600),
        (lambda: "soon", 0),
        (lambda: "Mon, 01 Jan 99999999999999999999 00:00:00 GMT", 0),
    ],
)
async def test_retry_after_holds_back_the_repeat_and_later_announcements(
    receiver, pauses, header, seconds
):
    receiver.statuses, receiver.retry_after = [429], header()
    assert await deliver(receiver.url, count=2) == 0
    assert pauses[1:] == [pytest.approx(seconds, abs=40)] * 2


async def test_a_receiver_that_is_gone_gets_nothing_more(receiver):
    receiver.statuses = [410]
    assert (await deliver(receiver.url, count=2), len(receiver.received)) == (2, 1)


async def test_the_proxy_variables_are_followed(receiver, monkeypatch):
    with receiving() as gateway:
        monkeypatch.setenv("http_proxy", f"me:word@127.0.0.1:{gateway.server_port}")
        await deliver(receiver.url)
        assert gateway.received[0][0]["Proxy-Authorization"] == "Basic bWU6d29yZA=="

        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gateway.server_port}")
        gateway.statuses = [502] * 4
        await deliver(receiver.url.replace("http:", "https:"))
        assert gateway.paths == [receiver.url, *[f"127.0.0.1:{receiver.server_port}"] * 4]
        assert not [headers for headers, _ in gateway.received[1:] if "webhook-id" in headers]

        monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
        await deliver(receiver.url)
        assert (len(gateway.paths), receiver.paths) == (5, ["/secret-path"])
