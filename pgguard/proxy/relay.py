"""Drives one session between its two sockets."""

import socket
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from typing import Final

from pgguard.proxy import clock
from pgguard.proxy.link import HIGH_WATER_BYTES, Link
from pgguard.session.machine import Session
from pgguard.session.timers import NEVER
from pgguard.sql.facts import Dialect, Script

_SHORTEST_WAIT: Final = 0.001  # uvloop runs anything shorter at once, before it is due


class Errands:
    """What a relay has done elsewhere. Each calls back when it has finished."""

    def __init__(
        self,
        analyse: Callable[[bytes, Dialect, Callable[[Script], None]], None],
        cancel: Callable[[Callable[[], None]], None],
        closed: Callable[["Relay"], None],
    ) -> None:
        self.analyse = analyse
        self.cancel = cancel
        self.closed = closed


class Relay:
    def __init__(
        self,
        loop: AbstractEventLoop,
        session: Session,
        client: socket.socket,
        server: socket.socket,
        errands: Errands,
    ) -> None:
        self.session = session
        self._loop = loop
        self._errands = errands
        self._client = Link(loop, client, self._on_client_readable, self._on_drained)
        self._server = Link(loop, server, self._on_server_readable, self._on_drained)
        self._alarm: TimerHandle | None = None
        self._alarm_at = NEVER
        self._turn_booked = False
        self._finished = False

    def start(self, from_client: bytes, from_server: bytes) -> None:
        """Begin with the bytes that were read, but not used, during login."""
        self.session.from_server(from_server, clock.now())
        self.session.from_client(from_client, clock.now())
        self._pump()

    def links(self) -> tuple[Link, Link]:
        return self._client, self._server

    def drain(self) -> None:
        self.session.drain(clock.now())
        self._pump()

    def terminate(self) -> None:
        self.session.terminate(clock.now())
        self._pump()

    def _on_client_readable(self) -> None:
        data = self._client.read()
        if data is None:
            return
        if len(data):
            self.session.from_client(data, clock.now())
        elif not self._client.broken:
            self.session.client_finished(clock.now())
        self._pump()

    def _on_server_readable(self) -> None:
        data = self._server.read()
        if data is None:
            return
        if len(data):
            self.session.from_server(data, clock.now())
        else:
            self.session.server_lost(clock.now())
        self._pump()

    def _on_drained(self) -> None:
        # While a buffer was full the client was not being read, so the silence was not its own.
        self.session.state.heard_at = clock.now()
        self._pump()

    def _on_alarm(self) -> None:
        self._alarm = None
        self._alarm_at = NEVER
        self.session.tick(clock.now())
        self._pump()

    def _on_turn(self) -> None:
        self._turn_booked = False
        self.session.resume(clock.now())
        self._pump()

    def _on_analysed(self, script: Script) -> None:
        self.session.analysed(script, clock.now())
        self._pump()

    def _on_cancel_sent(self) -> None:
        self.session.cancel_sent(clock.now())
        self._pump()

    def _pump(self) -> None:
        if self._finished:
            return
        session = self.session
        state = session.state
        client = self._client
        server = self._server
        if state.to_client:
            client.write(state.to_client)
        if client.broken:
            session.client_lost(clock.now())
        if state.to_server:
            server.write(state.to_server)
        if state.wants_cancel:
            state.wants_cancel = False
            self._errands.cancel(self._on_cancel_sent)
        if session.closed:
            self._finish()
            return
        text = state.unread
        if text is not None:
            state.unread = None
            self._errands.analyse(text, state.dialect, self._on_analysed)
        client_is_full = client.is_full()
        state.client_is_paused = client_is_full or server.is_full()
        if state.wants_turn and not state.client_is_paused and not self._turn_booked:
            self._turn_booked = True
            self._loop.call_soon(self._on_turn)
        has_room = state.hungry or state.inbox.buffered() < HIGH_WATER_BYTES
        is_over = state.inbox.closed or client.broken
        client.set_reading(has_room and not state.client_is_paused and not is_over)
        server.set_reading(not client_is_full)
        deadline = session.deadline()
        if deadline < self._alarm_at:
            self._set_alarm(deadline)

    def _set_alarm(self, deadline: float) -> None:
        """An alarm that rings early does no harm, so it is moved only to make it sooner."""
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = deadline
        wait = max(deadline - clock.now(), _SHORTEST_WAIT)
        self._alarm = self._loop.call_later(wait, self._on_alarm)

    def _finish(self) -> None:
        self._finished = True
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        self._server.close(False)
        self._client.close(True)
        self._errands.closed(self)
