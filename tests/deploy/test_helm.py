import json
import os
import re
import shutil
import signal
import urllib.request

import psycopg
import pytest
import yaml

from pgguard import __version__
from pgguard.demo.postgres import free_port
from support import PGGUARD, ROOT, pgguard, program, run, wait_until
from support.console import Visitor
from support.proxy import policy_toml
from support.tokens import passfile

CHART = ROOT / "deploy/helm/pgguard"
REQUIRED = {"image": {"repository": "example/pgguard"}, "upstream": {"host": "127.0.0.1"}}
EVERYTHING = {
    "tls": {"secret": "server"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "networkPolicy": {
        "enabled": True,
        "postgres": {
            "podLabels": {"app": "postgres"},
            "namespace": "data",
            "alsoFrom": [{"podSelector": {"matchLabels": {"app": "backup"}}}],
        },
        "agents": {"podLabels": {"app": "agent"}, "alsoTo": [{"ports": [{"port": 443}]}]},
    },
}
CONSOLE = {"enabled": True, "tlsSecret": "web", "database": "my shop"}


def helm(*arguments, **values):
    text = json.dumps({**REQUIRED, **values})
    return run(program("helm"), *arguments, CHART, "--values=-", input=text)


def render(**values):
    rendered = helm("template", "pgguard", "--namespace=tools", **values)
    assert rendered.returncode == 0, rendered.stderr
    objects = filter(None, yaml.safe_load_all(rendered.stdout))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


@pytest.fixture
def run_pod(serve, tmp_path):
    """Lays out the pod's volumes under a folder, and runs its container's arguments on loopback."""

    def run_pod(objects, secrets=None):
        pod = objects["Deployment", "pgguard"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            folder = tmp_path / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            volume = volumes[mount["name"]]
            if "secret" in volume:
                for name, file in secrets[volume["secret"]["secretName"]].items():
                    shutil.copy(file, folder / name)
            else:
                for name, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                    (folder / name).write_text(text)
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert f"--listen=0.0.0.0:{ports['postgres']}" in container["args"]
        assert f"--metrics=0.0.0.0:{ports['metrics']}" in container["args"]
        arguments = [
            re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", word).replace("=/etc/", f"={tmp_path}/etc/")
            for word in container["args"]
        ]
        env = dict(os.environ)
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            env[variable["name"]] = (
                secrets[source["name"]][source["key"]].read_text() if source else variable["value"]
            )
        proxy = serve(*PGGUARD, *arguments, env=env)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = container[probe]["httpGet"]["path"]
            opener.open(f"http://127.0.0.1:{proxy.metrics_port}{path}").close()
        return proxy

    return run_pod


@pytest.mark.parametrize(
    "values", [{}, {**EVERYTHING, "console": CONSOLE}], ids=["defaults", "everything"]
)
def test_the_chart_passes_lint(values):
    linted = helm("lint", "--strict", **values)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_the_default_pod_guards_its_database(db, run_pod):
    objects = render(upstream={"host": "127.0.0.1", "port": db.port})
    proxy = run_pod(objects)

    agent = db.connect(port=proxy.port)
    with pytest.raises(psycopg.Error, match="write_outside_transaction"):
        agent.execute("INSERT INTO t VALUES (1)")
    agent.execute("BEGIN; INSERT INTO t VALUES (2); COMMIT")
    assert db.ids() == [2]


def test_a_pod_finds_the_primary_and_chains_its_audit_log(db, run_pod, tmp_path):
    key, dsn = tmp_path / "key", tmp_path / "dsn"
    key.write_text("k" * 32)
    dsn.write_text(f"user=agent password={db.password}")
    hosts = {
        "host": "127.0.0.1",
        "port": db.port,
        "moreHosts": [f"127.0.0.1:{free_port()}", "localhost"],
    }
    objects = render(
        upstream={**hosts, "targetSessionAttrs": "primary", "probeSecret": "probe"},
        auditKeySecret="audit",
        auditRequired=True,
        extraEnv=[{"name": "PGGUARD_CONSOLE_URL", "value": "https://console.test"}],
    )
    proxy = run_pod(objects, {"audit": {"key": key}, "probe": {"dsn": dsn}})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{proxy.metrics_port}/status.json") as reply:
        status = json.load(reply)
    assert [host["state"] for host in status["upstreams"][0]["hosts"]] == [
        "primary",
        "down",
        "primary",
    ]
    assert status["console_url"] == "https://console.test"

    db.connect(port=proxy.port).execute("BEGIN; INSERT INTO t VALUES (1); COMMIT")
    wait_until(lambda: '"outcome":"committed"' in proxy.log.read_text(), "the audit line")
    lines = "".join(re.findall(r'^{"version":1,.*\n', proxy.log.read_text(), re.MULTILINE))
    assert "intact: 2 " in pgguard("audit", "verify", "--audit-key", key, "-", input=lines).stdout


def test_a_pod_links_to_the_console_and_counts_waiting_requests(db, run_pod, tmp_path):
    db.install_ledger()
    objects = render(
        upstream={"host": "127.0.0.1", "port": db.port},
        approvalsSecret="approvals",
        webhookKeySecret="signing",
        console={"url": "https://console.test"},
    )
    secret = {"webhook": tmp_path / "webhook", "dsn": tmp_path / "dsn"}
    secret["webhook"].write_text(f"http://127.0.0.1:{free_port()}/")
    secret["dsn"].write_text(db.admin_dsn)
    (tmp_path / "key").write_text("whsec_" + "k" * 32)
    proxy = run_pod(objects, {"approvals": secret, "signing": {"key": tmp_path / "key"}})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def page(path):
        with opener.open(f"http://127.0.0.1:{proxy.metrics_port}/{path}") as reply:
            return reply.read().decode()

    assert json.loads(page("status.json"))["console_url"] == "https://console.test"
    wait_until(lambda: f'pgguard_approvals_readable{{database="{db.name}"}} 1' in page("metrics"))


def test_a_pod_takes_its_policy_and_both_sides_tls_from_its_volumes(
    new_db, tls_postgres, certificates, run_pod
):
    db = new_db(tls_postgres)
    objects = render(
        upstream={"host": "127.0.0.1", "port": db.port, "sslmode": "verify-full", "caSecret": "ca"},
        policy={"text": "\n  # starts indented\r\n" + policy_toml(allow=["read"])},
        drain={"delaySeconds": 0},
        **EVERYTHING,
    )
    server = {"tls.crt": certificates.cert, "tls.key": certificates.key}
    proxy = run_pod(objects, {"server": server, "ca": {"ca.crt": certificates.ca}})

    agent = db.connect(port=proxy.port, sslmode="verify-full", sslrootcert=certificates.ca)
    upstream_tls = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert agent.execute(upstream_tls).fetchone() == (True,)
    with pytest.raises(psycopg.Error, match="not_allowed"):
        agent.execute("BEGIN; INSERT INTO t VALUES (1); COMMIT")
    assert db.ids() == []
    assert proxy.child.stop(signal.SIGTERM) == 0
    assert '"rule":"not_allowed"' in proxy.log.read_text()


def test_every_selector_finds_the_pods_and_a_drain_has_time_to_finish():
    objects = render(drain={"delaySeconds": 20, "graceSeconds": 100}, **EVERYTHING)
    pod = objects["Deployment", "pgguard"]["spec"]["template"]
    service = objects["Service", "pgguard"]
    selector = service["spec"]["selector"]

    assert selector.items() <= pod["metadata"]["labels"].items()
    assert selector.items() <= service["metadata"]["labels"].items()
    for kind in ("Deployment", "PodDisruptionBudget", "ServiceMonitor"):
        assert objects[kind, "pgguard"]["spec"]["selector"] == {"matchLabels": selector}
    assert service["spec"]["sessionAffinity"] == "ClientIP"
    assert pod["spec"]["terminationGracePeriodSeconds"] > 120
    assert pod["spec"]["containers"][0]["image"] == f"example/pgguard:{__version__}"
    assert objects["ServiceMonitor", "pgguard"]["metadata"]["labels"]["release"] == "monitoring"
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert objects["PrometheusRule", "pgguard"]["spec"] == alerts


def test_the_network_policies_leave_pgguard_as_the_agents_only_way_to_postgres():
    objects = render(**EVERYTHING)
    proxy = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "tools"}},
        "podSelector": {"matchLabels": objects["Service", "pgguard"]["spec"]["selector"]},
    }

    postgres = objects["NetworkPolicy", "pgguard-postgres"]
    assert postgres["metadata"]["namespace"] == "data"
    assert postgres["spec"]["podSelector"] == {"matchLabels": {"app": "postgres"}}
    others = [{"podSelector": {"matchLabels": {"app": app}}} for app in ("postgres", "backup")]
    assert postgres["spec"]["ingress"] == [{"from": [proxy, *others]}]

    to_proxy, *rest = objects["NetworkPolicy", "pgguard-agents"]["spec"]["egress"]
    assert to_proxy == {"to": [proxy], "ports": [{"port": 6433}]}
    assert {port["port"] for rule in rest for port in rule["ports"]} == {53, 443}


