import json

from pgguard.policy.file.loading import load
from pgguard.telemetry.health import HostHealth, UpstreamHealth

UP = UpstreamHealth("a:1", [HostHealth("a:1", "up", "")], True, "")
DOWN = UpstreamHealth("b:1", [HostHealth("b:1", "down", "no")], False, "Postgres is unreachable")


async def test_readiness_says_why_it_fails_while_health_holds(rig):
    assert await rig.get("/readyz") == (503, "not ready: Postgres has not been checked yet\n")
    rig.telemetry.upstreams_checked([UP], [])
    assert await rig.get("/readyz") == (200, "ready\n")
    rig.telemetry.upstreams_checked([DOWN], [])
    assert await rig.get("/readyz") == (503, "not ready: Postgres is unreachable\n")
    assert await rig.value("pgguard_upstream_reachable") == 0
    rig.telemetry.upstreams_checked([UP], [])
    rig.telemetry.draining = True
    assert await rig.get("/readyz") == (503, "not ready: draining\n")
    assert await rig.get("/healthz") == (200, "ok\n")


async def test_a_failed_reload_shows_until_one_succeeds(rig):
    rig.telemetry.upstreams_checked([UP], [])
    rig.telemetry.reload_failed("p.toml:9: profile[1].check[1]: not 'from the file'", "p.toml")
    assert await rig.value("pgguard_last_reload_successful") == 0
    _, text = await rig.get("/status.json")
    assert "reload failed" in json.loads(text)["problems"][0]
    assert "from the file" not in text

    rig.telemetry.policy_loaded(load(None))
    assert await rig.value("pgguard_last_reload_successful") == 1
    assert await rig.value("pgguard_reload_failures_total") == 1


async def test_nothing_can_be_changed_over_http(rig):
    for path in ("/", "/status.json", "/metrics", "/readyz"):
        async with rig.client.post(path) as reply:
            assert reply.status == 405
