"""One proxy in front of two servers, chosen by the profile."""

import json
import signal

import pytest
import tomli_w
from proxy.common import fall_asleep, last_words, turned_away

from support import pgguard, wait_until
from support.postgres import Endpoint
from support.proxy import policy_toml
from support.wire import dial

WHERE = "SELECT inet_server_port()"


def split(other, url):
    own = {"name": "other", "databases": [other.name], "upstream": url}
    return tomli_w.dumps({"version": 1, "profile": [own, {"name": "rest"}]})


def test_each_login_reaches_its_own_server_and_any_replica_cancels_it(db, tls_db, guard):
    one, other = (guard(split(tls_db, tls_db.server.url)) for _ in range(2))
    for each in db, tls_db:
        client = dial(Endpoint(each, one.port))
        assert client.sql(WHERE).value == str(each.port)
        fall_asleep(client, each)
        client.cancel(other.port)
        assert client.read().sqlstate == "57014"


def test_one_servers_outage_is_reported_and_leaves_the_replica_ready(
    db, tls_db, guard, closed_port
):
    proxy = guard(split(tls_db, f"postgresql://127.0.0.1:{closed_port}"))
    assert f":{closed_port}" in turned_away(tls_db.dsn_for(port=proxy.port)).message
    assert dial(proxy).sql("SELECT 1").value == "1"
    assert proxy.get("/readyz")[0] == 200
    assert proxy.metric("pgguard_upstream_reachable") == 0
    assert f":{closed_port}" in json.loads(proxy.get("/status.json")[1])["problems"][0]


def test_a_reload_moves_a_login_once_its_transaction_has_ended(db, guard):
    proxy = guard(private=True)
    idle, busy = dial(proxy), dial(proxy)
    busy.each("BEGIN", "INSERT INTO t VALUES (1)")
    proxy.reload(upstream=db.server.socket_url)
    error = last_words(idle.read_to_end())
    assert (error.sqlstate, "another server" in error.message) == ("57P01", True)
    assert busy.sql("COMMIT").tags == ["COMMIT"]
    assert last_words(busy.read_to_end()).sqlstate == "57P01"
    assert db.ids() == [1]

    stays = dial(proxy)
    proxy.reload(upstream=db.server.socket_url, require_where=True)
    proxy.policy_file.write_text(policy_toml(upstream=f"{db.server.url}?sslrootcert=missing.pem"))
    proxy.signal(signal.SIGHUP)
    (failure,) = wait_until(lambda: proxy.events("reload_failed"))
    assert "missing.pem" in failure["message"]
    for client in stays, dial(proxy):
        assert client.sql("SELECT inet_server_port() IS NULL").value == "t"


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("postgresql://a,b", 0, "server at postgresql://a,b"),
        ("postgresql://me:secret@a", 2, "leave out"),
    ],
)
def test_policy_check_shows_the_upstream_and_never_a_password(tmp_path, url, status, words):
    (tmp_path / "policy.toml").write_text(policy_toml(upstream=url))
    checked = pgguard("policy", "check", tmp_path / "policy.toml")
    output = checked.stdout + checked.stderr
    assert (checked.returncode, words in output, "secret" in output) == (status, True, False)
