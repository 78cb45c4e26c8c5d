"""Text for an approver's eyes."""

import re

import psycopg


def visible(text: str) -> str:
    """Spells out what would steer a terminal, reverse a line or not show at all."""
    return re.sub(
        r"[^\t\n -~]",
        lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1],
        text.replace("\r\n", "\n"),
    )


def explain(error: Exception) -> str:
    """The server's message and hint, without its trace of the ledger's functions."""
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        return ". ".join(filter(None, [error.diag.message_primary, error.diag.message_hint]))
    return str(error).strip()
