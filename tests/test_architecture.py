"""The shape of the code, and the docs that are drawn from it."""

import ast
import re

import pytest

from pgguard.policy.decide.block import TRANSITIONS
from pgguard.policy.decide.refusal import SQLSTATES
from support import ROOT

LAYERS = [
    ["cli"],
    ["demo"],
    ["console", "init"],
    ["restore"],
    ["doctor", "mcp", "run", "undo"],
    ["proxy"],
    ["telemetry", "tokens"],
    ["approvals"],
    ["client", "session"],
    ["masking"],
    ["schema"],
    ["policy"],
    ["evidence"],
    ["sql"],
    ["wire"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
# All that a session may import from outside pgguard. None of it does I/O.
PURE = {"collections", "dataclasses", "datetime", "enum", "functools", "hashlib", "json", "math"}
PURE |= {"msgspec", "mypy_extensions", "re", "typing", "__future__"}
# Inside a session, from the top. A module stands for itself, and a package for all of its own.
SESSION_LAYERS = "machine client reloading timers closing transaction errors advice context"
SESSION_LAYERS += " services open_transaction commit guards state record"


def nodes(package):
    for path in sorted((ROOT / "pgguard" / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.name, node


def imports(package):
    for file, node in nodes(package):
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("pgguard/*/__init__.py")} == set(DEPTH)


@pytest.mark.parametrize("package", DEPTH)
def test_imports_point_down(package):
    above = {other for other in DEPTH if other != package and DEPTH[other] <= DEPTH[package]}
    prefixes = tuple(f"pgguard.{other}." for other in above)
    assert [each for each in imports(package) if f"{each[1]}.".startswith(prefixes)] == []


def test_imports_point_down_inside_a_session_too():
    order = SESSION_LAYERS.split()
    for path in (ROOT / "pgguard/session").rglob("[!_]*.py"):
        layer = path.relative_to(ROOT / "pgguard/session").with_suffix("").parts[0]
        used = re.findall(r"pgguard\.session(?:\.| import )(\w+)", path.read_text())
        assert [each for each in used if order.index(each) < order.index(layer)] == [], path


def test_only_sql_imports_the_parser():
    importers = {each for each in DEPTH for _, name in imports(each) if name.startswith("pglast")}
    assert importers == {"sql"}


def test_a_session_does_no_io_and_reads_no_clock():
    used = {name for _, name in imports("session")}
    assert {name.split(".")[0] for name in used} - {"pgguard"} <= PURE
    assert not [name for name in used if re.match(r"pgguard\.[\w.]+\.(admin|loading)", name)]
    for file, node in nodes("session"):
        assert not isinstance(node, ast.AsyncFunctionDef), file
        if isinstance(node, ast.Call):
            called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            assert called not in ("open", "print", "input", "now", "utcnow", "today"), file


def test_the_state_diagram_is_the_table_of_transitions():
    drawn = re.findall(r"(\w+) --> (\w+): (.*)", (ROOT / "docs/architecture.md").read_text())
    assert drawn == [(old.value, new.value, move.value) for (old, move), new in TRANSITIONS.items()]


def test_the_docs_list_every_rule_with_its_sqlstate():
    listed = re.findall(r"\| `(\w+)` \| (\d\w{4}) \|", (ROOT / "docs/behaviour.md").read_text())
    assert dict(listed) == {rule.value: sqlstate for rule, sqlstate in SQLSTATES.items()}


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
