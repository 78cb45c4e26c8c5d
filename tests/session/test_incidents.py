"""The three incidents through psql."""

import subprocess

import pytest
from session.common import DEBITED, UNTOUCHED, wait_for_rollback

from support import incident, program, psql

STOP = ["-v", "ON_ERROR_STOP=1"]


def test_half_a_transfer_happens_directly_and_not_through_the_proxy(db, guard):
    result = psql(guard().dsn, *STOP, "-f", incident(1))
    assert "pgguard[write_outside_transaction]" in result.stderr
    assert (result.returncode, db.balances()) == (3, UNTOUCHED)
    psql(db.dsn, *STOP, "-f", incident(1))
    assert db.balances() == DEBITED


def test_psqls_own_savepoints_do_not_revive_a_refused_transaction(db, guard):
    script = "BEGIN; UPDATE accounts SET balance = 0 WHERE id = 1; DELETE FROM t; COMMIT;"
    result = psql(guard(require_where=True).dsn, "-v", "ON_ERROR_ROLLBACK=on", input=script)
    assert "pgguard[missing_where]" in result.stderr
    assert db.balances() == UNTOUCHED


def test_the_second_attempt_succeeds_and_leaves_no_aborted_transaction(db, guard):
    assert "current transaction is aborted" in psql(db.dsn, "-f", incident(2)).stderr
    command = [program("psql"), "-XAtq", guard().dsn, "-f", incident(2), "-f", "-"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as shell:
        assert [shell.stdout.readline() for _ in range(2)] == ["north|42\n", "south|7\n"]
        wait_for_rollback(db)
        assert db.sessions() == ["idle"]


@pytest.mark.parametrize(
    ("policy", "dsn"),
    [({}, {"options": "-c pgguard.key=migration-7"}), ({"duplicate_window": "10m"}, {})],
    ids=["key", "window"],
)
def test_the_migration_runs_once_across_a_restart(db, guard, ledger, policy, dsn):
    proxy = guard(private=True, **policy)
    assert psql(proxy.dsn_for(**dsn), "-1", *STOP, "-f", incident(3)).returncode == 0
    proxy.restart()
    again = psql(proxy.dsn_for(**dsn), "-1", *STOP, "-f", incident(3))
    assert "pgguard[already_applied]" in again.stderr
    assert (db.value("SELECT count(*) FROM credits"), db.balances()) == (2, [525, 25])
