"""Generated client programs under generated and shipped policies, judged on the data."""

import pytest
from torture import scale
from torture.cancels import Canceller, cancelled_programs
from torture.clients import play_until
from torture.policies import generate_profiles, generated_and_shipped
from torture.programs import programs, weighted
from torture.stage import Stage
from torture.tools import tool_programs

from support.link import Link

PROFILES = 48 if scale.PROGRAMS < 5000 else 96
SPARE_ROUNDS = 6

# The least that 1,000 programs must reach, at about a third of what they do. A generator that
# stopped reaching a path would otherwise pass for ever.
FLOORS = {
    "a chore committed again": 8,
    "abandoned transaction": 3,
    "calls that a tool wrapped": 140,
    "chained into a new policy": 3,
    "chained transaction": 50,
    "committed under a check": 90,
    "committed under a key": 80,
    "committed under config/migrations.toml": 25,
    "committed under config/writer.toml": 20,
    "committed unit of several writes": 80,
    "deferred error": 10,
    "evicted in a transaction": 1,
    "failed in a narrowed scope": 130,
    "failed with earlier writes": 200,
    "fence lifted by BEGIN": 4,
    "ledger said committed": 100,
    "ledger said not_found": 190,
    "phantom with writes": 10,
    "pipelines": 700,
    "portal resumed after ROLLBACK TO": 8,
    "previewed writes": 15,
    "programs compared whole with a direct connection": 200,
    "read in a narrowed scope": 8,
    "read recovered": 20,
    "read recovered under a new policy": 1,
    "read undone by a savepoint": 10,
    "receipt: already_applied": 20,
    "receipt: committed": 240,
    "receipt: rolled_back": 280,
    "refused as a repeat that compounds": 4,
    "refused: budget_exhausted": 10,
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
    "the same work committed in another scope": 2,
    "told what is still committed": 440,
    "unit closed by its own request": 14,
}


CANCEL_FLOORS = {
    "cancelled between statements": 60,
    "cancelled on the server": 250,
    "cancelled while its text was read": 10,
    "revived by ROLLBACK TO": 15,
}


def conclude(stage, report, title, floors, runs):
    if scale.IS_LONG:
        report(f"{title} on Postgres {stage.db.server.version}, seed {scale.SEED}", stage.reached)
    if stage.findings.counts:
        pytest.fail(str(stage.findings), pytrace=False)
    assert not scale.shortfalls(stage.reached, floors, runs)


@scale.sharded
@pytest.mark.timeout(600 + scale.PROGRAMS // 5)
def test_generated_programs_keep_every_promise(db, guard, report, seed):
    profiles = generated_and_shipped(db.name, PROFILES, seed)
    stage = Stage(db, guard(private=True), profiles)
    senders = {"driver": programs(), "tool": tool_programs()}
    mix = weighted(driver=6, tool=1).flatmap(senders.get)
    play_until(scale.PROGRAMS, stage, profiles, mix, seed)
    # Hypothesis deals profiles in long runs, so a short test goes on until it reaches each path.
    for more in range(1, SPARE_ROUNDS + 1):
        if scale.shortfalls(stage.reached, FLOORS, scale.PROGRAMS):
            play_until(scale.PROGRAMS + 100 * more, stage, profiles, mix, f"{seed}+{more}")
    conclude(stage, report, "Programs", FLOORS, scale.PROGRAMS)


@scale.sharded
@pytest.mark.timeout(600 + scale.CANCELS)
def test_a_cancel_ends_a_generated_request_at_any_moment(db, guard, report, seed):
    profiles = generate_profiles(db.name, PROFILES // 2, seed, statement_timeout=[None, "1h"])
    with Link(db.port) as link:
        stage = Stage(db, guard(upstream=f"postgresql://127.0.0.1:{link.port}"), profiles)
        stage.canceller = Canceller(stage, link, seed)
        play_until(scale.CANCELS, stage, profiles, cancelled_programs(), seed, per_client=4)
    conclude(stage, report, "Cancels", CANCEL_FLOORS, scale.CANCELS)
