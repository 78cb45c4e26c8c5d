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

    def switch_file(self) -> bool:
        """The thread's chance, before each write, to change `descriptor`. True if it did."""
        return False

    def write_ended(self, error: OSError | None) -> None:
        """Called by the thread after each write."""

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
            self.switch_file()
            if lines:
                self._write(b"".join(lines))
                with self._changed:
                    self._changed.notify_all()
                time.sleep(BATCH_SECONDS)

    def _write(self, batch: bytes) -> None:
        done = 0
        while done < len(batch) and not self._stopped:
            if self.switch_file():
                done = batch.rfind(b"\n", 0, done) + 1  # the new file gets the whole line
            try:
                written = write_some(self.descriptor, batch, done)
            except OSError as error:
                self.write_errors += 1
                self.write_ended(error)
                time.sleep(RETRY_SECONDS)
            else:
                self.write_ended(None)
                self._in_hand -= batch.count(b"\n", done, done + written)
                done += written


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
