"""Every upstream of this proxy: whose each is, how each is doing, and where a cancel goes."""

import asyncio
from collections.abc import Mapping

import structlog

from pgguard.policy.file.model import Policy
from pgguard.proxy.host import Host
from pgguard.proxy.probes import ProbeLoginFailed, dsn_for, probe
from pgguard.proxy.settings import SettingError
from pgguard.proxy.upstream import Upstream
from pgguard.telemetry.observer import Telemetry

PROBE_SECONDS = 5.0

log = structlog.get_logger()


class Upstreams:
    def __init__(
        self, default: Upstream, probe_login: Mapping[str, str] | None, telemetry: Telemetry
    ) -> None:
        self._default = default
        self._probe_login = probe_login
        self._telemetry = telemetry
        self._by_profile: dict[str, Upstream] = {}
        self._serves_writers: dict[Upstream, bool] = {}
        self._login_failures: dict[Host, str] = {}

    def adopt(self, policy: Policy) -> None:
        """Raises SettingError, and then changes nothing."""
        by_url = {upstream.url: upstream for upstream in [*self._serves_writers, self._default]}
        for profile in policy.profiles:
            if profile.upstream is not None and profile.upstream not in by_url:
                try:
                    by_url[profile.upstream] = Upstream(profile.upstream)
                except ValueError as error:
                    raise SettingError(f"the upstream of profile {profile.name}: {error}") from None
        self._by_profile = {
            profile.name: by_url[profile.upstream or self._default.url]
            for profile in policy.profiles
        }
        self._serves_writers = dict.fromkeys(self._by_profile.values(), False)
        for profile in policy.profiles:
            self._serves_writers[self.of(profile.name)] |= not profile.read_only
        for host in self.hosts():
            host.on_change = self.report

    def of(self, profile: str) -> Upstream:
        return self._by_profile[profile]

    def hosts(self) -> list[Host]:
        return [host for upstream in self._serves_writers for host in upstream.hosts]

    def reload_trust(self) -> list[str]:
        """What went wrong, if anything did."""
        faults = []
        for upstream in self._serves_writers:
            try:
                upstream.reload_trust()
            except ValueError as error:
                faults.append(str(error))
        return faults

    async def probe(self) -> None:
        await asyncio.gather(*map(self._probe, self.hosts()))
        self.report()

    async def keep_probing(self) -> None:
        """Each host at its own pace, so that a silent one holds up no news of the others."""
        running: dict[Host, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                self.report()
                running = {host: task for host, task in running.items() if not task.done()}
                for host in self.hosts():
                    if host not in running:
                        running[host] = group.create_task(self._probe(host))

    async def _probe(self, host: Host) -> None:
        fault, failure = host.fault, ""
        try:
            await probe(host, self._probe_login)
        except ProbeLoginFailed as error:
            failure = str(error)
        except Exception as error:  # the other hosts' probes must go on
            log.error("probe_crashed", upstream=str(host), exc_info=error)
        if failure != self._login_failures.get(host, ""):
            self._login_failures[host] = failure
            if failure:
                log.warning("probe_login_failed", upstream=str(host), cause=failure)
            self.report()
        if host.fault not in ("", fault):
            log.warning("probe_failed", upstream=str(host), cause=host.fault)

    def report(self) -> None:
        if login := self._probe_login:
            up = [host for host in self.hosts() if not host.fault]
            self._telemetry.locks.use_probes({(h.name, h.port): dsn_for(h, login) for h in up})
        self._telemetry.upstreams_checked(
            [upstream.health(writers) for upstream, writers in self._serves_writers.items()],
            [str(host) for host in self.hosts() if self._login_failures.get(host)],
        )
