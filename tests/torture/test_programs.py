"""Generated client programs under generated policies, judged on the data."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)
from torture import scale
from torture.policies import generate_profiles
from torture.programs import programs, weighted
from torture.stage import Actor

PROFILES = 48 if scale.PROGRAMS < 5000 else 96
PROGRAMS_PER_CLIENT = 12

# The least that 1,000 programs must reach, at about a third of what they do. A generator that
# stopped reaching a path would otherwise pass for ever.
FLOORS = {
    "abandoned transaction": 3,
    "chained transaction": 50,
    "committed under a check": 90,
    "committed under a key": 80,
    "committed unit of several writes": 80,
    "deferred error": 10,
    "failed in a narrowed scope": 130,
    "failed with earlier writes": 200,
    "fence lifted by BEGIN": 4,
    "ledger said committed": 100,
    "ledger said not_found": 190,
    "pipelines": 700,
    "programs compared whole with a direct connection": 200,
    "read in a narrowed scope": 8,
    "read recovered": 20,
    "read undone by a savepoint": 10,
    "receipt: already_applied": 20,
    "receipt: committed": 240,
    "receipt: rolled_back": 280,
    "refused: check_failed": 6,
    "refused: key_required": 20,
    "refused: key_reused": 10,
    "refused: multi_statement_write": 8,
    "refused: nothing_committed": 80,
    "refused: phantom_transaction": 2,
    "refused: too_many_rows": 10,
    "refused: transaction_failed": 230,
    "refused: write_outside_transaction": 35,
    "revived by ROLLBACK TO": 18,
    "told what is still committed": 440,
    "unit closed by its own request": 14,
}


def machine_for(stage, profiles):
    class Client(RuleBasedStateMachine):
        """One agent. Its keys, receipts and history carry over from one program to the next."""

        actor = None

        @initialize(profile=st.sampled_from(profiles))
        def log_in(self, profile):
            self.actor = Actor(stage, profile)

        @rule(program=programs(), then=weighted(go_on=8, retry=2, vanish=1, vanish_and_retry=1))
        def run(self, program, then):
            # Hypothesis makes many examples by copying parts of others. Shrinking needs repeats.
            if program in stage.distinct and not stage.has_failed:
                return
            self.actor.run(program, vanish="vanish" in then)
            if "retry" in then:
                self.actor.retry()

        def teardown(self):
            if self.actor:
                self.actor.leave()

    return Client


@pytest.mark.timeout(600 + scale.PROGRAMS // 5)
def test_generated_programs_keep_every_promise(db, new_stage, report):
    profiles = generate_profiles(db.name, PROFILES, scale.SEED)
    stage = new_stage(profiles)
    batch = settings(
        max_examples=50,
        stateful_step_count=PROGRAMS_PER_CLIENT,
        derandomize=False,
        report_multiple_bugs=False,
        # Shrinking takes minutes, and a failure prints its whole exchange anyway.
        phases=[Phase.generate, Phase.shrink] if scale.SHRINK else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count():
        machine = seed(f"{scale.SEED}-{number}")(machine_for(stage, profiles))
        run_state_machine_as_test(machine, settings=batch)
        if len(stage.distinct) >= scale.PROGRAMS:
            break

    reached = stage.reached
    reached["distinct programs"] = len(stage.distinct)
    if scale.IS_LONG:
        report(f"Programs on Postgres {db.server.version}, seed {scale.SEED}", reached)
    due = {path: floor * scale.PROGRAMS / 1000 for path, floor in FLOORS.items()}
    assert not {path: reached[path] for path in due if reached[path] < due[path]}
