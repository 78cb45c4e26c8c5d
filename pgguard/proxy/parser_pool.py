"""Analyses large or deep SQL in other processes, where it cannot stall or crash the proxy."""

import asyncio
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from pgguard.proxy.allocator import return_large_blocks
from pgguard.sql.analysis import analyze, guess
from pgguard.sql.facts import Dialect, Problem, Script

LARGE_BYTES = 256 * 1024
ANALYSIS_SECONDS = 60.0
QUEUE_SECONDS = 120.0
_BACKGROUND_NICENESS = 10


def _work(pipe: Connection, niceness: int) -> None:
    os.nice(niceness)
    return_large_blocks()
    # A signal to the whole group is meant for the proxy, which still needs this while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            pipe.send(analyze(pipe.recv_bytes(), pipe.recv()))


class Worker:
    """One process, started on first use, and the thread that waits for it."""

    def __init__(self, niceness: int) -> None:
        self.thread = ThreadPoolExecutor(1)
        self._niceness = niceness
        self._running: tuple[BaseProcess, Connection] | None = None
        self._lock = threading.Lock()  # `close` comes from another thread
        self._closed = False

    def analyse(self, text: bytes, dialect: Dialect) -> Script:
        with suppress(EOFError, OSError):
            with self._lock:
                pipe = self._pipe()
            pipe.send_bytes(text)  # pickling would copy it while holding the GIL
            pipe.send(dialect)
            if pipe.poll(ANALYSIS_SECONDS):
                script: Script = pipe.recv()
                return script
        self._stop()
        cause = f"the parser ran out of memory, or took over {ANALYSIS_SECONDS:g}s"
        return guess(text, Problem(True, cause))

    def _pipe(self) -> Connection:
        if self._closed:
            raise EOFError  # a process started now would never be stopped, and would block the exit
        if self._running is None or not self._running[0].is_alive():
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_work, args=(theirs, self._niceness), daemon=True)
                process.start()
            self._running = (process, ours)
        return self._running[1]

    def close(self) -> None:
        self._closed = True
        self.thread.shutdown(wait=False, cancel_futures=True)
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            running[0].kill()
            running[0].join()


class ParserPool:
    """Two workers, so that a text that is merely long never queues behind a huge one."""

    def __init__(self) -> None:
        self._long = Worker(0)
        self._huge = Worker(_BACKGROUND_NICENESS)

    async def analyse(self, text: bytes, dialect: Dialect) -> Script:
        worker = self._huge if len(text) > LARGE_BYTES else self._long
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(QUEUE_SECONDS):
                return await loop.run_in_executor(worker.thread, worker.analyse, text, dialect)
        except TimeoutError:
            cause = f"it waited over {QUEUE_SECONDS:g}s behind other large texts"
            return await asyncio.to_thread(guess, text, Problem(True, cause))

    def close(self) -> None:
        self._long.close()
        self._huge.close()
