"""`pgguard token`."""

from pathlib import Path
from typing import Any

import click

from pgguard.cli.policy_output import InputError
from pgguard.policy.file.values import parse_duration
from pgguard.tokens import issuing
from pgguard.tokens.verifier import MAX_SUBJECT_LENGTH, MAX_TOKEN_BYTES, is_text

_OWN_FLAGS = {"iss": "--issuer", "aud": "--audience", "sub": "--subject", "role": "--role"}
_OWN_FLAGS |= dict.fromkeys(("exp", "iat", "nbf", "jti"), "--expires")


@click.group(context_settings={"show_default": True})
def command() -> None:
    """Issue login tokens without an identity provider."""


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default="token.key")
def keygen(file: Path) -> None:
    """Write a private key to FILE, and its public key to FILE.pub."""
    public = file.with_name(f"{file.name}.pub")
    try:
        issuing.generate_keys(file, public)
    except OSError as error:
        raise InputError(f"cannot create {error.filename}: {error.strerror}") from None
    click.echo(
        f"# Keep {file} from agents and from the proxy. Add this to the policy, and\n"
        '# issuer = "local" to each profile that takes tokens.\n'
        f'[[issuer]]\nname = "local"\nkeys = "{public}"\naudience = "pgguard"'
    )


def _claim(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError("write it as NAME=VALUE, such as tenant=acme")
    if name in _OWN_FLAGS:
        raise ValueError(f"{name} comes from {_OWN_FLAGS[name]}")
    return name, value


@command.command()
@click.option(
    "--key", default="token.key", type=issuing.read_private_key, metavar="FILE", help="From keygen."
)
@click.option("--subject", required=True, help="Who is asking: an agent, or its end user.")
@click.option("--role", help="The Postgres role that it may log in as.")
@click.option(
    "--claim",
    "pairs",
    multiple=True,
    type=_claim,
    metavar="NAME=VALUE",
    help="One more claim, as text. A name that is repeated makes a list.",
)
@click.option("--issuer", default="local", help="The name of the policy's issuer, or its url.")
@click.option("--audience", default="pgguard")
@click.option("--expires", default="1h", type=parse_duration, metavar="DURATION")
def issue(
    key: Any,
    subject: str,
    role: str | None,
    pairs: tuple[tuple[str, str], ...],
    issuer: str,
    audience: str,
    expires: float,
) -> None:
    """Print a token, which a client gives as its password."""
    if not is_text(subject, MAX_SUBJECT_LENGTH):
        raise click.UsageError(f"--subject takes 1 to {MAX_SUBJECT_LENGTH} characters")
    claims: dict[str, object] = {"iss": issuer, "aud": audience, "sub": subject}
    for name in dict(pairs):
        values = [value for other, value in pairs if other == name]
        claims[name] = values if len(values) > 1 else values[0]
    token = issuing.issue(key, claims | ({"role": role} if role else {}), expires)
    if len(token) > MAX_TOKEN_BYTES:
        raise click.UsageError(f"the token would be over the limit of {MAX_TOKEN_BYTES} bytes")
    click.echo(token)
