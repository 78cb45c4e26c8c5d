"""What a profile asks of a token's claims, and the principal that it makes of them."""

import pytest

from pgguard.policy.decide.principal import Principal
from pgguard.policy.file.model import Profile
from pgguard.tokens.claims import principal_for
from pgguard.tokens.verifier import InvalidToken, Token


def principal(given, **keys):
    return principal_for(Profile(name="p", issuer="i", **keys), "bot", Token("ann", 0, given))


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        (None, {"role": "bot"}, {"role": "bot2"}),
        ({"groups": "a"}, {"groups": ["b", "a"]}, {"groups": "a b"}),
        ({"scope": "a"}, {"scope": "b a"}, {"scope": "ab"}),
        ({"verified": True}, {"verified": True}, {"verified": 1}),
        ({"realm": {"roles": "a"}}, {"realm": {"roles": ["a"]}}, {"realm": "a"}),
        ({"a": "1", "b": "2"}, {"a": "1", "b": "2"}, {"a": "1", "role": "bot"}),
    ],
)
def test_a_token_must_hold_each_claim(wanted, good, bad):
    assert principal(good, claims=wanted) == Principal("bot", "ann")
    with pytest.raises(InvalidToken):
        principal(bad, claims=wanted)


def test_a_setting_takes_a_claim_once_and_as_text():
    given = {"role": "bot", "kubernetes.io": {"namespace": "{role}"}, "https://a.test/id": 7}
    settings = {"App": {"Tenant": "{kubernetes.io.namespace}"}, "app.id": "n{https://a.test/id}"}
    assert principal(given, settings=settings).settings == (
        ("app.id", "n7"),
        ("app.tenant", "{role}"),
    )


@pytest.mark.parametrize("tenant", [None, "", "a\0", "\ud800", "a" * 1001, ["a"], {}, True, 1.5])
def test_a_claim_that_is_not_one_value_pins_nothing(tenant):
    with pytest.raises(InvalidToken, match="tenant"):
        principal({"role": "bot", "tenant": tenant}, settings={"app.tenant": "{tenant}"})


def test_the_digest_that_the_ledger_stores_never_changes():
    assert Principal("bot").digest() == ""
    assert Principal("bot", "ann", (("app.tenant", "7"),)).digest()[:16] == "4f7f3c161ff3f9ef"
