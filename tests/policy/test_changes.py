import itertools
from fnmatch import fnmatchcase

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from pgguard.policy.file.loading import parse
from pgguard.policy.file.model import Profile
from pgguard.policy.review.diff import COMPARISONS, compare, loosens
from pgguard.policy.review.overlap import reaching_beyond


def policy(*profiles):
    named = [{"name": "p", **profile} for profile in profiles]
    return parse(tomli_w.dumps({"version": 1, "profile": named}).encode(), "policy.toml")


def directions(old, new):
    differences = compare(policy(*old), policy(*new))
    return {change.direction for each in differences for change in each.changes}


def check(**keys):
    return {"check": [{"name": "c", "tables": ["s.a", "s.b"], **keys}]}


TIGHT_AND_LOOSE = [
    ({}, {"mode": "observe"}),
    ({}, {"autocommit_writes": "single"}),
    ({"autocommit_writes": "single"}, {"autocommit_writes": "allow"}),
    ({}, {"routines": ["f"]}),
    ({"routines": ["s.f"]}, {"routines": ["f"]}),
    ({}, {"autocommit_tables": ["s.a"]}),
    ({}, {"phantom_transactions": "allow"}),
    ({}, {"temporary_objects": True}),
    ({}, {"retry_scope": "session"}),
    ({"write_tables": ["s.a"]}, {}),
    ({"write_tables": []}, {"write_tables": ["s.a"]}),
    ({"max_bytes_returned": "1023kB"}, {"max_bytes_returned": "1MB"}),
    ({"lock_timeout": "1s"}, {}),
    ({}, {"recovery": "off"}),
    ({}, {"recovery": "savepoint"}),
    ({}, {"savepoint_grace": "1m"}),
    ({}, {"failed_commit": "silent"}),
    ({}, {"annotate_errors": False}),
    ({"require_key": True}, {}),
    ({"journal": True}, {}),
    ({"require_where": True}, {}),
    ({"duplicate_window": "1m"}, {}),
    ({"duplicate_window": "1m"}, {"duplicate_window": "59s"}),
    ({}, {"retry_cooldown": "1s"}),
    ({"destructive": "refuse"}, {"destructive": "approve"}),
    ({"destructive": "approve"}, {}),
    ({"approve_above_rows": 5}, {"approve_above_rows": 6}),
    ({"approve_above_rows_per_hour": 5}, {}),
    ({"approve_tables": ["s.*"]}, {"approve_tables": ["s.a"]}),
    ({}, {"approval_expires": "2d"}),
    ({"approval_ignores": ["t.at"]}, {"approval_ignores": ["*.at"]}),
    ({}, {"apply_approved": True}),
    ({"allow": ["read"]}, {"allow": ["read", "write"]}),
    ({"tables": ["*.*"]}, {}),
    ({"tables": ["s.a"]}, {"tables": ["s.a*"]}),
    ({"tables": ["s.a"]}, {"tables": ["*.a"]}),
    ({"tables": ["?*.a"]}, {"tables": ["*.a"]}),  # which also admits the bare name
    ({"deny_tables": ["s.a"]}, {}),
    ({"deny_tables": ["s.*"]}, {"deny_tables": ["s.a*"]}),
    ({"deny_functions": ["f"]}, {"deny_functions": ["s.f"]}),
    ({"users": ["bot"]}, {"users": ["bot*"]}),
    ({"databases": ["a"]}, {"databases": ["a", "b"]}),
    (check(together=True), {}),
    (check(together=True, tables=["s.a", "s.b", "s.c"]), check(together=True)),
    (check(after="SELECT true"), check(after="SELECT true", tables=["s.a"])),
    *[
        ({key: low}, loose)
        for keys, low, high in [
            (["max_rows_changed", "max_rows_returned", "retry_attempts"], 9, 10),
            (["statement_timeout", "transaction_timeout", "retry_elapsed"], "90s", "2m"),
            (["idle_in_transaction_timeout"], "90s", "2m"),
        ]
        for key in keys
        for loose in ({key: high}, {})
    ],
]


@pytest.mark.parametrize(("tight", "loose"), TIGHT_AND_LOOSE, ids=str)
def test_each_key_has_a_direction(tight, loose):
    assert directions([tight], [loose]) == {"looser"}
    assert directions([loose], [tight]) == {"tighter"}


