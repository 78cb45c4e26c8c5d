"""Lines written by a thread, so that a full disk or a blocked pipe never holds up the caller."""

import errno
import os
import select
import stat
import threading
import time
from typing import Final

MAX_WAITING_BYTES: Final = 8 * 1024 * 1024
# Waking the thread for every line would make it compete with the event loop for the interpreter.
BATCH_SECONDS: Final = 0.02
RETRY_SECONDS: Final = 0.25
STALL_SECONDS: Final = 2.0


class Spool:
    """Writes lines in order. What cannot be written yet is kept, up to a bound, and tried again."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.dropped = 0
        self.write_errors = 0
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._gap = 0
        self._in_hand = 0
        self._stopped = False
        threading.Thread(target=self._run, name=type(self).__name__, daemon=True).start()

    def gap_line(self, dropped: int) -> bytes:
        """The line that stands in for those that did not fit."""
        raise NotImplementedError

    def gap_began(self) -> None:
        """Called by `put` at the first of a run of dropped lines."""

    def switch_file(self) -> list[bytes] | None:
        """The thread's chance, before each write, to change `descriptor`.

        If it does, it returns the lines that the new file is to begin with.
        """
        return None

    def finish(self, lines: list[bytes]) -> list[bytes]:
        """The thread's chance to change lines. Those that a switch leaves unwritten come again."""
        return lines

    def written(self, line: bytes) -> None:
        """Called by the thread with the last whole line that a write held."""

    def write_ended(self, error: OSError | None) -> None:
        """Called by the thread after each failed write, and after each batch."""

    def put(self, line: bytes) -> None:
        with self._changed:
            if not self._gap and self._waiting_bytes + len(line) <= MAX_WAITING_BYTES:
                if not self._waiting:
                    self._changed.notify_all()
                self._waiting.append(line)
                self._waiting_bytes += len(line)
                return
            self.dropped += 1
            self._gap += 1
            if self._gap > 1:
                return
            self._changed.notify_all()
        self.gap_began()

    def flush(self, seconds: float) -> int:
        """Wait at most this long for the lines so far, and return how many are still unwritten."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._waiting or self._gap or self._in_hand), seconds
            )
            return len(self._waiting) + self._in_hand

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._stopped:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._waiting or self._gap or self._stopped, RETRY_SECONDS
                )
                lines, gap = self._waiting, self._gap
                self._waiting, self._waiting_bytes, self._gap = [], 0, 0
                if gap:
                    lines.append(self.gap_line(gap))
                self._in_hand = len(lines)
            lines[:0] = self.switch_file() or ()
            if lines:
                self._write(lines)
                with self._changed:
                    self._changed.notify_all()
                time.sleep(BATCH_SECONDS)

    def _write(self, lines: list[bytes]) -> None:
        finished = self.finish(lines)
        batch = b"".join(finished)
        done = whole = 0
        while done < len(batch) and not self._stopped:
            if (opening := self.switch_file()) is not None:
                lines = opening + lines[whole:]  # the new file gets the whole line
                finished = self.finish(lines)
                batch = b"".join(finished)
                done = whole = 0
            try:
                written = write_some(self.descriptor, batch, done)
            except OSError as error:
                self.write_errors += 1
                self.write_ended(error)
                time.sleep(RETRY_SECONDS)
                continue
            if ended := batch.count(b"\n", done, done + written):
                whole += ended
                self.written(finished[min(whole, len(finished)) - 1])
            done += written
            if done == len(batch):
                self.write_ended(None)
            self._in_hand = max(len(lines) - whole, 0)  # an item of a text log can be several lines


def write_some(descriptor: int, batch: bytes, start: int) -> int:
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return os.write(descriptor, memoryview(batch)[start:])
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    if not poller.poll(STALL_SECONDS * 1000):
        raise TimeoutError(errno.ETIMEDOUT, "The reader has stopped reading")
    # A pipe that is ready takes this much without blocking, and never mixed with another writer's.
    limit = start + select.PIPE_BUF
    return os.write(descriptor, batch[start : batch.rfind(b"\n", start, limit) + 1 or limit])
