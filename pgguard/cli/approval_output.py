"""Prints one request for a person."""

from typing import Final

import click

from pgguard.approvals.requests import Contents, Request, Sample
from pgguard.approvals.text import describe, literal
from pgguard.cli.approver_io import line, when

MAX_LINES: Final = 20


def print_request(request: Request, contents: Contents) -> None:
    line(f"{request.id} ({request.status}): {request.headline()}")
    application = f" ({request.application})" if request.application else ""
    line(f"Asked by {request.login}{application} at {when(request.created_at)}.")
    if request.behalf:
        line(f"For {request.behalf}.")
    if request.decided_by:
        verb = "Approved" if request.approved else "Denied"
        limit = f", up to {request.up_to:,} rows a table" if request.up_to else ""
        note = f": {request.note}" if request.note else "."
        line(f"{verb} by {request.decided_by} at {when(request.decided_at)}{limit}{note}")
    if request.applied_at:
        line(f"Applied at {when(request.applied_at)}, with the receipt {request.receipt_id}.")
    elif request.replaced_by:
        line(f"Replaced by {request.replaced_by}.")
    else:
        line(f"Expiry: {when(request.expires_at)}.")

    _section("Why it stopped", request.reasons)
    effects = [f"{table}: {action} {rows:,}" for action, rows, table in request.effects()]
    _section("What it does", request.destroyed + effects)
    if contents.writes is None:
        _section("SQL", ["pgguard did not store this request, and it cannot be read. Deny it."])
    for number, write in enumerate(contents.writes or [], 1):
        _section(f"Statement {number}", describe(write, MAX_LINES))
    for sample in contents.samples:
        _section(f"Some rows of {sample.table}", _sample(sample))


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.echo()
        line(title)
    for text in lines:
        line(text, "  ")


def _sample(sample: Sample) -> list[str]:
    lines = []
    for row in sample.rows if sample.columns else []:
        before, after = row.get("before"), row.get("after")
        parts = []
        for name in sample.columns:
            old, new = (before or {}).get(name), (after or {}).get(name)
            if before is None or after is None:
                parts.append(f"{name} = {literal(old if after is None else new)}")
            elif old != new:
                parts.append(f"{name}: {literal(old)} -> {literal(new)}")
            elif name in sample.key or not sample.key:
                parts.append(f"{name} = {literal(old)}")
        action = "insert" if before is None else "delete" if after is None else "update"
        lines.append(f"{action} {', '.join(parts)}")
    return lines + ["Values that your role may not read are left out."] * sample.withheld
