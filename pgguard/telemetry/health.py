"""How this replica is doing, apart from its sessions."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from pgguard.policy.file.model import Policy
from pgguard.telemetry.audit import AuditLog

# Listed so that each counter exists at 0: Prometheus cannot see an increase from nothing.
REJECTIONS: Final = (
    "authentication_failed",
    "bad_key",
    "internal_error",
    "login_timeout",
    "no_profile",
    "passwordless",
    "plaintext",
    "protocol_error",
    "refused_by_server",
    "replication",
    "too_many_sessions",
    "upstream_unreachable",
)


@dataclass
class Health:
    started: float
    audit: AuditLog | None
    policy: Policy | None = None
    policy_loaded: float = 0.0
    reload_failing: bool = False
    reload_failures: int = 0
    reachable: bool | None = None  # None until the first check
    draining: bool = False
    rejections: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REJECTIONS, 0)))

    def unready_because(self) -> str | None:
        if self.draining:
            return "draining"
        if self.reachable is None:
            return "Postgres has not been checked yet"
        return None if self.reachable else "Postgres is unreachable"
