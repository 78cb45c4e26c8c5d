"""Generated clients, one after another, each with a generated profile and a run of programs."""

import itertools
import random

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torture import scale
from torture.stage import Actor

ENDINGS = ["finish"] * 7 + ["vanish"]
ENDINGS_MIDWAY = ["finish"] * 13 + ["vanish"] * 4 + ["evict"] * 3
SEQUELS = ["go_on"] * 9 + ["retry"] * 2 + ["retry in another scope"]
SEQUELS_IN_A_WINDOW = ["go_on"] + ["retry"] * 3 + ["retry in another scope"] * 3


def play_until(count, stage, profiles, programs, seed, per_client=12):
    """Until `count` distinct programs have run."""

    class Client(RuleBasedStateMachine):
        """One agent. Its keys, receipts and history carry over from one program to the next."""

        actor = None

        @initialize(profile=st.sampled_from(profiles))
        def log_in(self, profile):
            self.actor = Actor(stage, profile)

        @rule(program=programs)
        def run(self, program):
            # Hypothesis makes many examples by copying parts of others. Shrinking needs repeats.
            if not stage.has_failed and (program in stage.distinct or len(stage.distinct) >= count):
                return
            # Hypothesis would deal these in long runs, and leave the rare ones out of a short test.
            chance = random.Random(repr(program))
            ending = chance.choice(ENDINGS_MIDWAY if program.may_end_midway else ENDINGS)
            has_window = self.actor.profile["duplicate_window"]
            sequel = chance.choice(SEQUELS_IN_A_WINDOW if has_window else SEQUELS)
            was_spent = self.actor.oracle.may_be_paused
            with stage.findings.noting():
                self.actor.run(program, ending, sequel != "go_on" and chance.random() < 0.7)
                if sequel != "go_on" and not self.actor.oracle.may_be_paused:
                    if sequel == "retry in another scope":
                        self.actor.change_scope()
                    self.actor.retry()
                # An agent that has spent its retries runs once more, and then gives way to another.
                if not was_spent:
                    return
            stage.has_failed = False
            self.teardown()
            self.actor = Actor(stage, self.actor.profile)

        def teardown(self):
            if self.actor:
                self.actor.leave()

    batch = hypothesis.settings(
        max_examples=50,
        stateful_step_count=per_client,
        derandomize=False,
        report_multiple_bugs=False,
        # Shrinking takes minutes, and a failure prints its whole exchange anyway.
        phases=[Phase.generate, Phase.shrink] if scale.SHRINK else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count():
        run_state_machine_as_test(hypothesis.seed(f"{seed}-{number}")(Client), settings=batch)
        if len(stage.distinct) >= count:
            break
    stage.reached["distinct programs"] = len(stage.distinct)
