import json

import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from pgguard.policy.file.model import Profile
from pgguard.policy.review.sentences import describe
from support.proxy import policy_toml

CHECK = {"name": "c", "tables": ["public.t"], "after": "SELECT 'literal' <> ''"}
# A value other than the default for every key but the name.
OTHER_VALUES = {
    "destructive": "approve",
    "irreversible": "refuse",
    "keep_destroyed": "1GB",
    "approve_above_rows": 3,
    "approve_above_rows_per_hour": 30,
    "approve_additions": False,
    "apply_approved": True,
    "approve_tables": ["s.vault"],
    "approval_expires": "2h",
    "approval_ignores": ["*.updated_at"],
    "isolation": "serializable",
    "scope_settings": ["app.tenant"],
    "users": ["bot"],
    "databases": ["shop"],
    "mode": "observe",
    "autocommit_writes": "single",
    "routines": ["pay"],
    "recovery": "savepoint",
    "savepoint_grace": "3s",
    "failed_commit": "silent",
    "annotate_errors": False,
    "require_key": True,
    "journal": True,
    "duplicate_window": "7m",
    "max_rows_changed": 11,
    "allow": ["read"],
    "tables": ["a.b"],
    "deny_tables": ["c.d"],
    "deny_functions": ["wipe"],
    "mask": ["public.customers.email"],
    "mask_lookup": ["public.customers.email"],
    "require_where": True,
    "max_rows_returned": 12,
    "statement_timeout": "4s",
    "idle_in_transaction_timeout": "5s",
    "transaction_timeout": "6s",
    "upstream": "postgresql://db",
    "retry_attempts": 13,
    "retry_elapsed": "8m",
    "retry_cooldown": "9m",
    "autocommit_tables": ["public.checkpoint*"],
    "phantom_transactions": "allow",
    "temporary_objects": True,
    "search_path": ["shop"],
    "write_tables": ["public.t*"],
    "max_bytes_returned": "10MB",
    "lock_timeout": "2s",
    "retry_scope": "session",
    "check": [CHECK],
}


@pytest.fixture
def file(tmp_path):
    def write(text=None, **keys):
        path = tmp_path / f"policy{len(list(tmp_path.iterdir()))}.toml"
        path.write_text(text or policy_toml(**keys))
        return str(path)

    return write


def run(*arguments, **options):
    return CliRunner().invoke(main, ["policy", *arguments], catch_exceptions=False, **options)


