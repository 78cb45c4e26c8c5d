"""Prints one request for a person, in the order of the console's page."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Final

import click

from pgguard.approvals import wording
from pgguard.approvals.grouping import alike, worst
from pgguard.approvals.marking import Difference, Span, differences
from pgguard.approvals.overview import Line, Part, overview
from pgguard.approvals.reading import Write
from pgguard.approvals.requests import Contents, Request
from pgguard.approvals.samples import ACTIONS, Sample
from pgguard.approvals.text import describe, literal
from pgguard.cli.approver_io import line, when

MAX_STATEMENTS: Final = 50
MAX_EACH: Final = 5  # runs of a statement, lines of a COPY, and sample rows of an action


def print_request(request: Request, contents: Contents) -> None:
    line(f"{request.id} ({request.state}): {request.headline()}")
    for text in _story(request):
        line(text)

    losses = [
        f"{each.what}: {each.amount}. {each.fate}" if each.amount else each.what
        for each in wording.losses(request)
    ]
    _section(request.at_stake() or "This destroys data", losses)
    _section(f"How it differs from the unused approval {request.follows}", request.differences)
    _section("Why it stopped", request.reasons)
    _section("The agent says (unchecked)", [request.reason] if request.reason else [])
    seen = overview(request.effects(), contents.samples)
    _section("Unlike the rest", [f"{each.table}: {_line(each)}" for each in seen.rare])
    _section("What changes", [text for part in seen.parts for text in _part(part)])
    if request.status == "pending" or request.approved:
        _section("What an approval covers", wording.coverage(request))
    if contents.writes is None:
        _section("SQL", ["pgguard did not store this request, and it cannot be read. Deny it."])
    _statements(contents.writes or [])
    for sample in contents.samples:
        _section(f"Some rows of {sample.table}", _sample(sample))


def _story(request: Request) -> Iterator[str]:
    application = f" ({request.application})" if request.application else ""
    yield f"Asked by {request.login}{application} at {when(request.created_at)}."
    if request.behalf:
        yield f"For {request.behalf}."
    if request.decided_by:
        verb = "Approved" if request.approved else "Denied"
        note = f": {request.note}" if request.note else "."
        yield f"{verb} by {request.decided_by} at {when(request.decided_at)}{note}"
    if request.failed_at:
        yield f"Applying it failed at {when(request.failed_at)}: {request.failure}"
    if request.applied_at:
        yield f"Applied at {when(request.applied_at)}, with the receipt {request.receipt_id}."
        if request.undone_at:
            verb = request.state.capitalize()
            yield f"{verb} by {request.undone_by} at {when(request.undone_at)}."
    elif request.status == "withdrawn":
        yield f"Withdrawn by the agent at {when(request.withdrawn_at)}."
    elif request.replaced_by:
        yield f"Replaced by {request.replaced_by}."
    else:
        yield f"Expiry: {when(request.expires_at)}."
        if request.status == "pending":
            yield f"If you approve, {wording.next_step(request)}"
        elif request.status == "approved" and not request.batch_rows:
            yield f"Nothing has changed yet: {wording.next_step(request)}"
        elif request.status == "failed" and request.expires_at > datetime.now(UTC):
            yield f"To try again: pgguard approvals retry {request.id}"


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.echo()
        line(title)
    for text in lines:
        line(text, "  ")


def _part(part: Part) -> list[str]:
    lines = [_line(each) for each in part.lines]
    if part.action != "update" and len(lines) > MAX_EACH:
        lines[MAX_EACH:] = [f"and {len(lines) - MAX_EACH:,} more lines, which --json has"]
    if part.sample and part.sample.withheld:
        lines.append("Hidden columns are left out, and may change too.")
    return [f"{part.table}: {part.action} {part.rows:,}", *(f"  {text}" for text in lines)]


def _line(each: Line) -> str:
    text = f"{each.column} {each.words or 'changes'} in {each.rows:,} of {each.of:,} {each.action}"
    text += "s" * (each.of != 1)
    example = ": ".join(filter(None, [each.key, "; ".join(map(_difference, each.example))]))
    return f"{text} ({'such as ' * (each.rows > 1)}{example})" if example else text


def _difference(each: Difference) -> str:
    """Marked as git's word diff does."""

    def side(spans: list[Span] | None, marks: str) -> str:
        if spans is None:
            return "absent" if each.path else "NULL"
        text = "".join(marks % span.text if span.differs else span.text for span in spans)
        return text if each.path else literal(text)

    return f"{each.path} {side(each.before, '[-%s-]')} -> {side(each.after, '{+%s+}')}".lstrip()


def _statements(writes: list[Write]) -> None:
    groups = alike(writes)
    shown = worst(groups, MAX_STATEMENTS)
    for number, (first, *rest) in enumerate(shown, 1):
        more = [f"{len(rest):,} more like it have other values."] if rest else []
        _section(f"Statement {number}", describe(first, MAX_EACH) + more)
    if len(shown) < len(writes):
        _section(f"{len(writes) - len(shown):,} statements are not shown", ["--json has them all."])


def _sample(sample: Sample) -> list[str]:
    lines = []
    for action in ACTIONS if sample.columns else ():
        for row in sample.rows_with(action)[:MAX_EACH]:
            before, after = row.get("before", {}), row.get("after", {})
            parts = []
            for name in sample.columns:
                old, new = before.get(name), after.get(name)
                if action != "update":
                    parts.append(f"{name} = {literal(old if action == 'delete' else new)}")
                elif old != new:
                    inside = row.get("inside", {}).get(name)
                    changes = [_difference(each) for each in differences(old, new, inside)]
                    if inside and inside.count > len(changes):
                        changes.append(f"and {inside.count - len(changes):,} more")
                    parts.append(f"{name}: {'; '.join(changes)}")
                elif name in before and (name in sample.key or not sample.key):
                    parts.append(f"{name} = {literal(old)}")
            lines.append(f"{action} {', '.join(parts)}")
    return lines + ["Values that your role may not read are left out."] * sample.withheld
