"""What a client must have done for each refusal to be deserved.

These are necessary conditions, not a second copy of the policy: they catch a refusal of traffic
that breaks no rule. A Query can be refused for any of its statements, so all are looked at.
"""

from dataclasses import dataclass

from torture.policies import RESULT_CAP, ROW_CAP

LOCAL_SETTINGS = ("set_local_role", "set_config_role", "set_role_failing", "set_isolation")
LOCAL_SETTINGS += ("set_local_path", "set_config_custom")


@dataclass
class Place:
    """A statement, and what its unit holds by the time it would have run."""

    statement: object
    in_block: bool
    earlier: list

    @property
    def unit(self):
        return [*self.earlier, self.statement]

    @property
    def keys(self):
        return {each.key for each in self.unit if each.key}


def _block_after(in_block, form):
    if form.control in ("commit", "rollback"):
        return in_block and form.chain
    return in_block or form.control == "begin"


def leaves_open(in_block, statements):
    for statement in statements:
        in_block = _block_after(in_block, statement.form)
    return in_block


def _places(unit, rest):
    in_block, earlier = unit.explicit, unit.sent
    # An implicit transaction can be refused at its end, with all its statements acknowledged.
    places = [Place(earlier[-1], in_block, earlier[:-1])] if earlier and not rest else []
    for statement in rest:
        places.append(Place(statement, in_block, earlier))
        ends = statement.form.control in ("commit", "rollback")
        earlier = [] if ends else [*earlier, statement]
        in_block = _block_after(in_block, statement.form)
    return places


def _misplaced_key(place):
    if not place.statement.key:
        return False
    late = any(each.form.may_write for each in place.earlier)
    stray = place.statement.name == "set_key" and not place.in_block
    return late or stray or len(place.keys) > 1


def _needs_block(place):
    """Postgres would reject it too."""
    form = place.statement.form
    return not place.in_block and (form.chain or form.savepoint)


def _would_lose_a_setting(place):
    """A read, a local setting and then BEGIN, all outside a block (docs/behaviour.md)."""
    if place.in_block or place.statement.form.control != "begin":
        return False
    names = [each.name for each in place.earlier]
    settings = [at for at, name in enumerate(names) if name in LOCAL_SETTINGS]
    return bool(settings) and any(each.form.plain_read for each in place.earlier[: settings[0]])


def _may_share_a_scope(old, new):
    overridden = {"search_path": None} if any(e.name == "set_local_path" for e in old.sent) else {}
    return old.scope[0] | overridden == new.scope[0] | overridden


def has_grounds(rule, oracle, profile, request, rest):
    unit = oracle.unit
    if not profile.enforces:
        return False
    places = _places(unit, rest)
    held = [each for place in places for each in place.unit]
    bare = [p.statement for p in places if p.statement.form.may_write and not p.in_block]
    match rule:
        case "write_outside_transaction":
            if any(map(_needs_block, places)):
                return True
            surveyed = profile["check"] or profile["max_rows_changed"] or profile["journal"]
            surveyed = surveyed or profile["statement_timeout"] or profile["max_rows_returned"]
            if surveyed and not request.simple and any(map(_would_lose_a_setting, places)):
                return profile["autocommit_writes"] == "refuse"
            lone = len(request.statements) == 1
            routine = profile["routines"] and any(each.name == "routine" for each in bare)
            declared = lone and (routine or any(each.key for each in bare))
            return profile["autocommit_writes"] == "refuse" and bare and not declared
        case "multi_statement_write":
            several = sum(each.form.may_write for each in request.statements) > 1
            return profile["autocommit_writes"] != "allow" and bare and several
        case "phantom_transaction":
            again = any(p.in_block and p.statement.form.control == "begin" for p in places)
            return again or oracle.redundant_begin >= oracle.latest_work
        case "transaction_failed" | "nothing_committed":
            return unit.failed
        case "key_required":
            keyless = any(p.statement.form.may_write and not p.keys for p in places)
            keyless |= any(each.form.may_write for each in unit.sent) and not unit.keys
            return (profile["require_key"] and keyless) or any(map(_misplaced_key, places))
        case "already_applied" | "key_reused":
            if any(oracle.applied[each.key] for each in held if each.key):
                return True
            earlier = [
                each
                for old in oracle.ended
                if old.outcome == "committed" and _may_share_a_scope(old, unit)
                for each in old.sent
            ]
            done = {each.text for each in earlier if each.form.may_write and not each.rows}
            tags = {each.tag for each in earlier if each.rows}
            writes = [each for each in unit.live + rest[:1] if each.form.may_write]
            repeats = all(e.tag in tags if e.rows else e.text in done for e in writes)
            if profile["journal"]:
                repeats = repeats and any(e.tag in oracle.standing for e in writes if e.rows)
            return rule == "already_applied" and profile["duplicate_window"] and repeats
        case "check_failed":
            # An amount that committed before a reload brought the check is still in the table.
            there = [write for write, _ in oracle.kept.values()] * (profile["check"] == "after")
            return profile["check"] and any(each.form.amount for each in unit.live + rest + there)
        case "too_many_rows":
            changed = (
                profile["max_rows_changed"] and sum(e.changed for e in unit.sent + rest) > ROW_CAP
            )
            many = any(each.name in ("read_many", "write_returning") for each in rest)
            return changed or (profile["max_rows_returned"] == RESULT_CAP and many)
        case "timeout":
            return profile.impatient
        case "unparsable" | "preview":
            return any(each.form.earns == rule for each in rest)
        case "missing_where":
            return profile["require_where"] and any(each.form.earns == rule for each in rest)
        case "not_allowed":
            hides_sql = any(each.name.startswith("do") for each in rest + request.prepares)
            reads_it = profile.denies_a_table and any(each.form.earns == rule for each in rest)
            return reads_it or (profile["deny_tables"] and hides_sql)
        case "approval_required":
            sweeps = any(each.form.earns == "missing_where" for each in unit.live + rest)
            return profile["destructive"] == "approve" and sweeps
        case "budget_exhausted":
            return oracle.may_be_paused
    return False
