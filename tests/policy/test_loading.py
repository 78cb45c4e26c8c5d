import hashlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pgguard.policy.file.loading import MAX_BYTES, PolicyError, load, parse
from pgguard.policy.file.values import format_duration, parse_duration

HEAD = 'version = 1\n[[profile]]\nname = "p"\n'
CHECK = '[[profile.check]]\nname = "c"\ntables = ["public.a"]\n'


def profile_of(text):
    return parse((HEAD + text).encode(), "policy.toml").profiles[0]


def complaint(text):
    with pytest.raises(PolicyError) as raised:
        parse(text if isinstance(text, bytes) else text.encode(), "policy.toml")
    return str(raised.value)


def test_with_no_file_every_login_gets_the_default_profile():
    profile = load(None).match("anyone", "anywhere")
    assert (profile.name, profile.autocommit_writes) == ("default", "refuse")
    assert (profile.savepoint_grace, profile.statement_timeout) == (10.0, None)
    with pytest.raises(ValidationError):
        profile.mode = "observe"


def test_the_hash_is_the_files_sha256(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(HEAD)
    assert load(path).hash == hashlib.sha256(HEAD.encode()).hexdigest()


def test_the_first_matching_profile_applies():
    policy = parse(
        b"""version = 1
        profile = [
            {name = "a", users = ["bot_?"], databases = ["shop"]},
            {name = "b", users = ["bot*"]},
        ]""",
        "policy.toml",
    )
    assert policy.match("bot_1", "shop").name == "a"
    assert policy.match("bot_12", "shop").name == "b"
    assert policy.match("bot_1", "shop2").name == "b"
    assert policy.match("Bot_1", "shop") is None


def test_padding_a_name_that_postgres_will_cut_does_not_change_the_profile():
    role = "r" * 63
    text = f'{HEAD}users = ["{role}"]\n[[profile]]\nname = "others"'
    assert parse(text.encode(), "policy.toml").match(role + "x", "db").name == "p"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('mod = "observe"', "policy.toml:4: profile[1].mod: unknown key; did you mean 'mode'?"),
        ('\n\nrecovery = "rolback"', "policy.toml:6: profile[1].recovery: 'rolback' is not one of"),
        ('recovery = "Off"', "did you mean 'off'?"),
        ('allow = ["read", "wirte"]', "allow[2]: 'wirte' is not one of"),
        ("zzz = 1", "the keys here are name, users,"),
        ('application_name = "x"', "unknown key"),
        (
            '[[profile.checks]]\nname = "c"',
            ":4: profile[1].checks: unknown key; did you mean 'check'",
        ),
        ('[profile.check]\nname = "c"', "[[profile.check]], with two brackets"),
        (
            CHECK + 'after = "SELECT true"\nrequire_key = true',
            ":8: profile[1].check[1].require_key",
        ),
        (CHECK + "require_key = true", "above its first [[profile.check]]"),
        ('require_key = "true"', "true or false, without quotes"),
        ("require_key = 1", "true or false"),
        ("max_rows_changed = true", "a whole number"),
        ("max_rows_changed = 0", "at least 1; a limit is off when left out"),
        ("statement_timeout = 30", 'such as "30s"'),
        ('statement_timeout = "0s"', "between 1ms and 365d"),
        ('statement_timeout = "5min"', "the units are"),
        ('users = "bot"', "must be a list"),
        ("users = []", "is empty"),
        ("tables = []", "is empty"),
        ('users = ["a, b"]', "has a comma"),
        ('users = ["bot "]', "stray white space"),
        ('users = ["bot_[0-9]"]', "only * and ?"),
        ('deny_tables = ["public.secret%"]', "only * and ?"),
        ('deny_tables = ["secrets"]', "'public.secrets', or '*.secrets'"),
        ('deny_tables = ["db.public.secrets"]', "schema.name"),
        ("deny_tables = ['public.\"Secrets\"']", "SQL quotes"),
        (f'deny_tables = ["public.{"x" * 64}"]', "longer than any name"),
        ('deny_functions = ["f(int)"]', "write 'f'"),
        ('deny_functions = ["app.lower"]', "write 'lower'"),
        ('tables = ["a.b"]\ndeny_tables = ["a.*"]', "deny_tables denies all of it"),
        ('routines = ["f"]\ndeny_functions = ["f"]', "deny_functions denies all of it"),
        ('allow = ["read"]\nrequire_key = true', "require_key governs writes"),
        ('[[profile]]\nname = "p"', "the profile name 'p' appears 2 times"),
        ('[[profile]]\nmode = "observe"', ":4: profile[2].name: is required"),
        (CHECK, "this has none"),
        (CHECK + "together = false", "this has none"),
        (CHECK + "together = true", "two or more tables"),
        (CHECK + 'before = "SELECT true"\nafter = "SELECT true"', "this has before and after"),
        ((CHECK + 'after = "SELECT true"\n') * 2, "the check name 'c' appears 2 times"),
        (CHECK.replace(".a", ".*") + 'after = "SELECT true"', "exact name"),
        (CHECK + 'after = "SELECT x FROM a"', "write it like public.a"),
        (CHECK + 'after = "SELEC 1"', "cannot be parsed"),
        (CHECK + 'after = ""', "0 statements"),
        (CHECK + 'after = "SELECT 1; SELECT 2"', "2 statements"),
        (CHECK + 'after = "SELECT 1) OR (SELECT true"', "cannot be parsed"),
        (CHECK + 'after = "DELETE FROM public.a RETURNING true"', "must only read"),
        (CHECK + 'after = "SHOW work_mem"', "one SELECT"),
        (CHECK + 'after = "SELECT true; -- done"', "after its semicolon"),
        ("mode = observe", "is not valid TOML: Invalid value (at line 4"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_its_remedy(text, said):
    message = complaint(HEAD + text + "\n")
    assert said in message
    assert all(line.startswith("policy.toml") for line in message.splitlines())


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "version = 1"),
        (HEAD.replace("1", "2"), "version = 1"),
        (HEAD.replace("1", "true"), "version = 1"),
        ("version = 1", "profile: is required"),
        ('hash = "forged"\n' + HEAD, "hash: unknown key"),
        (HEAD.encode("utf-16"), "save the file as UTF-8"),
        (HEAD.encode() + b"# caf\xe9", "policy.toml:4: is not UTF-8"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_policy_is_refused(content, said):
    assert said in complaint(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PolicyError, match=r"absent\.toml: cannot be read: No such file"):
        load(tmp_path / "absent.toml")


def test_every_mistake_is_reported_at_once_up_to_a_limit():
    lines = complaint(HEAD + "".join(f"key{n} = 1\n" for n in range(25))).splitlines()
    assert len(lines) == 21
    assert lines[-1].endswith("and 5 more mistakes")


def test_a_file_saved_on_windows_reads_the_same():
    text = HEAD + CHECK + 'after = """\nSELECT true\nFROM public.a;\n"""\n'
    saved = text.replace("\n", "\r\n").encode("utf-8-sig")
    assert parse(saved, "a").profiles == parse(text.encode(), "b").profiles


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("SELECT true ; ", "SELECT true"),
        ("SELECT ';' = ';';", "SELECT ';' = ';'"),
        ("SELECT true -- always", "SELECT true -- always\n"),
        ("WITH a AS (SELECT true) TABLE a", "WITH a AS (SELECT true) TABLE a"),
    ],
)
def test_a_checks_query_is_stored_ready_for_parentheses(written, stored):
    assert profile_of(f'{CHECK}after = "{written}"').checks[0].after == stored


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("1.5s", 1.5), ("2 m", 120), ("1h", 3600), ("7d", 604800)],
)
def test_durations_become_seconds(text, seconds):
    assert profile_of(f'statement_timeout = "{text}"').statement_timeout == seconds


