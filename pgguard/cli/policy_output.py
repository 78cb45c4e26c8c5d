"""Prints the reviewer's reports, for a person or as JSON."""

import json
import re

import click

from pgguard.cli.options import option

WIDTH = 100

json_option = option("--json", "as_json", is_flag=True, help="Print one JSON value.")


class InputError(click.ClickException):
    exit_code = 2


def fail(message: str, as_json: bool) -> InputError:
    """The exception to raise. A program that asked for JSON gets JSON on failure too."""
    if as_json:
        print_json({"errors": message.splitlines()})
    return InputError(message)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def say(text: str, indent: str = "", *, colour: str | None = None, bold: bool = False) -> None:
    """One wrapped paragraph. Names from a database or a statement cannot steer the terminal."""
    visible = re.sub(r"[^ -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text)
    wrapped = click.wrap_text(visible, WIDTH, indent, " " * len(indent))
    click.secho(wrapped, fg=colour, bold=bold or None)
