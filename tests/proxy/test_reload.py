"""SIGHUP: a new policy and new certificates, with no session lost."""

import signal

import psycopg
import pytest
from proxy.common import last_words

from support import wait_until
from support.postgres import Certificates
from support.proxy import policy_toml
from support.wire import dial


def fail_to_reload(proxy):
    before = len(proxy.events("reload_failed"))
    proxy.signal(signal.SIGHUP)
    return wait_until(lambda: proxy.events("reload_failed")[before:], "the reload")[0]["message"]


def test_a_session_takes_the_new_policy_at_its_next_transaction(db, guard):
    proxy = guard()
    busy, idle = dial(proxy), dial(proxy)
    busy.each("BEGIN", "INSERT INTO t VALUES (1)")
    proxy.reload(allow=["read"])
    busy.each("INSERT INTO t VALUES (2)", "COMMIT")
    for client in busy, idle, dial(proxy):
        assert client.sql("BEGIN", "INSERT INTO t VALUES (3)", "COMMIT").rule == "not_allowed"
    assert db.ids() == [1, 2]


def test_a_session_that_no_profile_matches_any_more_is_closed(db, guard):
    proxy = guard()
    client = dial(proxy)
    client.each("BEGIN", "INSERT INTO t VALUES (1)", "COMMIT", "BEGIN", "INSERT INTO t VALUES (2)")
    proxy.reload(users=["another"])
    assert last_words(client.read_to_end()).sqlstate == "28000"
    assert db.ids() == [1]


def test_a_bad_policy_keeps_the_old_one_and_shows(db, guard):
    proxy = guard(private=True, allow=["read"])
    client = dial(proxy)
    proxy.policy_file.write_text(policy_toml(alow=["write"]))
    assert "alow" in fail_to_reload(proxy)
    proxy.policy_file.unlink()
    assert "cannot be read" in fail_to_reload(proxy)
    assert proxy.metric("pgguard_reload_failures_total") == 2
    assert proxy.metric("pgguard_last_reload_successful") == 0
    assert proxy.get("/readyz")[0] == 200
    for each in client, dial(proxy):
        assert each.sql("BEGIN", "INSERT INTO t VALUES (1)", "COMMIT").rule == "not_allowed"

    proxy.policy_file.touch()
    proxy.reload()
    assert proxy.metric("pgguard_last_reload_successful") == 1
    client.sql("BEGIN", "INSERT INTO t VALUES (2)", "COMMIT").ok()
    assert db.ids() == [2]


def test_certificates_are_reloaded_and_a_bad_pair_keeps_the_old(db, guard, tmp_path):
    files = Certificates.issue(tmp_path)
    old_ca = files.ca.rename(tmp_path / "old.pem")
    proxy = guard(flags=files.flags)

    def connect(root):
        return proxy.connect(sslmode="verify-full", sslrootcert=root)

    earlier = connect(old_ca)
    old_key = files.key.read_bytes()
    Certificates.issue(tmp_path)
    proxy.reload()
    connect(files.ca)
    with pytest.raises(psycopg.OperationalError, match="certificate verify failed"):
        connect(old_ca)
    assert earlier.execute("SELECT 1").fetchone() == (1,)

    files.key.write_bytes(old_key)
    proxy.policy_file.write_text(policy_toml(allow=["read"]))
    assert str(files.key) in fail_to_reload(proxy)
    assert proxy.metric("pgguard_last_reload_successful") == 0
    with pytest.raises(psycopg.Error, match="not_allowed"):
        connect(files.ca).execute("BEGIN; INSERT INTO t VALUES (1); COMMIT")
