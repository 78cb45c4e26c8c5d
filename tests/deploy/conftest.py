import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pgguard.demo.processes import Child
from pgguard.demo.proxy import json_lines
from support import PGGUARD, wait_until


@pytest.fixture
def start(tmp_path):
    """Starts a process that ends with the test, and gives it and the file that holds its output."""
    with ExitStack() as children:

        def start(*command, **settings):
            log = tmp_path / f"process-{len(list(tmp_path.glob('*.log')))}.log"
            child = Child(command, log, signal.SIGKILL, **settings)
            children.callback(child.kill)
            return child, log

        yield start


@pytest.fixture
def console(start):
    """Runs `pgguard console` as a deployment does, but on loopback, and gives its URL."""

    def console(*arguments, **settings):
        child, log = start(
            *PGGUARD, *[a.replace("0.0.0.0:9434", "127.0.0.1:0") for a in arguments], **settings
        )

        def listening():
            assert child.running, log.read_text()
            return [e["url"] for e in json_lines(log.read_text()) if e.get("event") == "listening"]

        return wait_until(listening, "the console to listen")[0]

    return console


@pytest.fixture
def serve(start):
    """Runs pgguard as a deployment does, and gives its ports, its process and its output."""

    def serve(*command, **settings):
        child, log = start(*command, **settings)

        def listening():
            assert child.running, log.read_text()
            return [e for e in json_lines(log.read_text()) if e.get("event") == "listening"]

        (event,) = wait_until(listening, "pgguard to listen")
        port, metrics_port = (int(event[key].rpartition(":")[2]) for key in ("listen", "metrics"))
        return SimpleNamespace(port=port, metrics_port=metrics_port, child=child, log=log)

    return serve
