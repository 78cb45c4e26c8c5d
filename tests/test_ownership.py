"""Each piece of a session's state is changed only by the module that declares it."""

import ast

import pytest

from support import ROOT

OWNED = [*ROOT.glob("pgguard/session/**/*.py"), *ROOT.glob("pgguard/policy/decide/*.py")]
OWNED += [ROOT / "pgguard/wire/inbox.py"]
MUTATORS = {"append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
MUTATORS |= {"add", "remove", "reverse", "setdefault", "sort", "update"}


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def declared(tree):
    """The fields of the module's classes."""
    fields = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            fields |= {node.attr} if is_self(node.value) else set()
        elif isinstance(node, ast.ClassDef):
            fields |= {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
    return fields


def changes(tree):
    """Each attribute that is assigned, deleted or mutated in place, also under a local name."""
    for scope in ast.walk(tree):
        if not isinstance(scope, ast.FunctionDef):
            continue
        aliases = {
            node.targets[0].id: node.value
            for node in ast.walk(scope)
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            if isinstance(node.value, ast.Attribute)
        }
        for node in ast.walk(scope):
            changed = None
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                changed = node
            elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
                changed = node.value
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in MUTATORS:
                changed = node.func.value
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr":
                changed = ast.Attribute(node.args[0], "(any)", lineno=node.lineno)
            if isinstance(changed, ast.Name):
                changed = aliases.get(changed.id)
            if isinstance(changed, ast.Attribute):
                yield changed


def trespasses(sources, owned):
    """`sources` maps names to code. Those in `owned` may change nothing that is not their own."""
    trees = {name: ast.parse(code) for name, code in sources.items()}
    fields = {name: declared(tree) for name, tree in trees.items()}
    found = set()
    for name, tree in trees.items():
        elsewhere = set().union(*(fields[other] for other in owned if other != name))
        for changed in changes(tree):
            if is_self(changed.value):
                continue
            through_context = ast.unparse(changed).startswith("s.") or ".context." in ast.unparse(
                changed
            )
            is_foreign = changed.attr not in fields[name]
            if through_context or (is_foreign and (name in owned or changed.attr in elsewhere)):
                found.add(f"{name}:{changed.lineno} {ast.unparse(changed)}")
    return sorted(found)


def session_sources():
    users = [*ROOT.glob("pgguard/proxy/*.py"), *ROOT.glob("pgguard/telemetry/*.py")]
    return {str(path.relative_to(ROOT)): path.read_text() for path in OWNED + users}


def owned_names():
    return {str(path.relative_to(ROOT)) for path in OWNED}


def test_no_module_changes_state_that_it_does_not_own():
    assert trespasses(session_sources(), owned_names()) == []


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("session/client/simple.py", "s.block.phase = None"),
        ("session/client/simple.py", "s.rules = None"),
        ("session/client/simple.py", "attempt.write_count += 1"),
        ("session/client/simple.py", "a, s.server.batch = 1, 2"),
        ("session/client/simple.py", "s.brand_new_flag = True"),
        ("session/client/simple.py", "setattr(s.block, 'phase', None)"),
        ("session/timers.py", "s.transaction.savepoints.clear()"),
        ("session/timers.py", "kept = s.transaction.savepoints; del kept[1:]"),
        ("session/guards/keys.py", "self.work.block.key = ''"),
        ("proxy/relay.py", "session.context.client.heard_at = 0"),
        ("telemetry/observer.py", "vitals.transaction_started = 0"),
    ],
)
def test_a_change_to_anothers_state_is_caught(module, line):
    sources = session_sources()
    sources[f"pgguard/{module}"] += f"\ndef meddle():\n    {line}\n"
    (found,) = trespasses(sources, owned_names())
    assert found.startswith(f"pgguard/{module}:")


def test_only_one_function_ends_a_transaction():
    callers = {
        name
        for name, code in session_sources().items()
        if name.startswith("pgguard/session/")
        if any(call in code for call in ("block.end(", "block.fence(", "transaction.reset("))
    }
    assert callers == {"pgguard/session/transaction/lifecycle.py"}
