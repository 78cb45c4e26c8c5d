"""From a verified token's claims to the principal that a profile makes of them."""

import re
from collections.abc import Mapping
from typing import Any, Final

from pgguard.policy.decide.principal import Principal
from pgguard.policy.file.identity import MAX_VALUE_LENGTH, PLACEHOLDER
from pgguard.policy.file.model import Profile
from pgguard.tokens.verifier import InvalidToken, Token, is_text

_SPACE_SEPARATED: Final = ("scope", "scp")


def principal_for(profile: Profile, role: str, token: Token | None) -> Principal:
    """`token` is None only where the profile has no issuer. Raises InvalidToken."""
    if token is None:
        return Principal(role, "", tuple(sorted((profile.settings or {}).items())))
    for name, wanted in (profile.claims or {"role": role}).items():
        if not _holds(name, _required(token, name), wanted):
            what = "the value that the policy asks for" if profile.claims else "the login's role"
            raise InvalidToken(f'its claim "{name}" does not hold {what}', is_genuine=True)

    def fill(placeholder: re.Match[str]) -> str:
        value = _required(token, placeholder[1])
        text = str(value) if type(value) is int else value
        if not is_text(text, MAX_VALUE_LENGTH):
            raise InvalidToken(
                f'its claim "{placeholder[1]}" is neither a whole number nor text of 1 to '
                f"{MAX_VALUE_LENGTH} characters",
                is_genuine=True,
            )
        return str(text)

    settings = sorted((profile.settings or {}).items())
    pinned = tuple((name, PLACEHOLDER.sub(fill, value)) for name, value in settings)
    return Principal(role, token.subject, pinned)


def find_claim(claims: Mapping[str, Any], path: str) -> Any:
    """A dot leads into an object, or is part of a name, as in kubernetes.io.namespace."""
    if path in claims:
        return claims[path]
    for dot in re.finditer(r"\.", path):
        if isinstance(inner := claims.get(path[: dot.start()]), dict):
            if (found := find_claim(inner, path[dot.end() :])) is not None:
                return found
    return None


def _required(token: Token, name: str) -> Any:
    value = find_claim(token.claims, name)
    if value is None:
        raise InvalidToken(f'it lacks the claim "{name}"', is_genuine=True)
    return value


def _holds(name: str, value: Any, wanted: object) -> bool:
    if name in _SPACE_SEPARATED and isinstance(value, str):
        value = value.split(" ")
    values = value if isinstance(value, list) else [value]
    return any(type(each) is type(wanted) and each == wanted for each in values)
