"""A unit of work as its client meant it: one transaction, explicit or not."""

SETTING_FORMS = ("set_local_role", "set_config_role", "set_role", "set_role_failing")


def require(condition, promise, otherwise):
    if not condition:
        raise AssertionError(f"{promise} is broken: {otherwise}")


def _work(statements):
    scoping = [
        each for each in statements if each.changed or each.form.narrows or each.form.rescopes
    ]
    return [each.tag if each.rows else each.name for each in scoping]


class Unit:
    def __init__(self, profile, scope, explicit=False):
        self.profile = profile  # the one in force when it began
        self.scope = scope  # what its session had set by then
        self.explicit = explicit
        self.outcome = None  # "committed", "rolled_back", or "leaked" by a DO block's own COMMIT
        self.failed = False
        self.doomed = False
        self.was_previewed = False
        self.redundant_begin = None  # the number of the request that held the latest
        self.acknowledged = []
        self.live = []  # what was acknowledged and not undone by ROLLBACK TO
        self.lost = []  # what failed, or was skipped behind a failure
        self.skipped = []  # the same, and also what lay beyond the unit's end
        self.savepoints = []
        self.has_rolled_back_to = False
        self.lost_scope = False
        self.called_lost = set()

    @property
    def effects(self):
        return [each for each in self.live if each.changed]

    @property
    def sent(self):
        return self.acknowledged + self.lost

    @property
    def keys(self):
        return {each.key for each in self.acknowledged if each.key}

    @property
    def work(self):
        """Equal only for the same writes, each in the same scope."""
        return self.scope, _work(self.sent), _work(self.live)

    @property
    def may_be_scoped(self):
        return any(self.scope) or any(e.form.narrows or e.form.rescopes for e in self.sent)

    @property
    def meant_to_write(self):
        return any(each.form.write for each in self.sent) or bool(self.effects)

    @property
    def narrowed(self):
        return self.lost_scope or any(each.form.narrows for each in self.live)

    @property
    def made_lasting_setting(self):
        return any(each.form.narrows == "session" for each in self.live)

    def ran(self, statement):
        self.acknowledged.append(statement)
        self.live.append(statement)

    def end_read_only_run(self):
        """Before BEGIN, it takes with it a scope that a function set (docs/behaviour.md)."""
        if not self.effects:
            self.live = [each for each in self.live if each.name != "hidden_role"]

    def fail(self, rest, refused):
        """`rest` is the statement that failed, and those behind it in its request."""
        self.failed = True
        self.doomed |= refused
        self.skipped += rest
        for statement in rest:
            if statement.form.control in ("commit", "rollback"):
                break
            self.lost.append(statement)
            self.lost_scope |= statement.name in SETTING_FORMS

    def move_savepoints(self, form):
        if form.control == "savepoint":
            self.savepoints.append((form.savepoint, len(self.live)))
        else:
            del self.savepoints[self._find(form.savepoint) :]

    def roll_back_to(self, name):
        del self.savepoints[self._find(name) + 1 :]
        del self.live[self.savepoints[-1][1] :]
        self.failed = self.lost_scope = False
        self.has_rolled_back_to = True

    def _find(self, name):
        found = [index for index, (each, _) in enumerate(self.savepoints) if each == name]
        require(found, "P5", f"the client has no savepoint {name}")
        return found[-1]
