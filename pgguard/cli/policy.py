"""`pgguard policy`: commands for the person who reviews a policy file."""

import codecs
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pgguard.cli import policy_traffic
from pgguard.cli.options import option
from pgguard.cli.policy_output import fail, json_option, print_json, say
from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.loading import PolicyError, load
from pgguard.policy.file.model import Policy, Profile
from pgguard.policy.file.schema import json_schema
from pgguard.policy.file.values import as_written
from pgguard.policy.review.diff import Difference, Direction, compare, loosens
from pgguard.policy.review.explain import LoginError, explain_text, profile_for
from pgguard.policy.review.sentences import describe, describe_issuer
from pgguard.policy.review.warnings import find_warnings
from pgguard.sql.limits import MAX_SQL_BYTES

FILE = click.Path(path_type=Path)
COLOURS = {Direction.LOOSER: "red", Direction.TIGHTER: "green", Direction.NEUTRAL: None}


@click.group()
def command() -> None:
    """Read, try out and compare policy files."""


def _load(path: Path, as_json: bool) -> Policy:
    try:
        return load(path)
    except PolicyError as error:
        raise fail(str(error), as_json) from error


@command.command()
@click.argument("file", type=FILE)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Say what each profile allows, defaults included.

    Exits 0 for a valid file, with or without warnings, and 2 for a bad one.
    """
    policy = _load(file, as_json)
    warnings = find_warnings(policy)
    if as_json:
        print_json(
            {
                "hash": policy.hash,
                "issuers": [issuer.model_dump() for issuer in policy.issuers],
                "profiles": [_profile_json(profile) for profile in policy.profiles],
                "warnings": [asdict(warning) for warning in warnings],
            }
        )
        return
    click.echo(f"{file} is valid.\nSHA-256 {policy.hash}")
    for issuer in policy.issuers:
        click.echo()
        say(f'Issuer "{issuer.name}"', bold=True)
        say(describe_issuer(issuer), "  ")
    for profile in policy.profiles:
        click.echo()
        say(f'Profile "{profile.name}"', bold=True)
        for heading, sentences in describe(profile).items():
            say(heading, "  ", bold=True)
            for sentence in sentences:
                say(sentence, "    - ")
    click.echo("\nA login that matches no profile is refused.")
    if warnings:
        click.secho("\nWarnings", bold=True)
    for warning in warnings:
        say(f'"{warning.profile}", {warning.key}: {warning.message}', "  - ", colour="yellow")


def _profile_json(profile: Profile) -> dict[str, Any]:
    values = profile.model_dump(by_alias=True, exclude={"name"})
    return {
        "name": profile.name,
        "settings": {key: as_written(value) for key, value in values.items()},
        "sentences": describe(profile),
    }


@command.command()
@click.argument("file", type=FILE)
@click.argument("sql")
@option("--user", required=True, help="The role that logs in.")
@option("--database", help="The database; needed only when it decides the profile.")
@option("--in-transaction", is_flag=True, help="Judge the SQL as if BEGIN came first.")
@json_option
def explain(
    file: Path, sql: str, user: str, database: str | None, in_transaction: bool, as_json: bool
) -> None:
    """Give each statement's kind, verdict and rule.

    SQL ("-" reads standard input) is judged as one simple Query on a new connection. No database
    is asked. Exits 0 whatever the verdicts are, and 2 for a bad file or an unmatched login.
    """
    try:
        profile = profile_for(_load(file, as_json), user, database)
    except LoginError as error:
        raise fail(str(error), as_json) from error
    # One byte past the limit is enough for the verdict too_large.
    text = sys.stdin.buffer.read(MAX_SQL_BYTES + 1) if sql == "-" else os.fsencode(sql)
    text = text.removeprefix(codecs.BOM_UTF8)
    verdicts = explain_text(Rules(profile), text, in_transaction)
    if as_json:
        statements = [asdict(verdict) for verdict in verdicts]
        print_json({"profile": profile.name, "mode": profile.mode, "statements": statements})
        return
    observing = ", which only observes: a refusal is counted, and the SQL runs"
    say(f'Profile "{profile.name}"{observing if profile.mode == "observe" else ""}', bold=True)
    if profile.issuer:
        say(f'Its logins need a token from "{profile.issuer}".')
    for number, verdict in enumerate(verdicts, 1):
        say(verdict.statement, f"{number:>3}. ")
        rule = f" [{verdict.rule}]" if verdict.rule else ""
        colour = {"allowed": "green", "refused": "red"}.get(verdict.verdict)
        say(f"{verdict.kind or 'unknown kind'}: {verdict.verdict}{rule}", "     ", colour=colour)
        if verdict.reason:
            say(verdict.reason, "     ")
    if not verdicts:
        say("The SQL holds no statement.", "  ")
    elif len(verdicts) > 1 and profile.mode == "enforce" and any(each.rule for each in verdicts):
        say("Sent as one Query, none of these statements would run.")


@command.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@json_option
def diff(old: Path, new: Path, as_json: bool) -> None:
    """Mark each change as looser or tighter, for the logins that it affects.

    Exits 1 when NEW loosens anything, 0 when it does not, and 2 for a bad file.
    """
    differences = compare(_load(old, as_json), _load(new, as_json))
    looser = loosens(differences)
    if as_json:
        print_json({"loosens": looser, "differences": [asdict(each) for each in differences]})
    else:
        for difference in differences:
            say(_heading(difference), bold=True)
            for change in difference.changes:
                text = f"{change.key}: {change.detail}"
                say(text, f"  {change.direction:<9}", colour=COLOURS[change.direction])
            click.echo()
        if differences:
            click.echo(f"{new} loosens {'the policy' if looser else 'nothing'}.")
        else:
            click.echo("Every login gets the same rules from both files.")
    raise SystemExit(int(looser))


def _heading(difference: Difference) -> str:
    if difference.example is None:
        return "All logins"
    old, new = (
        f'profile "{name}"' if name else "no profile"
        for name in (difference.old_profile, difference.new_profile)
    )
    if old == new:
        return f"Logins in {new}"
    login = difference.example
    return f"Logins that move from {old} to {new}, such as {login.user} to {login.database}"


for each in (policy_traffic.suggest, policy_traffic.replay, policy_traffic.grants):
    command.add_command(each)


@command.command()
def schema() -> None:
    """Print the JSON Schema of policy files."""
    print_json(json_schema())
