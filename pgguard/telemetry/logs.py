"""The process's own log, on stderr."""

import json
import logging
import re
import sys
import time
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Final

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from pgguard.telemetry.spool import Spool

FLUSH_SECONDS: Final = 2.0
MAX_FRAMES: Final = 30
STDERR: Final = 2
# asyncio and aiohttp go on to quote arguments and requests, which may be a client's.
LEADING_WORDS: Final = re.compile(r"[\w .:]{0,100}")


class StandardError(Spool):
    """The logger that structlog hands each rendered line to."""

    def __init__(self, render: Processor) -> None:
        self._render = render
        super().__init__(STDERR)

    def msg(self, line: str) -> None:
        self.put(encode(line))

    debug = info = warning = error = critical = msg

    def gap_line(self, dropped: int) -> bytes:
        event = {"event": "log_lines_dropped", "lines": dropped}
        return encode(str(self._render(self, "warning", stamp(self, "warning", event))))


class Libraries(logging.Handler):
    """Brings what libraries log through `logging` into the same stream."""

    def emit(self, record: logging.LogRecord) -> None:
        words = LEADING_WORDS.match(str(record.msg))
        structlog.get_logger().log(
            logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING,
            "library_message",
            library=record.name,
            message=words and words[0],
            exc_info=record.exc_info,
        )


_to_json: Final = json.JSONEncoder(default=repr, check_circular=False).encode
_stream: StandardError | None = None


def configure(level: str, log_format: str) -> None:
    global _stream
    render: Processor = (
        as_json
        if log_format == "json"
        else structlog.dev.ConsoleRenderer(colors=False, repr_native_str=True, sort_keys=False)
    )
    stream = _stream = StandardError(render)
    structlog.configure(
        processors=[stamp, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: stream,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[Libraries()], level=logging.WARNING, force=True)


def flush() -> None:
    if _stream is not None:
        _stream.flush(FLUSH_SECONDS)


def dropped_lines() -> int:
    return 0 if _stream is None else _stream.dropped


def encode(line: str) -> bytes:
    return (line + "\n").encode(errors="backslashreplace")


def stamp(_logger: WrappedLogger, level: str, event: EventDict) -> EventDict:
    """One step where structlog has three, since each session logs twice."""
    event["level"] = "error" if level == "exception" else level
    second, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    event["timestamp"] = f"{_to_the_second(second)}.{microseconds:06}Z"
    return describe_exception(event) if "exc_info" in event else event


@lru_cache(maxsize=1)
def _to_the_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def as_json(_logger: WrappedLogger, _level: str, event: EventDict) -> str:
    return _to_json(event)


def describe_exception(event: EventDict) -> EventDict:
    """Keep an exception's type and frames. Its message may quote a client, so it is left out."""
    error = event.pop("exc_info", None)
    if error is True:
        error = sys.exception()
    elif isinstance(error, tuple):
        error = error[1]
    if isinstance(error, BaseException):
        event["error_type"] = type(error).__name__
        event["frames"] = [
            f"{Path(*Path(frame.f_code.co_filename).parts[-2:])}:{line} {frame.f_code.co_name}"
            for frame, line in list(traceback.walk_tb(error.__traceback__))[-MAX_FRAMES:]
        ]
    return event