@given(st.integers(1, 365 * 86_400_000))
def test_a_duration_is_printed_as_it_can_be_read_back(milliseconds):
    seconds = parse_duration(f"{milliseconds}ms")
    assert parse_duration(format_duration(seconds)) == seconds


@given(st.data())
def test_a_damaged_file_loads_or_is_explained(data):
    text = HEAD + 'allow = ["read", "write"]\n' + CHECK + 'after = "SELECT true"\n'
    tokens = re.findall(r"\w+|\W", text)
    junk = st.sampled_from([*tokens, "", "{}", "[]", "1.5", "inf", "2020-01-01", "\0", "é"])
    for _ in range(3):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(junk)
    try:
        outcome = parse("".join(tokens).encode(), "policy.toml").hash
    except PolicyError as error:
        outcome = str(error)
    assert re.match(r"policy\.toml:|[0-9a-f]{64}$", outcome)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('search_path = ["$user", "public"]', "changes with SET ROLE"),
        ('search_path = ["public", "pg_temp"]', "leave out 'pg_temp'"),
        ('search_path = ["app, public"]', "has a comma"),
        ('search_path = ["app*"]', "is a pattern"),
        ('search_path = ["app", "app"]', "appears 2 times"),
        ('search_path = "public"', "must be a list"),
        ('autocommit_tables = ["checkpoints"]', "has no schema"),
        ('allow = ["read"]\ntemporary_objects = true', "governs writes"),
        ("max_bytes_returned = 1000", "is not a size"),
        ('max_bytes_returned = "0MB"', "is not a size"),
        ('max_bytes_returned = "10mb"', "the units are B, kB, MB and GB"),
        ('lock_timeout =\N{NO-BREAK SPACE}"5s"', "line 4 has a no-break space"),
    ],
)
def test_a_mistake_in_a_frameworks_key_names_its_cause(line, cause):
    assert cause in complaint(HEAD + line)
