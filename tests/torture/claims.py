"""Checks what pgguard says, in errors, receipts and history, against what happened."""

import json
import re
from itertools import takewhile

from torture.units import require

NOTHING_KEPT = re.compile("nothing in this transaction was kept|changed nothing", re.IGNORECASE)
STILL_COMMITTED = re.compile(r"still committed from earlier: (.*)", re.IGNORECASE)
LISTED_WRITE = re.compile(r"(?:INSERT|COPY) (\w+) \((\d+) rows?")


def _counted(statements):
    return [(each.table, each.changed) for each in statements if each.form.counted]


def _listed(receipt):
    return [
        (write["tables"][0], write["rows"])
        for write in receipt["writes"]
        if write["rows"] and write["tables"]
    ]


def _is_subsequence(part, whole):
    remaining = iter(whole)
    return all(each in remaining for each in part)


def describes(receipt, unit):
    listed = _listed(receipt)
    if receipt["key"] not in (None, *(each.key for each in unit.acknowledged + unit.skipped)):
        return False
    if receipt["outcome"] == "committed":
        keyed = bool(receipt["key"]) == bool(unit.keys) or not unit.effects
        rows = sum(each.rows for each in unit.effects)
        counted = listed == _counted(unit.effects) and receipt.get("rows_changed", rows) >= rows
        return unit.outcome == "committed" and counted and keyed
    if receipt["outcome"] == "unknown":
        outside = takewhile(lambda each: each.form.control != "begin", unit.sent)
        return any(each.name.startswith("do") for each in outside)  # it may commit inside
    lost = unit.outcome == "rolled_back" or (unit.outcome is None and unit.failed)
    return lost and _is_subsequence(listed, _counted(unit.sent))


def judge_error(oracle, unit, error, *, survives=False, leaked=False):
    message = error.message
    if NOTHING_KEPT.search(message):
        require(not leaked, "P2", "a DO block's commit was called lost")
        unit.called_lost.update(unit.effects)
        oracle.reached["told that nothing was kept"] += 1
    if "next=retry" in message:
        require(not leaked, "P2", "told to retry work that committed")
    if earlier := STILL_COMMITTED.search(message):
        listed = {(table, int(rows)) for table, rows in LISTED_WRITE.findall(earlier[1])}
        latest = oracle.committed()[-5:]
        true = {each for old in latest for each in _counted(old.effects)}
        require(listed <= true, "P2", f"{listed - true} was called committed")
        oracle.reached["told what is still committed"] += 1
    if error.rule == "key_reused" and "in another scope" in message:
        _judge_other_scope(oracle, unit, error)
    elif error.rule in ("already_applied", "key_reused"):
        stored = json.loads(error.detail)
        is_certain = stored.get("certain", True)
        keyed = any(each.key for each in unit.acknowledged + unit.skipped)
        require(keyed or not is_certain, "P2", "a repeat with no key was called certain")
        require(is_certain or "is done" not in message, "P2", "a likely repeat was called done")
        oracle.reached["refused as a repeat that compounds"] += not is_certain
        committed = [old for old in oracle.ended if old.outcome == "committed"]
        require(any(describes(stored, old) for old in committed), "P2", f"false receipt {stored}")


def _judge_other_scope(oracle, unit, error):
    require(not error.detail, "P9", "a receipt was shown in another scope")
    holders = [
        old for e in unit.acknowledged + unit.skipped if e.key for old in oracle.applied[e.key]
    ]
    scoped = unit.may_be_scoped or any(old.may_be_scoped for old in holders)
    require(holders and scoped, "P2", "a key was said to belong to another scope")
    oracle.reached["told that a key belongs to another scope"] += 1


def judge_probe(oracle, name, reply):
    require(not reply.error, "P5", f"SHOW pgguard.{name} failed")
    answer = json.loads(reply.value)
    units = oracle.ended + ([oracle.unit] if oracle.unit else [])
    if name == "receipt":
        _judge_latest(oracle, answer, units)
        return
    receipts = [each["receipt"] for each in answer["attempts"] if each["receipt"]]
    for receipt in receipts:
        if receipt["id"] not in oracle.history_seen:
            oracle.history_seen.add(receipt["id"])
            true = any(describes(receipt, unit) for unit in reversed(units))
            require(true, "P2", f"history holds the false receipt {receipt}")
            oracle.reached[f"receipt: {receipt['outcome']}"] += 1


def _has_left_its_scope(oracle, units):
    first, *later = units
    moves = [each for unit in later for each in unit.acknowledged]
    moved = any(e.form.rescopes or e.form.narrows or e.name == "reset_role" for e in moves)
    return moved or first.scope[0] != oracle.settings


def _judge_latest(oracle, receipt, units):
    """It must describe the last unit that had a write acknowledged, or one that came later."""
    own = range(oracle.first_of_connection, len(oracle.ended))
    wrote = [index for index in own if any(e.form.write for e in units[index].acknowledged)]
    if wrote and _has_left_its_scope(oracle, units[wrote[-1] :]):
        wrote = []  # a receipt stays in its scope
    if "id" not in receipt:
        require(not wrote, "P2", "a writing transaction has no receipt")
        return
    require(not (wrote and receipt["other_session"]), "P2", "another session's receipt was shown")
    candidates = units[wrote[-1] :] if wrote else units
    require(any(describes(receipt, unit) for unit in candidates), "P2", f"false receipt {receipt}")
