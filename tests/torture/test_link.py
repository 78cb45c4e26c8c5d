"""The fault tests mean nothing unless the link breaks exactly where they ask."""

import socket

import pytest

from support.link import TO_CLIENT, TO_SERVER, Link


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Link(listener.getsockname()[1]) as link,
        socket.create_connection(("127.0.0.1", link.port), timeout=30) as client,
        listener.accept()[0] as server,
    ):
        server.settimeout(30)
        yield client, link, server


def read_to_end(end):
    with end.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize(
    ("when", "arrives"), [("before", b"a "), ("through", b"a COMMIT"), ("after", b"a COMMIT b")]
)
@pytest.mark.parametrize("direction", [TO_SERVER, TO_CLIENT])
def test_a_cut_lets_through_what_was_asked_for(ends, direction, when, arrives):
    client, link, server = ends
    sender, receiver = (client, server) if direction == TO_SERVER else (server, client)
    trap = link.cut_at(b"COMMIT", direction, when)
    sender.sendall(b"a COMMIT b")
    trap.wait()
    assert read_to_end(receiver) == arrives
    assert read_to_end(sender) == b""


def test_a_marker_is_found_across_reads_and_after_those_skipped(ends):
    client, link, server = ends
    link.cut_at(b"COMMIT", TO_SERVER, "through", skip=1)
    client.sendall(b"COMMIT COM")
    assert server.recv(100) == b"COMMIT COM"
    client.sendall(b"MIT b")
    assert read_to_end(server) == b"MIT"


def test_silence_holds_back_bytes_and_a_close_until_resumed(ends):
    client, link, server = ends
    trap = link.silence_at(b"COMMIT", TO_SERVER)
    client.sendall(b"COMMIT")
    trap.wait()
    client.close()
    server.settimeout(0.1)
    with pytest.raises(TimeoutError):
        server.recv(100)
    server.settimeout(30)
    link.resume()
    assert read_to_end(server) == b"COMMIT"