def answer(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def test_check_spells_out_the_defaults(file):
    result = run("check", file())
    assert result.exit_code == 0
    assert "A write outside BEGIN and COMMIT is refused" in result.output
    assert "A transaction may change any number of rows." in result.output
    assert "Warnings" not in result.output


def test_check_gives_every_setting_as_the_file_spells_it(file):
    keys = {**OTHER_VALUES, "allow": ["write"]}
    (profile,) = answer("check", file(**keys))["profiles"]
    unset = {"conserves": None, "unchanged": None, "before": None, "together": False}
    identity = {"issuer": None, "claims": None, "settings": None, "audit_settings": []}
    assert profile["settings"] == {**keys, **identity, "check": [{**CHECK, **unset}]}


@pytest.mark.parametrize("key", OTHER_VALUES)
def test_every_key_shows_in_the_sentences(key):
    base = {"name": "p", "retry_attempts": 2}
    if key in ("irreversible", "keep_destroyed"):
        base["journal"] = True
    if key.startswith("approval_") or key in ("approve_additions", "apply_approved"):
        base["approve_above_rows"] = 1
    if key == "mask_lookup":
        base["mask"] = OTHER_VALUES["mask"]
    assert describe(Profile(**{**base, key: OTHER_VALUES[key]})) != describe(Profile(**base))


def test_the_sentences_can_leave_out_the_checks_sql():
    profile = Profile(name="p", check=[CHECK])
    assert "literal" in str(describe(profile))
    assert "literal" not in str(describe(profile, with_sql=False))


@pytest.mark.parametrize(
    ("keys", "warned"),
    [
        ({"mode": "observe"}, ["mode"]),
        ({"autocommit_writes": "allow", "routines": ["pay"]}, ["autocommit_writes", "routines"]),
        ({"routines": ["api.*"]}, ["routines"]),
        ({"recovery": "off", "savepoint_grace": "1s"}, ["recovery", "savepoint_grace"]),
        (
            {"failed_commit": "silent", "annotate_errors": False},
            ["failed_commit", "annotate_errors"],
        ),
        ({"allow": ["read", "write"]}, ["allow"]),
        ({"allow": ["read", "write"], "tables": ["public.*"]}, []),
        ({"allow": ["read", "maintenance"]}, ["allow"]),
        ({"tables": ["public.Orders"]}, ["tables"]),
        ({"autocommit_tables": ["state.*"]}, ["autocommit_tables"]),
        ({"phantom_transactions": "allow"}, ["phantom_transactions"]),
        ({"tables": ["s.a"], "write_tables": ["s.a", "s.b"]}, ["write_tables"]),
        ({"write_tables": ["s.a"], "autocommit_tables": ["s.b"]}, ["autocommit_tables"]),
        ({"search_path": ["app", "public"], "tables": ["app.*"]}, []),
        ({"search_path": ["app", "public"], "autocommit_tables": ["app.a"]}, ["autocommit_tables"]),
        ({"retry_scope": "session"}, ["retry_scope"]),
        ({"retry_cooldown": "1h"}, ["retry_cooldown"]),
        ({"statement_timeout": "2m", "transaction_timeout": "1m"}, ["statement_timeout"]),
    ],
    ids=str,
)
def test_check_warns_of_a_loosened_guard_or_an_idle_key(file, keys, warned):
    assert [warning["key"] for warning in answer("check", file(**keys))["warnings"]] == warned


def test_check_warns_of_a_profile_that_earlier_ones_shadow_between_them(file):
    path = file(
        """version = 1
        profile = [
            {name = "short", users = ["bot"]},
            {name = "long", users = ["bot?*"]},
            {name = "shadowed", users = ["bot*"], databases = ["shop"]},
            {name = "partly", users = ["b*"]},
        ]"""
    )
    (warning,) = answer("check", path)["warnings"]
    assert warning["profile"] == "shadowed"
    assert '"short" or "long"' in warning["message"]


def test_a_bad_file_exits_2_from_every_command(file):
    good, bad = file(), file(mod="observe")
    for arguments in (["check", bad], ["explain", bad, "--user", "u", ""], ["diff", good, bad]):
        result = run(*arguments)
        assert result.exit_code == 2
        assert "did you mean 'mode'?" in result.stderr
        assert "did you mean 'mode'?" in answer(*arguments)["errors"][0]


def verdicts(*arguments, **options):
    statements = answer("explain", "--user", "bot", *arguments, **options)["statements"]
    return [(each["kind"], each["verdict"], each["rule"]) for each in statements]


def test_explain_follows_the_transaction_through_the_text(file):
    assert verdicts(file(), "BEGIN; DELETE FROM t; COMMIT; DROP TABLE t") == [
        ("transaction", "allowed", None),
        ("write", "allowed", None),
        ("transaction", "allowed", None),
        ("ddl", "refused", "write_outside_transaction"),
    ]


def test_explain_can_assume_an_open_transaction(file):
    assert verdicts(file(), "DELETE FROM t", "--in-transaction") == [("write", "allowed", None)]
    assert verdicts(file(require_where=True), "DELETE FROM t", "--in-transaction") == [
        ("write", "refused", "missing_where")
    ]


def test_explain_foretells_what_the_commit_will_meet(file):
    def explained(sql, **keys):
        return run("explain", file(**keys), "--user", "bot", "--in-transaction", sql).output

    asked = explained("DROP TABLE t", destructive="approve")
    assert "needs approval, because it is destructive: it would drop table t" in asked
    assert "more than 5 rows" in explained("DELETE FROM t WHERE a", approve_above_rows=5)
    assert "s.t needs approval" in explained("DELETE FROM s.t WHERE a", approve_tables=["s.*"])
    sql = "DELETE FROM t; CREATE TABLE u (); DROP TABLE u"
    rules = [each[2] for each in verdicts(file(destructive="refuse"), sql, "--in-transaction")]
    assert rules == ["destructive", None, None]
    widening = "ALTER TABLE t ALTER name TYPE varchar(99)"
    assert verdicts(file(destructive="refuse"), widening, "--in-transaction")[0][1] == "unknown"


def test_explain_reads_a_file_as_windows_saves_it(file):
    text = "SELECT 1;\r\n\r\n".encode("utf-8-sig")
    assert verdicts(file(), "-", input=text) == [("read", "allowed", None)]


@pytest.mark.parametrize("text", [b"SELEC 1", b"SELECT '\xff'", b"'", b"SELECT 1\0; DROP TABLE t"])
def test_explain_refuses_what_it_cannot_read(file, text):
    assert verdicts(file(), "-", input=text) == [(None, "refused", "unparsable")]


def test_explain_says_when_the_server_has_the_last_word(file):
    output = run("explain", file(), "--user", "bot", "SELECT debit(1)").output
    assert "read: allowed" in output
    assert "refused if it tries to write" in output


def test_explain_asks_for_the_database_only_when_it_decides_the_profile(file):
    path = file(
        """version = 1
        profile = [
            {name = "live", users = ["bot", "ana"], databases = ["prod"]},
            {name = "rest", users = ["bot"]},
        ]"""
    )
    explain = ["explain", path, "SELECT 1", "--user"]
    assert answer(*explain, "ana")["profile"] == "live"
    assert answer(*explain, "bot", "--database", "dev")["profile"] == "rest"
    assert "add --database" in answer(*explain, "bot")["errors"][0]
    assert "no profile matches" in answer(*explain, "eve")["errors"][0]


def test_diff_exits_1_only_when_something_is_looser(file):
    tight, loose = file(max_rows_changed=10), file(max_rows_changed=20)
    result = run("diff", tight, loose)
    assert result.exit_code == 1
    assert "looser   max_rows_changed: 10 -> 20" in result.output
    assert run("diff", loose, tight).exit_code == run("diff", tight, tight).exit_code == 0
    assert run("diff", tight, loose, "--json").exit_code == 1
    assert answer("diff", loose, tight)["differences"][0]["changes"] == [
        {"direction": "tighter", "key": "max_rows_changed", "detail": "20 -> 10"}
    ]
