"""How this replica is doing, apart from its sessions."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from pgguard.policy.file.model import Policy
from pgguard.telemetry.approvals import Approvals
from pgguard.telemetry.audit import AuditLog

# Listed so that each counter exists at 0: Prometheus cannot see an increase from nothing.
REJECTIONS: Final = (
    "authentication_failed",
    "bad_key",
    "search_path",
    "masked_column",
    "internal_error",
    "invalid_token",
    "login_timeout",
    "no_profile",
    "no_suitable_host",
    "passwordless",
    "pinned_setting",
    "plaintext",
    "protocol_error",
    "refused_by_server",
    "replication",
    "too_many_sessions",
    "upstream_login_failed",
    "upstream_unreachable",
)


class HostHealth(NamedTuple):
    name: str
    state: str  # primary, standby, up (and either of those) or down
    cause: str  # of its being down


class UpstreamHealth(NamedTuple):
    name: str
    hosts: list[HostHealth]
    usable: bool
    problem: str

    @property
    def reachable(self) -> bool:
        return any(host.state != "down" for host in self.hosts)


@dataclass
class Health:
    started: float
    audit: AuditLog | None
    policy: Policy | None = None
    policy_loaded: float = 0.0
    reload_failure: str = ""
    reload_failures: int = 0
    upstreams: list[UpstreamHealth] = field(default_factory=list)  # empty until the first check
    probe_login_fails_at: list[str] = field(default_factory=list)
    approvals: Approvals = field(default_factory=Approvals)
    draining: bool = False
    rejections: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REJECTIONS, 0)))

    def unready_because(self) -> str | None:
        if self.draining:
            return "draining"
        if not self.upstreams:
            return "Postgres has not been checked yet"
        # Taking the replica out for one server's sake would cut off the others' agents too.
        if any(upstream.usable for upstream in self.upstreams):
            return None
        return "; ".join(upstream.problem for upstream in self.upstreams)

    @property
    def reachable(self) -> bool:
        return bool(self.upstreams) and all(upstream.reachable for upstream in self.upstreams)
