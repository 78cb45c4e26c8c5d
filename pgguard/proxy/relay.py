"""Drives one session between its two sockets."""

import socket
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from typing import Final

from pgguard.proxy import clock
from pgguard.proxy.link import HIGH_WATER_BYTES, Link
from pgguard.proxy.message_memory import MessageMemory, Reservation
from pgguard.session.machine import Session
from pgguard.session.timers import NEVER
from pgguard.sql.facts import Dialect, Script

_SHORTEST_WAIT: Final = 0.001  # uvloop runs anything shorter at once, before it is due


class RelayCallbacks:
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
        callbacks: RelayCallbacks,
        memory: MessageMemory,
    ) -> None:
        self.session = session
        self._loop = loop
        self._callbacks = callbacks
        self._client = Link(loop, client, self._on_client_readable, self._on_drained)
        self._server = Link(loop, server, self._on_server_readable, self._on_drained)
        self._alarm: TimerHandle | None = None
        self._alarm_at = NEVER
        self._memory = memory
        self._reservation: Reservation | None = None
        self._has_room = False
        self._analysing = False
        self._turn_booked = False
        self._finished = False

    def start(self, login_tail: bytes, from_client: bytes, from_server: bytes) -> None:
        """Begin with the login's last messages, and the bytes that it read but did not use."""
        self._client.write(login_tail + self.session.take_for_client())
        self.session.from_server(from_server, clock.now())
        self.session.from_client(from_client, clock.now())
        self._pump()

    def links(self) -> tuple[Link, Link]:
        return self._client, self._server

    def move(self) -> None:
        self.session.move(clock.now())
        self._pump()

    def dismiss(self, reason: str, why: str) -> None:
        self.session.dismiss(reason, why, clock.now())
        self._pump()

    def drain(self) -> None:
        self.session.drain(clock.now())
        self._pump()

    def terminate(self) -> None:
        self.session.terminate(clock.now())
        self._pump()

    def cancel(self) -> None:
        self.session.client_cancelled(clock.now())
        self._pump()

    def policy_changed(self) -> None:
        self.session.policy_changed(clock.now())
        self._pump()

    def _on_client_readable(self) -> None:
        data = self._client.read()
        if data is None:
            return
        if len(data):
            if self.session.from_client(data, clock.now()):
                self._server.write(self.session.take_for_server())
                if self._is_calm():
                    return
        elif not self._client.broken:
            self.session.client_finished(clock.now())
        self._pump()

    def _on_server_readable(self) -> None:
        data = self._server.read()
        if data is None:
            return
        if len(data):
            if self.session.from_server(data, clock.now()):
                self._client.write(self.session.take_for_client())
                if self._is_calm():
                    return
        else:
            self.session.server_lost(clock.now())
        self._pump()

    def _is_calm(self) -> bool:
        return self._client.is_flowing() and self._server.is_flowing() and self._reservation is None

    def _on_drained(self) -> None:
        self.session.buffer_drained(clock.now())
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
        self._analysing = False
        if self._finished:
            self._give_up_room()
        self.session.analysed(script, clock.now())
        self._pump()

    def _on_room(self, given: bool) -> None:
        self._has_room = given
        if not given:
            self._reservation = None
        self.session.room_given(given, clock.now())
        self._pump()

    def _on_too_slow(self) -> None:
        self.session.sent_too_slowly(clock.now())
        self._pump()

    def _on_cancel_sent(self) -> None:
        self.session.cancel_sent(clock.now())
        self._pump()

    def _pump(self) -> None:
        if self._finished:
            return
        session = self.session
        client = self._client
        server = self._server
        client.write(session.take_for_client())
        if client.broken:
            session.client_lost(clock.now())
        server.write(session.take_for_server())
        if session.take_cancel():
            self._callbacks.cancel(self._on_cancel_sent)
        if session.closed:
            self._finish()
            return
        text = session.take_long_text()
        if text is not None:
            self._analysing = True
            self._callbacks.analyse(text, session.dialect(), self._on_analysed)
        client_is_full = client.is_full()
        paused = client_is_full or server.is_full()
        wanted = session.wants_room()
        if wanted or self._reservation is not None:
            self._follow_room(wanted)
        session.set_paused(paused or wanted > 0)
        if session.wants_turn() and not paused and not self._turn_booked:
            self._turn_booked = True
            self._loop.call_soon(self._on_turn)
        client.set_reading(
            not paused
            and not wanted
            and not client.broken
            and session.wants_input(HIGH_WATER_BYTES)
        )
        server.set_reading(not client_is_full)
        deadline = session.deadline()
        if deadline < self._alarm_at:
            self._set_alarm(deadline)

    def _follow_room(self, wanted: int) -> None:
        reservation = self._reservation
        if reservation is not None and self._has_room:
            reservation.note_missing(self.session.unread_of_large())
            if not self._server.backlog_bytes and not self.session.needs_its_room():
                self._give_up_room()
        if wanted and self._reservation is None:
            began = self.session.transaction_began(clock.now())
            self._reservation = reservation = Reservation(
                wanted, began, self._on_room, self._on_too_slow
            )
            self._memory.ask(reservation)

    def _give_up_room(self) -> None:
        if self._reservation is not None:
            self._memory.leave(self._reservation)
        self._reservation = None
        self._has_room = False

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
        if not self._analysing:  # else the text lives on, in a worker's queue
            self._give_up_room()
        self._server.close(False)
        self._client.close(True)
        self._callbacks.closed(self)
