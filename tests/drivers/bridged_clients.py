"""The Node and Java drivers, behind the interface of `python_clients`.

One process for each language serves every test. It reads a call from each line, as tab-separated
fields, and answers with a line: `ok` and the values, or `error`, the SQLSTATE and the message.
"""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from drivers.python_clients import DriverError

from support import ROOT, missing

HERE = Path(__file__).parent


def installed(path):
    """Something that scripts/install-drivers puts under .tools."""
    path = ROOT / ".tools" / path
    return path if path.exists() else missing(f"{path.name} (from scripts/install-drivers)")


@contextmanager
def start_bridge(*command):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8") as process:
        try:
            yield process
        finally:
            process.kill()


class BridgedClient:
    """Any method is a call to the bridge, and a list among its arguments is spread."""

    def __init__(self, bridge, *login):
        self._bridge = bridge
        self.connect(*login)

    def __getattr__(self, verb):
        return lambda *arguments: self._call(verb, arguments)

    def _call(self, verb, arguments):
        fields = [verb]
        for argument in arguments:
            fields += argument if isinstance(argument, list | range) else [argument]
        print(*fields, sep="\t", file=self._bridge.stdin, flush=True)
        status, *values = self._bridge.stdout.readline().removesuffix("\n").split("\t")
        if status == "error":
            raise DriverError(*values)
        assert status == "ok", f"the bridge ended during {verb}"
        return values
