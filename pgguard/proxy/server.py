"""The life of the proxy's process: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import gc
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog

from pgguard import __version__
from pgguard.policy.file.loading import PolicyError, load
from pgguard.proxy import clock
from pgguard.proxy.allocator import return_large_blocks
from pgguard.proxy.applier import Applier
from pgguard.proxy.clients import Clients
from pgguard.proxy.listener import Listener
from pgguard.proxy.passfile import Passfile
from pgguard.proxy.resets import keep_sweeping
from pgguard.proxy.settings import Address, SettingError, Settings
from pgguard.proxy.token_login import TokenLogins
from pgguard.proxy.upstream import ignored_variables
from pgguard.proxy.upstreams import Upstreams
from pgguard.session.services import Services
from pgguard.session.state.deadlines import CONFIRM_SECONDS
from pgguard.telemetry.announcement import link_to
from pgguard.telemetry.approvals import Approvals
from pgguard.telemetry.lock_monitor import LockMonitor
from pgguard.telemetry.observer import Telemetry
from pgguard.telemetry.webhook import Webhook

_POLL_SECONDS = 0.02

log = structlog.get_logger()


class Proxy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._policy = load(settings.policy)
        takes_tokens = any(profile.issuer for profile in self._policy.profiles)
        self._passfile = Passfile(settings.passfile, is_required=takes_tokens)
        self._tokens = TokenLogins(self._passfile, settings.policy)
        self._tokens.adopt(self._tokens.verifiers_for(self._policy))
        webhook = None
        if settings.webhook:
            key = settings.webhook_key
            webhook = Webhook(settings.webhook, key, settings.console_url)
        approvals = Approvals(webhook, settings.approvals_dsn)
        try:
            self._telemetry = Telemetry(
                settings.audit_log,
                clock.now,
                settings.audit_key,
                settings.audit_required,
                settings.console_url,
                approvals,
                LockMonitor([ledger.dsn for ledger in settings.approvals_dsn]),
            )
        except OSError as error:
            path = error.filename or settings.audit_log
            raise SettingError(f"cannot open the audit log {path}: {error.strerror}") from None
        self._services = Services(
            self._policy, self._telemetry, partial(link_to, settings.console_url)
        )
        self._upstreams = Upstreams(settings.upstream, settings.probe_dsn, self._telemetry)
        self._upstreams.adopt(self._policy)
        self._clients = Clients(
            settings, self._services, self._telemetry, self._upstreams, self._tokens
        )
        self._applier = Applier(
            self._passfile, self._policy, self._upstreams, self._clients,
            self._services.approvals, approvals,
        )  # fmt: skip
        self._stopping = asyncio.Event()
        self._hurried = False

    async def run(self) -> None:
        settings = self._settings
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        _raise_descriptor_limit()
        return_large_blocks()
        try:
            metrics = await self._start_metrics()
            self._telemetry.policy_loaded(self._policy)
            for variable in ignored_variables():
                log.warning("libpq_variable_ignored", variable=variable)
            await self._upstreams.probe()
            await self._applier.start()
            # A full collection would otherwise walk every imported module, and stall all sessions.
            gc.freeze()
            # Last, since on a shared port a start that then failed would drop its share of clients.
            listener = Listener(settings.listen, settings.reuse_port, self._clients.on_client)
            listener.start()
            keep_sweeping(self._clients.relays)
            log.info(
                "listening",
                listen=str(listener.address),
                metrics=str(metrics),
                upstream=str(settings.upstream),
                version=__version__,
            )
            probing = asyncio.create_task(self._upstreams.keep_probing())
            refreshing = asyncio.create_task(self._tokens.keep_refreshing())
            self._applier.begin_applying()
            await self._stopping.wait()
            self._applier.stop()
            refreshing.cancel()
            probing.cancel()
            await self._drain(listener)
        finally:
            self._clients.parsers.close()
            await self._telemetry.close()
        log.info("stopped")

    async def _start_metrics(self) -> Address:
        wanted = self._settings.metrics
        try:
            port = await self._telemetry.start(wanted.host, wanted.port, self._settings.reuse_port)
        except OSError as error:
            raise SettingError(f"cannot serve metrics on {wanted}: {error.strerror}") from None
        return Address(wanted.host, port)

    def _reload(self) -> None:
        """The files are independent: a fault in one holds back only it."""
        settings = self._settings
        self._telemetry.reopen()
        faults = []
        try:
            self._clients.tls = settings.load_certificate()
        except SettingError as error:
            faults.append(str(error))
        try:
            self._passfile.reload()
        except SettingError as error:
            faults.append(str(error))
        faults += self._upstreams.reload_trust()
        try:
            policy = load(settings.policy)
            verifiers = self._tokens.verifiers_for(policy)
            self._upstreams.adopt(policy)
        except (PolicyError, SettingError) as error:
            faults.append(str(error))
        else:
            self._policy = policy
            self._tokens.adopt(verifiers)
            self._upstreams.report()
            self._services.adopt(self._policy)
            self._clients.policy_changed()
            self._telemetry.policy_loaded(self._policy)
        self._applier.reloaded(self._policy)
        if faults:
            self._telemetry.reload_failed("\n".join(faults), str(settings.policy))

    def _stop(self) -> None:
        self._hurried = self._stopping.is_set()
        self._stopping.set()

    def _is_idle(self) -> bool:
        return self._clients.is_empty() and self._applier.is_idle()

    async def _drain(self, listener: Listener) -> None:
        clients = self._clients
        self._telemetry.draining = True
        log.info("draining", sessions=len(clients.relays))
        await _wait_until(lambda: self._hurried, self._settings.drain_delay)
        listener.close()
        clients.drain()
        await _wait_until(lambda: self._hurried or self._is_idle(), self._settings.drain_grace)
        for task in clients.tasks:
            task.cancel()
        for relay in list(clients.relays):
            relay.terminate()
        await _wait_until(clients.is_empty, CONFIRM_SECONDS + 1)


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = clock.now() + seconds
    while not condition() and clock.now() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


def _raise_descriptor_limit() -> None:
    """A session takes two, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