def test_the_console_pod_signs_in_with_tls_on_both_sides(
    new_db, tls_postgres, certificates, console, tmp_path
):
    db = new_db(tls_postgres)
    db.install_ledger()
    upstream = {"host": "127.0.0.1", "port": db.port, "sslmode": "verify-full", "caSecret": "ca"}
    objects = render(upstream=upstream, console=CONSOLE)
    pod = objects["Deployment", "pgguard-console"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    secrets = {
        "web": {"tls.crt": certificates.cert, "tls.key": certificates.key},
        "ca": {"ca.crt": certificates.ca},
    }
    volumes = {volume["name"]: volume["secret"]["secretName"] for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        folder = tmp_path / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        for name, file in secrets[volumes[mount["name"]]].items():
            shutil.copy(file, folder / name)

    url = console(*[word.replace("=/etc/", f"={tmp_path}/etc/") for word in container["args"]])
    visitor, probe = Visitor(url, certificates.ca), container["livenessProbe"]["httpGet"]
    assert url.startswith(probe["scheme"].lower() + ":")
    assert visitor.get(probe["path"]).status == 200
    assert 'value="my shop"' in visitor.get("/").text
    assert visitor.sign_in("postgres", db.server.password("postgres"), db.name).status == 200
    assert [cookie.secure for cookie in visitor.cookies] == [True]


def test_the_console_pod_takes_the_charts_environment_and_path(
    new_db, tls_postgres, certificates, console
):
    db = new_db(tls_postgres)
    db.install_ledger()
    variables = {"PGSSLROOTCERT": "system", "SSL_CERT_FILE": str(certificates.ca)}
    objects = render(
        upstream={"host": "127.0.0.1", "port": db.port, "sslmode": "verify-full"},
        extraEnv=[{"name": name, "value": value} for name, value in variables.items()],
        # A null takes a value away, as if the release were older than it.
        console={
            "enabled": True,
            "allowPlaintext": True,
            "tlsSecret": None,
            "url": "https://a.test/b",
        },
    )
    (container,) = objects["Deployment", "pgguard-console"]["spec"]["template"]["spec"][
        "containers"
    ]
    env = os.environ | {each["name"]: each["value"] for each in container["env"]}
    visitor = Visitor(console(*container["args"], env=env))
    for kind in "startupProbe", "livenessProbe", "readinessProbe":
        probe = container[kind]["httpGet"]
        assert (probe["scheme"], visitor.get(probe["path"]).status) == ("HTTP", 200)
    visitor.url += "/b"
    assert "Sign out" in visitor.sign_in("postgres", db.server.password("postgres"), db.name).text


def test_the_console_reaches_postgres_and_is_no_replica_of_the_proxy():
    objects = render(console=CONSOLE, **EVERYTHING)
    labels = objects["Deployment", "pgguard-console"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service", "pgguard-console"]["spec"]["selector"] == labels
    assert not objects["Service", "pgguard"]["spec"]["selector"].items() <= labels.items()
    (rule,) = objects["NetworkPolicy", "pgguard-postgres"]["spec"]["ingress"]
    assert {"matchLabels": labels} in [peer["podSelector"] for peer in rule["from"]]
    closed = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"]}
    assert objects["NetworkPolicy", "pgguard-console"]["spec"] == closed


def test_a_new_policy_rolls_the_pods():
    before, after = (
        render(policy={"text": policy_toml(mode=mode)})["Deployment", "pgguard"]["spec"]["template"]
        for mode in ("observe", "enforce")
    )
    assert before != after


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"upstream": {"host": ""}}, "upstream.host"),
        ({"image": {"repository": ""}}, "image.repository"),
        ({"tls": {"secretName": "misspelt"}}, "secretName"),
        ({"networkPolicy": {"enabled": True}}, "podLabels"),
        ({"console": {"enabled": True}}, "console.tlsSecret"),
    ],
)
def test_a_missing_or_misspelt_value_is_named(values, named):
    rendered = helm("template", **values)
    assert rendered.returncode != 0
    assert named in rendered.stderr


