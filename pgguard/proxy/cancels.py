"""Where a CancelRequest goes. It names no user or database, so no profile can say."""

import asyncio
from collections.abc import Coroutine

from pgguard.proxy.host import Host, Route
from pgguard.proxy.upstreams import Upstreams
from pgguard.wire.startup import Cancel

MAX_UNAWAITED = 256


class Cancels:
    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._origins: dict[bytes, tuple[Host, Route | None]] = {}
        self._unawaited: set[asyncio.Task[None]] = set()

    def issued(self, key: bytes, host: Host, route: Route | None) -> None:
        self._origins[key] = host, route

    def forget(self, key: bytes) -> None:
        self._origins.pop(key, None)

    def sender(self, request: Cancel) -> Coroutine[None, None, None]:
        """Chooses the server at once, since a session that is closing is about to be forgotten."""
        if origin := self._origins.get(request.key):
            return origin[0].cancel(request, origin[1])
        return self._send_everywhere(request)

    async def _send_everywhere(self, request: Cancel) -> None:
        """Another replica has the session. A server ignores a key that is not its own."""
        hosts = list({str(host): host for host in self._upstreams.hosts()}.values())
        up = [host for host in hosts if not host.fault] or hosts
        # One that takes no logins may still have sessions, but its silence must delay no client.
        for host in hosts:
            if host not in up and len(self._unawaited) < MAX_UNAWAITED:
                task = asyncio.create_task(host.cancel(request))
                self._unawaited.add(task)
                task.add_done_callback(self._unawaited.discard)
        await asyncio.gather(*(host.cancel(request) for host in up))
