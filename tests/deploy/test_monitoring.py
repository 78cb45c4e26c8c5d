"""The dashboard and the alerts, against a real Prometheus that scrapes a real proxy."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from string import Template

import psycopg
import pytest
import yaml

from pgguard.demo.postgres import free_port
from support import ROOT, program, run, wait_until

RULES = ROOT / "deploy/prometheus/alerts.yml"
RULE_TESTS = RULES.with_suffix(".test.yml")
(GROUP,) = yaml.safe_load(RULES.read_text())["groups"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]
FILES = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]


@pytest.fixture
def prometheus(start, tmp_path):
    """Scrapes a proxy every second, and gives a function that runs a query."""

    def scrape(proxy):
        targets = [{"targets": [f"127.0.0.1:{proxy.metrics_port}"]}]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "pgguard", "static_configs": targets}],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        start(program("prometheus"), f"--web.listen-address={address}", *FILES, cwd=tmp_path)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def query(expression):
            form = urllib.parse.urlencode({"query": expression}).encode()
            with opener.open(f"http://{address}/api/v1/query", form) as reply:
                found = json.load(reply)["data"]["result"]
            return [series["metric"] for series in found if series["value"][1] != "NaN"]

        def scraped():
            with suppress(urllib.error.URLError):
                return query("up == 1")

        wait_until(scraped, "the first scrape", timeout=60)
        return query

    return scrape


def mixed_traffic(proxy):
    with proxy.connect(application_name="mixed") as agent:
        for sql in [
            "SELECT 1",
            "BEGIN; UPDATE accounts SET balance = balance WHERE id = 1; COMMIT",
            "INSERT INTO t VALUES (1)",
            "BEGIN; SELECT missing FROM t",
            "ROLLBACK",
        ]:
            with suppress(psycopg.DatabaseError):
                agent.execute(sql)


def test_under_mixed_traffic_every_panel_has_data_and_a_real_fault_raises_its_alert(
    db, guard, prometheus, tmp_path
):
    db.install_ledger()
    passfile = tmp_path / "passfile"
    passfile.touch(0o600)
    passfile.write_text(f"*:*:{db.name}:agent:{db.password}\n")
    flags = ["--approvals-dsn", db.admin_dsn, "--passfile", passfile]
    proxy = guard(flags=flags, apply_approved=True, approve_above_rows=1000)
    query = prometheus(proxy)
    proxy.connect(application_name="holder").execute("BEGIN; INSERT INTO t VALUES (2)")
    variables = {"profile": "agents", "user": ".*", "database": db.name}
    variables |= {"__rate_interval": "1m", "__range": "1h"}
    empty = {Template(expression).substitute(variables) for expression in QUERIES}

    def all_have_data():
        mixed_traffic(proxy)
        empty.difference_update([expression for expression in empty if query(expression)])
        return not empty

    with suppress(TimeoutError):
        wait_until(all_have_data)
    assert empty == set()

    checked = run(program("promtool"), "check", "metrics", input=proxy.get("/metrics")[1])
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    for rule in GROUP["rules"]:
        for selector in re.findall(r"pgguard_\w+(?:\{.*?\})?", rule["expr"]):
            assert query(selector), f"{rule['alert']} reads a series that does not exist yet"

    assert query('ALERTS{alertname="PgguardUnknownOutcome"}') == []
    with pytest.raises(psycopg.Error):
        proxy.connect().execute("VACUUM no_such_table")
    (alert,) = wait_until(lambda: query('ALERTS{alertname="PgguardUnknownOutcome"}'), "the alert")
    assert (alert["user"], alert["database"]) == ("agent", db.name)


def test_promtool_fires_every_alert():
    tested = run(program("promtool"), "test", "rules", RULE_TESTS)
    assert tested.returncode == 0, tested.stdout + tested.stderr
    fired = set(re.findall(r'alertname(?:="|: )(\w+)', RULE_TESTS.read_text()))
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_each_alert_points_to_its_runbook_entry(rule):
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == rule["alert"].lower()
    assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
