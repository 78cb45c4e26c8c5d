"""Finds the sockets that were reset while they still held unread bytes.

On a reset, uvloop calls the reader once more and then forgets the socket. If that read brings
bytes and not the error, nothing would ever end the session, and its transaction would stay open.
"""

import asyncio
import select
from typing import Final

from pgguard.proxy.relay import Relay

SWEEP_SECONDS: Final = 1.0
_ONLY_ERRORS: Final = 0  # poll reports errors and hang-ups unasked


def keep_sweeping(relays: set[Relay]) -> None:
    asyncio.get_running_loop().call_later(SWEEP_SECONDS, keep_sweeping, relays)
    links = {link.descriptor: link for relay in relays for link in relay.links()}
    poller = select.poll()
    for descriptor in links:
        poller.register(descriptor, _ONLY_ERRORS)
    for descriptor, _ in poller.poll(0):
        links[descriptor].read_out()
