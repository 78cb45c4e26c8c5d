"""Real `pgguard serve` processes in front of a test's database."""

import re
import signal
import urllib.error
import urllib.request

import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from pgguard.demo.processes import LaunchError
from pgguard.demo.proxy import Proxy, json_lines, read_from
from support.postgres import Endpoint

PROFILE = "agents"
MAX_USES = 100
CRASH = re.compile(r'"event": ?"session_crashed"|Traceback \(most recent call last\)')


def policy_toml(**keys):
    """A policy with one profile. Checks are `check=[{"name": ..., "tables": [...], ...}]`."""
    return tomli_w.dumps({"version": 1, "profile": [{"name": PROFILE, **keys}]})


class Process(Proxy):
    """A proxy with an audit log, which can serve one test after another."""

    def __init__(self, upstream, *, audit_file, flags=(), **options):
        self.audit_file = audit_file
        self.checked = 0
        self.uses = 0
        super().__init__(upstream, flags=["--audit-log", audit_file, *flags], **options)

    def load(self, policy):
        offset = self.log_size()
        previous = self.policy_file.read_text()
        self.policy_file.write_text(policy)
        self.child.process.send_signal(signal.SIGHUP)
        event = self.wait_for_event(offset, "policy_loaded", "reload_failed")
        if event["event"] != "policy_loaded":
            self.policy_file.write_text(previous)
            raise LaunchError(f"the proxy refused the policy: {event}")

    def crashes(self):
        """The log since the last call, if it shows a crash."""
        start, self.checked = self.checked, self.log_size()
        text = read_from(self.log_file, start)
        return text if CRASH.search(text) else ""


class Guard(Endpoint):
    """One test's view of a proxy: `port`, `dsn`, `dsn_for()` and `connect()` go through it.

    `log`, `events` and `audit` hold only what this test caused. A shared proxy's metrics and
    status page also show earlier tests' databases; `metric` leaves those out.
    """

    def __init__(self, process, db, shared, log_start=0):
        super().__init__(db, process.port)
        self.process = process
        self.shared = shared
        self.signalled = False
        self.metrics_port = process.metrics_port
        self.metrics_url = process.metrics_url
        self.policy_file = process.policy_file
        self.audit_file = process.audit_file
        self._log_start = log_start
        self._audit_start = self.audit_file.stat().st_size if shared else 0

    @property
    def pid(self):
        return self.process.pid

    def log(self):
        """Standard error, as text."""
        return read_from(self.process.log_file, self._log_start)

    def stdout(self):
        return self.process.stdout_file.read_text()

    def events(self, name=None):
        """The log's JSON lines: `events("policy_loaded")`."""
        return [event for event in json_lines(self.log()) if name in (None, event.get("event"))]

    def audit(self):
        """The audit log's JSON lines so far. They lag behind the replies: use `wait_until`."""
        lines = json_lines(read_from(self.audit_file, self._audit_start))
        return [line for line in lines if not self.shared or self.db.name in str(line)]

    def get(self, path):
        """The status and body of a page on the metrics address: `get("/readyz")`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(self.metrics_url + path, timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metrics(self, prefix=""):
        """The samples in /metrics; each has a `name`, `labels` and a `value`."""
        lines = [line for line in self.get("/metrics")[1].splitlines() if line.startswith(prefix)]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the matching samples: `metric("pgguard_refusals_total", rule="timeout")`."""
        return sum(
            sample.value
            for sample in self.metrics(name)
            if sample.name == name
            and labels.items() <= sample.labels.items()
            and not (self.shared and sample.labels.get("database", self.db.name) != self.db.name)
        )

    def reload(self, toml=None, **keys):
        """Replace the policy by a valid one, and wait until it is in force."""
        self.process.load(toml or policy_toml(**keys))

    def signal(self, number):
        self.signalled = True
        self.process.child.process.send_signal(number)

    def wait(self):
        """The exit status, once the process has ended."""
        self.signalled = True
        return self.process.child.wait()

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.signal(signal.SIGKILL)
        return self.wait()

    def restart(self):
        """Kill the process if it still runs, and start another on the same ports."""
        self.kill()
        self.process.start()


class Pool:
    """Lends each test its proxies, and keeps those that the next test can use."""

    def __init__(self, upstream, new_folder):
        self._upstream = upstream
        self._new_folder = new_folder
        self._idle = []

    def lend(self, db, toml=None, *, flags=(), env=None, upstream=None, private=False, **keys):
        assert not (toml and keys), "give either a policy's text or its keys"
        upstream = upstream or db.server.url
        is_own_text = toml and not toml.startswith("#:schema")  # as the shipped policies do
        shared = upstream == self._upstream and not (is_own_text or flags or env or private)
        policy = toml or policy_toml(**keys)
        if shared and self._idle:
            process = self._idle[-1]  # it stays in the pool if the policy is refused
            log_start = process.log_size()
            if process.policy_file.read_text() != policy:
                process.load(policy)
            return Guard(self._idle.pop(), db, shared, log_start)
        audit_file = self._new_folder() / "audit.jsonl"
        audit_file.touch()
        process = Process(upstream, policy=policy, flags=flags, env=env, audit_file=audit_file)
        return Guard(process, db, shared)

    def take_back(self, guard):
        """What went wrong in the proxy, if anything did."""
        process = guard.process
        trouble = process.crashes()
        if not (guard.signalled or process.child.running):
            trouble = f"the proxy exited with {process.child.wait()}\n{guard.log()}"
        process.uses += 1
        # Each test's database takes one of the proxy's limited label sets.
        if guard.shared and process.uses < MAX_USES and not guard.signalled and not trouble:
            self._idle.append(process)
        else:
            process.close()
        return trouble

    def close(self):
        trouble = "".join(process.crashes() for process in self._idle)
        for process in self._idle:
            process.close()
        return trouble
