from collections import Counter, defaultdict

import pytest


@pytest.fixture
def report(record_property):
    """Prints a run's counts at the end, added up over its shards."""
    return lambda title, counts: record_property("counts", (title, dict(counts)))


def pytest_terminal_summary(terminalreporter):
    totals = defaultdict(Counter)
    for result in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in result.user_properties:
            if name == "counts":
                totals[value[0]].update(value[1])
    for title, counts in totals.items():
        terminalreporter.section(title)
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:>10,}  {name}")
