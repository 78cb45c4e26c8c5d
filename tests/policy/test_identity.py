"""Issuers, claims and pinned settings in a policy file, and in its reviews."""

import re

import pytest
from click.testing import CliRunner

from pgguard.cli.policy import command
from pgguard.policy.file.loading import PolicyError, parse
from pgguard.policy.review.diff import compare

ISSUER = '[[issuer]]\nname = "corp"\nurl = "https://login.test"\naudience = "pgguard"\n'
TOKENS = 'issuer = "corp"\n'


def text(profile=TOKENS, issuer=ISSUER):
    return f'version = 1\n{issuer}[[profile]]\nname = "p"\n{profile}'


def policy(*parts, **more):
    return parse(text(*parts, **more).encode(), "p.toml")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (['issuer = "other"'], "no [[issuer]] has that name"),
        (['claims = {a = "b"}'], "add issuer"),
        (['settings = {"a.b" = "{c}"}'], "add issuer"),
        ([TOKENS + "claims = {}"], "claims is empty"),
        ([TOKENS + 'claims = {a = ["b"]}'], "needs one value"),
        (['settings = {tenant = "a"}'], "not the name of a custom setting"),
        (['settings = {"pgguard.key" = "a"}'], "pgguard's own"),
        (['settings = {"a.b" = "{c"}'], "stray brace"),
        (['settings = {"a.b" = 7}'], "must be text in quotes"),
        (['settings = {"a.b" = "1", "A.b" = "2"}'], "differ only in case"),
        (['audit_settings = ["a.*"]'], "not the name of a custom setting"),
        (['mode = "observe"\nsettings = {"a.b" = "c"}'], 'mode must be "enforce"'),
        (['audience = "a"'], "belongs under [[issuer]]"),
        (["", ISSUER.replace("https", "http")], "p.toml:4: issuer[1].url: must begin with https"),
        (["", ISSUER.replace("url", "uri")], "did you mean 'url'"),
        (["", ISSUER.replace("url", "#")], "needs a url"),
        (["", ISSUER.replace("[[issuer]]", "[issuer]")], "with two brackets"),
        (["", ISSUER * 2], "appears 2 times"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        policy(*parts)


@pytest.mark.parametrize(
    ("old", "new", "directions"),
    [
        (["", ISSUER], [TOKENS], {"looser"}),
        ([TOKENS], [""], {"looser"}),
        ([TOKENS], [TOKENS, ISSUER.replace("login", "other")], {"looser"}),
        ([TOKENS], [TOKENS + 'claims = {a = "b"}'], {"looser", "tighter"}),
        ([TOKENS + "claims = {a = 1}"], [TOKENS + "claims = {a = 1, b = 2}"], {"tighter"}),
        ([""], ['settings = {a.b = "c"}'], {"tighter"}),
        (['settings = {a.b = "c"}'], ['settings = {a.b = "d"}'], {"looser"}),
        (['audit_settings = ["a.b"]'], [""], {"looser"}),
    ],
)
def test_a_change_has_a_direction(old, new, directions):
    (difference,) = compare(policy(*old), policy(*new))
    assert {change.direction for change in difference.changes} == directions


def test_check_and_explain_show_them(tmp_path):
    file = tmp_path / "p.toml"
    file.write_text(
        text(TOKENS + 'settings = {app.tenant = "{org}"}\naudit_settings = ["app.who"]')
    )
    checked = CliRunner().invoke(command, ["check", str(file)]).output
    for words in ("https://login.test", 'token from "corp"', 'app.tenant is "{org}"', "app.who"):
        assert words in checked
    explain = ["explain", str(file), "SET app.tenant = 2", "--user", "bot"]
    assert "refused [not_allowed]" in CliRunner().invoke(command, explain).output
