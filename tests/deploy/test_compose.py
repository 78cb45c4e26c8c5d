"""The Compose stack's services, run as processes with the arguments and files that it renders."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import click
import psycopg
import pytest
import yaml

from pgguard.approvals import requests
from pgguard.cli.console import command as console_command
from pgguard.cli.serve import command as serve_command
from support import PGGUARD, ROOT, pgguard, program, psql, run, wait_until
from support.console import Visitor

PASSWORD = "it's a `pass`: \\word"


@pytest.fixture(scope="module")
def services():
    file = ROOT / "deploy/compose/compose.yaml"
    env = {**os.environ, "AGENT_PASSWORD": PASSWORD}
    rendered = run(program("docker-compose"), "-f", file, "config", "--format=json", env=env)
    assert (rendered.returncode, rendered.stderr) == (0, "")
    return json.loads(rendered.stdout)["services"]


def mounts(service):
    return {m["target"]: Path(m["source"]) for m in service["volumes"] if m["type"] == "bind"}


def test_the_stack_guards_its_database(services, new_postgres, serve, console, tmp_path):
    server = new_postgres()
    database = services["postgres"]["environment"]["POSTGRES_DB"]
    server.execute("DROP DATABASE bank")
    server.execute("DROP ROLE agent")
    server.execute(f"CREATE DATABASE {database}")

    def here(service):
        address = f"127.0.0.1:{server.port}"
        command = [word.replace("postgres:5432", address) for word in service["command"]]
        for target, source in mounts({"volumes": [], **service}).items():
            command = [word.replace(target, str(source)) for word in command]
        return command

    (script,) = mounts(services["postgres"]).values()
    env = {**os.environ, **services["postgres"]["environment"]}
    loaded = psql(server.dsn(database, "postgres"), "-vON_ERROR_STOP=1", "-f", script, env=env)
    assert loaded.returncode == 0, loaded.stderr
    assert "PGPASSWORD" in services["ledger"]["environment"]
    env = {**os.environ, "PGPASSWORD": server.password("postgres")}
    installed = pgguard(*here(services["ledger"]), env=env)
    assert installed.returncode == 0, installed.stderr
    assert pgguard(*here(services["journal"]), env=env).returncode == 0
    env = {**os.environ, "PGGUARD_LISTEN": "127.0.0.1:0", "PGGUARD_METRICS": "127.0.0.1:0"}
    [script] = here(services["passfile"])
    script = script.replace("$$", "$").replace("/run/pgguard", str(tmp_path))
    assert (
        run("sh", "-c", script, env=os.environ | services["passfile"]["environment"]).stderr == ""
    )
    passfile = Path(services["pgguard"]["environment"]["PGGUARD_PASSFILE"])
    env["PGGUARD_PASSFILE"] = str(tmp_path / passfile.relative_to("/run/pgguard"))
    if os.geteuid():  # as root, the container's user, 0640 will do
        Path(env["PGGUARD_PASSFILE"]).chmod(0o600)
    proxy = serve(*PGGUARD, *here(services["pgguard"]), env=env)

    debit = "UPDATE accounts SET balance = balance - 100 WHERE id = 1"
    credit = "UPDATE accounts SET balance = balance + 100 WHERE id = 2"
    transfer = f"BEGIN /* pgguard key='t1' */; {debit}; {credit}; COMMIT"
    dsn = server.dsn(database, "agent", proxy.port, password=PASSWORD)
    with psycopg.connect(dsn, autocommit=True) as agent:
        agent.execute(transfer)
        for sql, rule in [
            (debit, "write_outside_transaction"),
            (f"BEGIN; {debit}; COMMIT", "check_failed"),
            (transfer, "already_applied"),
            ("BEGIN; UPDATE accounts SET balance = 250; COMMIT", "approval_required"),
        ]:
            with pytest.raises(psycopg.Error, match=rule):
                agent.execute(sql)
    with server.connect(database) as direct:
        balances = direct.execute("SELECT balance FROM accounts ORDER BY id").fetchall()
    assert balances == [(400,), (100,)]
    wait_until(lambda: '"outcome":"committed"' in proxy.log.read_text(), "the audit line")

    env = {**os.environ, "PGPASSWORD": server.password("postgres")}
    assert services["approver"]["environment"] == services["ledger"]["environment"]
    assert pgguard(*here(services["approver"]), env=env).returncode == 0
    oncall = Visitor(console(*here(services["console"])))
    oncall.sign_in("oncall", services["postgres"]["environment"]["ONCALL_PASSWORD"], database)
    assert "Update every row of public.accounts" in oncall.get("/").text
    assert "public.accounts" in oncall.get("/changes").text
    with server.connect(database) as direct:
        [request] = requests.search(direct, limit=1)
        requests.decide(direct, request.id, True)
        wait_until(lambda: requests.find(direct, request.id).status == "applied", "the work")
    assert "Paused agent" in oncall.post("/sessions/pause?role=agent").text

    # `docker compose kill` would mark the container as stopped by hand. In it, pgguard is pid 1.
    documented = (ROOT / "docs/deployment.md").read_text()
    script = re.search(r"reload with `docker compose exec pgguard sh -c '(.*) 1'`", documented)[1]
    assert 'ENTRYPOINT ["pgguard"]' in (ROOT / "Dockerfile").read_text()
    assert not services["pgguard"].get("init")
    assert run("sh", "-c", f"{script} {proxy.child.process.pid}").returncode == 0
    wait_until(lambda: proxy.log.read_text().count('"policy_loaded"') == 2, "the reload")


def test_only_pgguard_leads_to_postgres_and_nothing_is_published_beyond_loopback(services):
    (network,) = services["postgres"]["networks"]
    members = {name for name, service in services.items() if network in service.get("networks", ())}
    assert members == {"postgres", "pgguard", "ledger", "approver", "journal", "console"}
    assert "ports" not in services["postgres"]
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", [])} == {"127.0.0.1"}


def test_prometheus_and_grafana_are_provisioned_to_find_each_other(services):
    config = mounts(services["prometheus"])["/etc/prometheus"] / "prometheus.yml"
    assert run(program("promtool"), "check", "config", config).returncode == 0
    (job,) = yaml.safe_load(config.read_text())["scrape_configs"]
    port = re.search(r"PGGUARD_METRICS=\S+:(\d+)", (ROOT / "Dockerfile").read_text())[1]
    assert job["static_configs"] == [{"targets": [f"pgguard:{port}"]}]

    files = {t: yaml.safe_load(s.read_text()) for t, s in mounts(services["grafana"]).items()}
    (source,) = files["/etc/grafana/provisioning/datasources/pgguard.yaml"]["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = files["/etc/grafana/provisioning/dashboards/pgguard.yaml"]["providers"]
    assert files[f"{provider['options']['path']}/pgguard.json"]["panels"]


def test_the_files_that_add_secrets_set_variables_that_pgguard_reads():
    files = [f"-f{ROOT}/deploy/compose/{name}.yaml" for name in ("compose", "tokens", "sso")]
    env = {**os.environ, "OIDC_ISSUER": "https://login.test", "OIDC_CLIENT_ID": "console"}
    rendered = run(program("docker-compose"), *files, "config", "--format=json", env=env)
    services = json.loads(rendered.stdout)["services"]
    for name, command in (("pgguard", serve_command), ("console", console_command)):
        variables = services[name]["environment"]
        context = click.Context(command, **command.context_settings)
        with mock.patch.dict(os.environ, variables):
            read = {each.resolve_envvar_value(context) for each in command.params}
        assert {value for key, value in variables.items() if key != "PGPASSWORD"} <= read
        assert {f"/run/secrets/{each['source']}" for each in services[name]["secrets"]} <= read
