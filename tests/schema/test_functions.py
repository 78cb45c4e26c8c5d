import psycopg
import pytest
from psycopg.errors import SerializationFailure

CLAIMED = ("claimed", None)
APPLIED = ("already_applied", "receipt")
STRICT = ["REPEATABLE READ", "SERIALIZABLE"]


def test_a_committed_key_is_applied_or_reused(client):
    agent = client().commit("k")
    assert agent.claim("k") == APPLIED
    assert agent.claim("k", "other work") == ("key_reused", "receipt")
    assert agent.claim("K") == CLAIMED


@pytest.mark.parametrize(("ending", "answer"), [("COMMIT", APPLIED), ("ROLLBACK", CLAIMED)])
def test_a_second_claim_waits_for_the_first(client, blocked, ending, answer):
    first = client().begin().hold("k")
    second = blocked(client().begin().claim, "k")
    first.execute(ending)
    assert second.result(30) == answer


@pytest.mark.parametrize("level", STRICT)
def test_a_stale_snapshot_claims_neither_key_nor_digest(client, level):
    stale = [client().begin(level) for _ in range(2)]
    for agent in stale:
        agent.execute("SELECT 1")
    client().commit("k", "d")
    with pytest.raises(SerializationFailure):
        stale[0].claim("k")
    assert stale[1].claim_duplicate("d") == ("unseen", None)


@pytest.mark.parametrize("level", ["READ COMMITTED", *STRICT])
def test_a_claim_lasts_through_release_and_set_role(db, client, level):
    role = db.create_role("ROLE agent")
    agent = client().begin(level)
    agent.execute("SAVEPOINT s")
    assert agent.claim("k") == agent.claim_duplicate("d") == CLAIMED
    agent.execute(f"RELEASE s; SET LOCAL ROLE {role}; SAVEPOINT t")
    agent.hold("k", "d").execute("COMMIT")
    assert agent.claim("k") == agent.claim_duplicate("d") == APPLIED


def test_a_claim_erased_by_rollback_to_cannot_be_sealed(db, client):
    agent = client().begin()
    agent.execute("SAVEPOINT s")
    agent.hold("k", "d").execute("ROLLBACK TO s")
    assert not agent.seal("k")
    assert not agent.seal("k", "d")
    assert agent.claim("other") == CLAIMED
    agent.execute("COMMIT")
    assert db.column("SELECT key FROM pgguard.markers") == ["other"]
    assert db.rows("TABLE pgguard.digest_markers") == []


def test_sealing_does_not_wait_for_another_holder(client):
    client().begin().hold("k")
    assert not client().seal("k")


def test_serializable_transactions_with_different_keys_do_not_conflict(client):
    agents = {str(number): client().begin("SERIALIZABLE") for number in range(3)}
    for name, agent in agents.items():
        assert agent.claim(name) == CLAIMED
    for name, agent in agents.items():
        assert agent.claim_duplicate(name) == CLAIMED
    for name, agent in agents.items():
        assert agent.seal(name, name)
    for agent in agents.values():
        agent.execute("COMMIT")
    assert [client().outcome(name)[0] for name in agents] == ["committed"] * 3


def test_a_digest_is_a_duplicate_only_within_the_window(db, client):
    agent = client().commit(digest="d")
    db.execute("UPDATE pgguard.latest_digests SET recorded_at = now() - interval '5 min'")
    assert agent.claim_duplicate("d", 600.0) == APPLIED
    assert agent.claim_duplicate("d", 240.0) == CLAIMED
    assert agent.commit(digest="d", override=True).claim_duplicate("d", 240.0) == APPLIED


@pytest.mark.parametrize(("ending", "answer"), [("COMMIT", APPLIED), ("ROLLBACK", CLAIMED)])
def test_a_digest_being_committed_is_waited_for_however_short_the_window(
    client, blocked, ending, answer
):
    first = client().begin().hold(digest="d")
    second = blocked(client().begin().claim_duplicate, "d", 1e-6)
    first.execute(ending)
    assert second.result(30) == answer


@pytest.mark.parametrize("level", ["READ COMMITTED", *STRICT])
def test_an_override_always_claims_and_keeps_earlier_markers(db, client, level):
    late = client().begin(level)
    late.execute("SELECT 1")
    client().commit(digest="d", receipt="first")
    late.hold(digest="d", receipt="second", override=True).execute("COMMIT")
    assert db.column("SELECT receipt FROM pgguard.digest_markers ORDER BY 1") == ["first", "second"]
    assert client().claim_duplicate("d")[0] == "already_applied"


def test_outcome_follows_a_key_through_its_life(client):
    worker, asker = client(), client()
    assert asker.outcome("k") == ("not_found", None)
    worker.begin().hold("k")
    assert asker.outcome("k") == worker.outcome("k") == ("in_progress", None)
    worker.execute("COMMIT")
    assert asker.outcome("k") == ("committed", "receipt")
    assert worker.begin().claim("k") == APPLIED
    assert asker.outcome("k") == ("committed", "receipt")


def test_asking_for_an_outcome_holds_nobody_up(client):
    asker = client().begin("READ COMMITTED READ ONLY")
    assert asker.outcome("k") == client().outcome("k") == ("not_found", None)
    client(options="-c lock_timeout=10s").commit("k")
    assert asker.outcome("k") == ("committed", "receipt")


@pytest.mark.parametrize("level", STRICT)
def test_outcome_refuses_to_answer_from_an_old_snapshot(client, level):
    with pytest.raises(psycopg.Error, match="call it at READ COMMITTED"):
        client().begin(level).outcome("k")


def test_outcome_refuses_to_answer_on_a_standby(new_postgres, new_db):
    db = new_db(new_postgres())
    db.install_ledger()
    db.server.stop()
    (db.server.folder / "data" / "standby.signal").touch()
    db.server.start()
    with pytest.raises(psycopg.Error, match="cannot answer on a standby"):
        db.connect().execute("SELECT * FROM pgguard.outcome('k')")
    db.server.close()


def test_arguments_are_bounded(db, client):
    agent = client().commit("é" * 512, "d" * 1024)
    for call in [
        "claim_key('', 'f', NULL, '', NULL)",
        "claim_key(NULL, 'f', NULL, '', NULL)",
        "claim_key(repeat('é', 513), 'f', NULL, '', NULL)",
        "claim_key('k', NULL, NULL, '', NULL)",
        "claim_key('k', repeat('f', 1025), NULL, '', NULL)",
        "earlier_run(repeat('d', 1025), 1)",
        "earlier_run('d', -1)",
        "earlier_run('d', 'NaN')",
        "earlier_run('d', NULL)",
        "seal('k', NULL, NULL, NULL, 0)",
        "seal(NULL, repeat('d', 1025), '1', NULL, 0)",
        "seal('k', NULL, to_jsonb(repeat('r', 5000000)), NULL, 0)",
        "outcome(NULL)",
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="must be"):
            agent.execute(f"SELECT pgguard.{call}")
    assert db.value("SELECT count(*) FROM pgguard.markers") == 1
