"""Follows a client's units of work from its side of the wire, and says what must be true.

It knows what was sent, what was answered and what the table holds. It imports nothing from
pgguard and parses no SQL: each generated statement carries its own meaning.
"""

from collections import defaultdict

from torture import claims
from torture.forms import TENANT
from torture.grounds import has_grounds, leaves_open
from torture.policies import ROW_CAP
from torture.units import Unit, require


class Oracle:
    """One client, across its programs and connections."""

    def __init__(self, profile, reached):
        self.latest_profile = profile
        self.settings = {}  # those that the session was given between its programs
        self.requests = 0
        self.latest_work = 0  # the number of the latest request that ran a statement
        self.redundant_begin = -1  # and of the latest that held a redundant BEGIN
        self.reached = reached
        self.unit = None
        self.ended = []
        self.session_narrowed = False
        self.rows = {}
        self.kept = {}  # the units whose rows the table should hold now, by tag
        self.standing = set()  # the tags whose rows a first run has left for its retry to meet
        self.progress = None  # what the chores' tables should show now
        self.failures = 0  # since the latest committed write
        self.may_be_paused = False
        self.is_paused = False
        self.applied = defaultdict(list)  # the committed units that gave each key
        self.first_of_connection = 0
        self.history_seen = set()

    @property
    def profile(self):
        return self.unit.profile if self.unit else self.latest_profile

    def _begin(self, explicit=False):
        self.unit = Unit(self.latest_profile, (self.settings, self.session_narrowed), explicit)
        return self.unit

    def connection_ended(self):
        if self.unit:
            self.reached["abandoned transaction"] += bool(self.unit.effects)
            self._end("rolled_back")
        self.session_narrowed = False
        self.first_of_connection = len(self.ended)

    def judge(self, exchanges, rows, progress):
        """Right after these replies, the table held `rows`, each a (tag, xid)."""
        self.rows = defaultdict(list)
        for tag, xid in rows:
            self.rows[tag].append(xid)
        for request, reply in exchanges:
            self._judge_request(request, reply)
        self._judge_data()
        require(progress == self.progress, "P2", f"told of {self.progress}, but found {progress}")

    def _judge_data(self):
        expected = {tag: write.rows for tag, (write, _) in self.kept.items()}
        found = {tag: len(xids) for tag, xids in self.rows.items()}
        require(found.keys() <= expected.keys(), "P1", f"kept {found}, but committed {expected}")
        require(found == expected, "P2", f"told that {expected} committed, but found {found}")
        xids = defaultdict(set)
        for tag, (_, unit) in self.kept.items():
            xids[unit].update(self.rows[tag])
        require(all(len(each) == 1 for each in xids.values()), "P1", "a unit took two commits")

    def _judge_request(self, request, reply):
        require(len(reply.errors) <= 1, "P5", "one request got two errors")
        self.requests += 1
        if request.is_probe:
            claims.judge_probe(self, request.statements[0].name, reply)
        else:
            results = _results(reply)
            self._judge_phantom(request, reply)
            require(len(results) <= len(request.statements), "P5", "more results than statements")
            for statement, (tag, values) in zip(request.statements, results, strict=False):
                self._succeeded(statement, tag, values)
            rest = request.statements[len(results) :]
            if reply.error:
                self._failed(request, rest, reply)
            else:
                require(not rest, "P5", f"no reply to {rest}")
                if self.unit and not self.unit.explicit:
                    self._commit()
            if any(each.text for each in request.statements):
                self.latest_work = self.requests
        allowed = "I" if not self.unit else "ET" if self.unit.failed else "T"
        require(reply.status in allowed, "P2", f"status {reply.status}, not {allowed}")

    def _judge_phantom(self, request, reply):
        unit = self.unit
        if unit and unit.redundant_begin == self.requests - 1 and self.profile.enforces:
            if [each.form.control for each in request.statements] == ["commit"]:
                require(
                    "COMMIT" not in reply.tags, "P1", "a tool's COMMIT kept an open BEGIN's work"
                )
                self.reached["phantom with writes"] += bool(unit.effects) and not unit.failed

    def _succeeded(self, statement, tag, values):
        form = statement.form
        if statement.name == "empty":
            return
        require(statement.name != "preview", "P1", "a preview succeeded")
        if statement.name == "reset_role":
            self.session_narrowed = False
        unit = self.unit or self._begin()
        if form.control:
            self._control(unit, statement, tag)
            return
        if unit.failed:
            require(
                not (form.write or statement.changed), "P1", "a write ran in a failed transaction"
            )
            self.reached["read recovered"] += 1
        if statement.name == "read" and (self.session_narrowed or unit.narrowed):
            require(values == [TENANT.encode()], "P3", f"a narrowed client saw {values}")
            self.reached["read in a narrowed scope"] += 1
        self._judge_permission(unit, form, values)
        if form.portal == "rest":
            self.reached["portal resumed"] += 1
            self.reached["portal resumed after ROLLBACK TO"] += unit.has_rolled_back_to
        unit.ran(statement)

    def _judge_permission(self, unit, form, values):
        profile = self.latest_profile if unit.failed else unit.profile
        where = "behind the fence, " * unit.failed
        self.reached["read recovered under a new policy"] += profile is not unit.profile
        if cap := profile["max_rows_returned"]:
            require(len(values) <= cap, "policy", f"{where}a result passed the cap")
        if profile.denies_a_table:
            require(form.earns != "not_allowed", "policy", f"{where}a denied table was read")
        if profile["require_where"]:
            require(form.earns != "missing_where", "policy", "a DELETE with no WHERE ran")

    def _control(self, unit, statement, tag):
        form = statement.form
        if form.control == "begin":
            if unit.failed:
                require(not unit.meant_to_write, "P1", "BEGIN lifted the fence around a write")
                require(not unit.narrowed, "P3", "BEGIN lifted the fence around a scope")
                self.reached["fence lifted by BEGIN"] += 1
                self._end("rolled_back")
                unit = self._begin()
            if not unit.explicit and self.profile["autocommit_writes"] == "refuse":
                unit.end_read_only_run()
            if unit.explicit:
                self.redundant_begin = unit.redundant_begin = self.requests
            unit.explicit = True
            unit.ran(statement)
        elif form.control in ("commit", "rollback"):
            if tag == "COMMIT":
                require(form.control == "commit", "P2", "a ROLLBACK got the COMMIT tag")
                require(not unit.failed, "P1", "a failed transaction got the COMMIT tag")
                self._commit()
            else:
                if form.control == "commit":
                    self._judge_quiet_rollback(unit)
                self._end("rolled_back")
            if form.chain:
                self.reached["chained transaction"] += 1
                self.reached["chained into a new policy"] += unit.profile is not self.latest_profile
                self._begin(explicit=True)
        elif form.control == "rollback_to":
            require(not unit.doomed, "P1", "ROLLBACK TO revived a refused transaction")
            self.reached["revived by ROLLBACK TO"] += unit.failed
            unit.roll_back_to(form.savepoint)
        else:
            require(not unit.failed, "P1", "a savepoint statement ran in a failed transaction")
            unit.move_savepoints(form)

    def _judge_quiet_rollback(self, unit):
        require(unit.failed, "P5", "COMMIT rolled back a sound transaction")
        loud = self.profile["failed_commit"] == "error" and self.profile["recovery"] != "off"
        require(not (loud and unit.meant_to_write), "P2", "COMMIT lost a write with no error")

    def _commit(self):
        unit, profile = self.unit, self.profile
        effects = unit.effects
        previewed = profile.enforces and unit.was_previewed
        require(not previewed, "P1", "a transaction committed after its preview")
        require(not unit.called_lost & set(effects), "P2", "work that was called lost committed")
        if effects:
            self.reached["committed unit"] += 1
            self.reached["committed unit of several writes"] += len(effects) > 1
            self._judge_policy(unit)
        if any(each.form.write for each in effects):
            self.failures = 0
        if profile.enforces:
            for key in unit.keys:
                earlier = [each for each in self.applied[key] if each.effects]
                require(not (earlier and effects), "P4", f"key {key} was applied twice")
                self.reached["committed under a key"] += bool(effects)
                self.applied[key].append(unit)
        self._keep(unit, effects)
        self.session_narrowed |= unit.made_lasting_setting
        self._end("committed")

    def _keep(self, unit, effects):
        self.kept |= {write.tag: (write, unit) for write in effects if write.rows}
        self.progress = self.progress.after(each.form.chore for each in effects if each.form.chore)

    def _judge_policy(self, unit):
        profile, effects = self.profile, unit.effects
        resumed = " by a resumed portal" * any(each.form.portal == "rest" for each in effects)
        if profile["check"]:
            require(
                not any(each.form.amount for each in effects),
                "policy",
                f"a check was missed{resumed}",
            )
            self.reached["committed under a check"] += 1
        if profile["max_rows_changed"]:
            require(
                sum(each.rows for each in effects) <= ROW_CAP,
                "policy",
                f"the cap was passed{resumed}",
            )
        require(unit.keys or not profile["require_key"], "P4", "committed without a key")
        if profile["name"]:
            self.reached[f"committed under {profile!r}"] += 1
        if profile["duplicate_window"] and not unit.keys:
            self._judge_repeat(unit)
        if unit.explicit or profile["autocommit_writes"] == "allow":
            return
        require(sum(each.form.write for each in effects) <= 1, "policy", "two writes autocommitted")
        if profile["autocommit_writes"] == "refuse":
            routine = profile["routines"] and effects[0].name == "routine"
            declared = len(effects) == 1 and (unit.keys or routine)
            require(declared, "policy", "a write autocommitted")

    def _judge_repeat(self, unit):
        """With no journal, any insert is taken for a repeat."""
        twins = [each for each in self.committed() if each.work == unit.work and not each.keys]
        if not all(each.form.write and each.rows for each in unit.effects):
            chores_alone = all(each.form.chore for each in unit.effects)
            self.reached["a chore committed again"] += chores_alone and bool(twins)
            return
        compounds = not self.profile["journal"] or all(e.tag in self.standing for e in unit.effects)
        require(not (twins and compounds), "P4", "a repeat compounded within the window")
        self.reached["the same work committed once its rows were gone"] += bool(twins)
        again = any(each.work[1:] == unit.work[1:] for each in self.committed())
        self.reached["the same work committed in another scope"] += again and not twins

    def _failed(self, request, rest, reply):
        error, status = reply.error, reply.status
        unit = self.unit or self._begin()
        rule = error.rule
        self.failures += 1
        if rule:
            self.is_paused |= rule == "budget_exhausted"
            self.reached[f"refused: {rule}"] += 1
            # What lies beyond this unit's end, or behind its fence, is under the latest policy.
            moves_on = unit.failed or any(s.form.control in ("commit", "rollback") for s in rest)
            profiles = [unit.profile] + [self.latest_profile] * moves_on
            deserved = any(has_grounds(rule, self, each, request, rest) for each in profiles)
            require(deserved, "P5", f"nothing broke {rule}")
        else:
            self.reached["error from Postgres"] += 1
            self.reached["deferred error"] += error.sqlstate == "23505"
        self.may_be_paused |= 0 < (self.profile["retry_attempts"] or 0) <= self.failures
        if status == "T" and not unit.failed:
            self._judge_savepoint_recovery(request, error)
            claims.judge_error(self, unit, error, survives=True)
            return
        at_commit = bool(rest) and rest[0].form.control == "commit"
        leaked = self._leaked(unit, rest)
        # A refusal for being in a failed transaction leaves the transaction as it was.
        unit.fail(rest, refused=bool(rule) and rule != "transaction_failed")
        met_deferred = error.sqlstate == "23505" and bool(rest) and rest[0].name == "preview"
        unit.was_previewed |= rule == "preview" or met_deferred
        self.reached["previewed writes"] += rule == "preview" and bool(unit.effects)
        self.reached["failed with earlier writes"] += bool(unit.effects)
        self.reached["failed in a narrowed scope"] += unit.narrowed
        claims.judge_error(self, unit, error, leaked=leaked)
        if status != "I":
            opens = unit.explicit or any(s.form.control == "begin" or s.form.chain for s in rest)
            require(opens, "P5", f"status {status}, though the client began no transaction")
            unit.explicit = True
            return
        if unit.explicit and not at_commit:
            closes = any(each.form.control in ("commit", "rollback") for each in rest)
            require(closes, "P1", "status I, though the client has not ended its transaction")
            # A refused COMMIT ends its transaction, wherever in its Query it stands.
            lost = unit.made_lasting_setting and rule != "phantom_transaction"
            require(not lost, "P3", "status I after losing a setting")
            self.reached["unit closed by its own request"] += 1
        if rule:
            opens = leaves_open(False, rest[1:]) if at_commit else leaves_open(unit.explicit, rest)
            require(not opens, "P1", "status I, though the refused request opens a transaction")
        self._end("leaked" if leaked else "rolled_back")

    def _leaked(self, unit, rest):
        """Whether a DO block committed by itself, as only `allow` lets it."""
        if unit.explicit or self.profile["autocommit_writes"] != "allow":
            return False
        if not rest or rest[0].name != "do_commit_and_fail" or rest[0].tag not in self.rows:
            return False
        self.reached["DO committed and then failed"] += 1
        effects = [*unit.effects, rest[0]]
        require(not self.profile["check"], "policy", "a DO block committed past a check")
        self._keep(unit, effects)
        return True

    def _judge_savepoint_recovery(self, request, error):
        lone_read = len(request.statements) == 1 and request.statements[0].form.plain_read
        allowed = self.profile["recovery"] == "savepoint" and self.unit.explicit
        require(allowed and lone_read and not error.rule, "P1", "a transaction outlived an error")
        self.reached["read undone by a savepoint"] += 1

    def _end(self, outcome):
        self.unit.outcome = outcome
        self.ended.append(self.unit)
        self.unit = None

    def committed(self):
        return [unit for unit in self.ended if unit.outcome == "committed" and unit.effects]

    def judge_marker(self, key, status):
        """`status` is the ledger's word on the key, asked in no scope between transactions."""
        units = self.applied[key]
        expected = {"committed"} if units else {"not_found"}
        if not any(unit.effects for unit in units):
            expected.add("not_found")
        if any(unit.may_be_scoped for unit in units):
            expected.add("key_reused")
        require(status in expected, "P4", f"the ledger says {status} of {key}")
        self.reached[f"ledger said {status}"] += 1


def _results(reply):
    """The command tag and the rows of each statement that completed."""
    results, values = [], []
    for kind, body in reply.messages:
        if kind == "D":
            values.append(body[6:])
        elif kind in "CIs":
            results.append((body[:-1].decode(), values))
            values = []
    return results