def test_a_pod_takes_tokens_with_its_passfile_and_an_issuers_keys(db, run_pod, issuer, tmp_path):
    mounted = f"{tmp_path}/etc/pgguard/issuers/corp.pem"
    objects = render(
        upstream={"host": "127.0.0.1", "port": db.port},
        policy={"text": issuer.policy().replace(str(issuer.public_file), mounted)},
        passfileSecret="logins",
        issuerKeysConfigMap="keys",
    )
    objects["ConfigMap", "keys"] = {"data": {"corp.pem": issuer.public_file.read_text()}}
    proxy = run_pod(objects, {"logins": {"pgpass": passfile(tmp_path, db.server)[1]}})
    agent = db.connect(port=proxy.port, password=issuer.token())
    assert agent.execute("SELECT session_user").fetchone() == ("agent",)


def test_the_console_gets_what_single_sign_on_needs(console, provider, tmp_path):
    oidc = {"issuer": provider.url, "clientId": "console", "secret": "sso"}
    values = {"enabled": True, "allowPlaintext": True, "oidc": oidc}
    assert "console.url" in helm("template", "pgguard", console=values).stderr
    objects = render(console={**values, "url": f"http://127.0.0.1:{provider.console_port}"})
    pod = objects["Deployment", "pgguard-console"]["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    folder = tmp_path / container["volumeMounts"][0]["mountPath"].lstrip("/")
    folder.mkdir(parents=True)
    (folder / volume["secret"]["items"][0]["path"]).write_text(provider.client_secret)
    env = {**os.environ, **{each["name"]: "user=console" for each in container["env"]}}
    arguments = [word.replace("=/etc/", f"={tmp_path}/etc/") for word in container["args"]]
    reply = Visitor(console(*arguments, env=env)).get("/oidc-sign-in")
    assert reply.url.startswith(f"{provider.url}/interaction/")
