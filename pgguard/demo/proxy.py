"""A real `pgguard serve` process on free loopback ports."""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pgguard.demo.processes import Child, Folder, LaunchError, wait_for


class Proxy(AbstractContextManager["Proxy"]):
    """Starts the proxy and waits until it listens.

        with Proxy(server.url, policy=toml_text, flags=["--max-sessions", "5"]) as proxy:
            psycopg.connect(server.dsn("shop", "agent", proxy.port))

    Without `policy` it runs with no policy file. `flags` come last, so they override the ports.
    """

    def __init__(
        self,
        upstream: str,
        *,
        policy: str | None = None,
        flags: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = 0
        self.metrics_port = 0
        self._folder = Folder()
        self.folder = self._folder.path
        self.policy_file = self.folder / "policy.toml"
        self.log_file = self.folder / "pgguard.log"
        self.stdout_file = self.folder / "stdout"
        self.log_file.touch()
        self._flags: list[str | Path] = ["--upstream", upstream, *flags]
        if policy is not None:
            self.policy_file.write_text(policy, encoding="utf-8")
            self._flags[:0] = ["--policy", self.policy_file]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PGGUARD_")}
        self._env = {**inherited, **(env or {})}
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self.child.process.pid

    @property
    def metrics_url(self) -> str:
        return f"http://127.0.0.1:{self.metrics_port}"

    def start(self) -> None:
        """Start again, on the same ports, after the process has ended."""
        # -P keeps a checkout in the working directory from shadowing the installed package.
        command: list[str | Path] = [sys.executable, "-P", "-m", "pgguard", "serve"]
        command += ["--listen", f"127.0.0.1:{self.port}"]
        command += ["--metrics", f"127.0.0.1:{self.metrics_port}", *self._flags]
        offset = self.log_size()
        with self.stdout_file.open("ab") as stdout:
            self.child = Child(command, self.log_file, signal.SIGKILL, env=self._env, stdout=stdout)
        listening = self.wait_for_event(offset, "listening")
        self.port = int(listening["listen"].rpartition(":")[2])
        self.metrics_port = int(listening["metrics"].rpartition(":")[2])

    def close(self) -> None:
        if hasattr(self, "child"):
            self.child.kill()
        self._folder.remove()

    def log_size(self) -> int:
        return self.log_file.stat().st_size

    def wait_for_event(self, offset: int, *names: str) -> dict[str, Any]:
        """The first of these events that is logged from byte `offset` on."""

        def look() -> dict[str, Any] | None:
            running = self.child.running
            text = read_from(self.log_file, offset)
            for event in json_lines(text):
                if event.get("event") in names:
                    return event
            if not running:
                raise LaunchError(f"pgguard serve exited with {self.child.wait()}:\n{text}")
            return None

        return wait_for(look, f"pgguard serve to log {names[0]}")


def read_from(file: Path, offset: int) -> str:
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read().decode(errors="replace")


def json_lines(text: str) -> list[dict[str, Any]]:
    """The JSON objects in a log, without a last line that is still being written."""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