def test_no_key_is_left_out_of_the_comparison():
    assert {*COMPARISONS, "users", "databases"} == set(Profile.model_fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"recovery": "off"}, {"recovery": "savepoint"}),
        ({}, {"upstream": "postgresql://db"}),
        (check(after="SELECT 1 < 2"), check(after="SELECT 1 < 3")),
        (check(after="SELECT true"), check(before="SELECT true")),
    ],
)
def test_what_cannot_be_ranked_is_looser_both_ways(one, other):
    assert directions([one], [other]) == directions([other], [one]) == {"looser"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"mode": "enforce", "retry_cooldown": "60s"}),
        ({"allow": ["read", "ddl"]}, {"allow": ["ddl", "read"]}),
        ({"tables": ["s.*"]}, {"tables": ["s.a", "s.*"]}),
        ({"deny_tables": ["s.a*"]}, {"deny_tables": ["S.a", "s.a?*"]}),
        ({"users": ["a*"]}, {"users": ["a", "a*?"]}),
    ],
)
def test_another_spelling_is_no_change(one, other):
    assert directions([one], [other]) == set()


def test_denying_a_schema_in_place_of_a_function_loses_functional_notation():
    named, whole = {"deny_functions": ["s.f"]}, {"deny_functions": ["s.*"]}
    assert directions([named], [whole]) == {"looser", "tighter"}
    assert directions([named], [{"deny_functions": ["s.*", "s.f"]}]) == {"tighter"}


def test_a_new_name_is_neither_looser_nor_tighter():
    renamed = {"name": "q", **check(name="d", together=True)}
    assert directions([check(together=True)], [renamed]) == {"neutral"}


STRICT = {"name": "strict", "users": ["bot_*"], "allow": ["read"]}
OPEN = {"name": "open"}


@pytest.mark.parametrize(
    "new",
    [
        [OPEN, STRICT],
        [OPEN],
        [{"name": "hole", "users": ["*_7"], "databases": ["prod"]}, STRICT, OPEN],
        [{**STRICT, "users": ["bot_?*"]}, OPEN],
        [{**STRICT, "databases": ["prod"]}, OPEN],
    ],
    ids=["reordered", "removed", "shadowed", "fewer users", "fewer databases"],
)
def test_a_login_that_falls_to_a_looser_profile_is_found(new):
    before, after = policy(STRICT, OPEN), policy(*new)
    (found,) = [each for each in compare(before, after) if loosens([each])]
    login = (found.example.user, found.example.database)
    assert (before.match(*login).read_only, after.match(*login).read_only) == (True, False)


def test_patterns_too_intricate_to_compare_count_as_looser(monkeypatch):
    monkeypatch.setattr("pgguard.policy.review.overlap.MAX_STEPS", 2000)
    tangle = "*a" + "?" * 30
    assert directions([{}], [{"users": [tangle]}]) == {"looser"}
    assert directions([{"tables": ["s.*"]}], [{"tables": [f"s.{tangle}"]}]) == {"looser"}
    assert directions([{"users": [tangle]}], [{"users": [tangle]}]) == set()


GLOBS = st.lists(st.text("ab*?", min_size=1, max_size=3), min_size=1, max_size=2)
NAMES = ["".join(name) for size in range(1, 5) for name in itertools.product("abc", repeat=size)]
PROFILES = st.lists(
    st.fixed_dictionaries({"users": GLOBS, "max_rows_returned": st.integers(1, 3)}),
    min_size=1,
    max_size=3,
).map(lambda profiles: policy(*({**p, "name": f"p{n}"} for n, p in enumerate(profiles))))


@given(PROFILES, PROFILES)
def test_the_verdict_agrees_with_trying_every_login(old, new):
    def gains(user):
        before, after = old.match(user, "db"), new.match(user, "db")
        return bool(after and (not before or after.max_rows_returned > before.max_rows_returned))

    differences = compare(old, new)
    examples = [each.example.user for each in differences]
    assert loosens(differences) == any(map(gains, NAMES + examples))


@given(GLOBS, GLOBS)
def test_no_widened_pattern_is_missed(old, new):
    uncovered = [name for name in NAMES if not any(fnmatchcase(name, glob) for glob in old)]
    widened = {glob for glob in new if any(fnmatchcase(name, glob) for name in uncovered)}
    assert widened <= set(reaching_beyond(new, old))
