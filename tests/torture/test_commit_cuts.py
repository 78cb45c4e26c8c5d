"""A keyed transfer, interrupted at each step of its commit, on each side of the proxy."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from torture import bank
from torture.bank import STYLES, Try, audit, make_try

from support import wait_until
from support.link import TO_CLIENT, TO_SERVER, Link
from support.wire import connect

COMMIT = b"COMMIT\0"
READY_AND_IDLE = b"Z\0\0\0\5I"
# Where the link breaks, and whether the server has had the COMMIT by then.
STEPS = {
    "before COMMIT": (COMMIT, TO_SERVER, "before", False),
    "behind COMMIT": (COMMIT, TO_SERVER, "after", None),
    "before its tag": (COMMIT, TO_CLIENT, "before", True),
    "behind its tag": (COMMIT, TO_CLIENT, "through", True),
    "behind its reply": (READY_AND_IDLE, TO_CLIENT, "after", True),
}
STALL_COMMITS = """
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON moves DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION stall();
"""
TERMINATE = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'agent' AND "


def open_bank(db):
    db.execute(bank.SCHEMA)
    db.install_ledger()


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def settle(db, dsn, first):
    """Audit the interrupted try, then retry it. Returns whether it had committed."""
    wait_until(lambda: db.sessions() == [], "the interrupted session to end")
    committed = first.key in audit(db, db.user, [first])
    second = make_try(dsn, first.key, first.style)
    assert second.told == ("already_applied" if committed else "committed"), (first, second)
    assert first.key in audit(db, db.user, [first, second])
    return committed


@pytest.mark.parametrize("fault", ["cut", "silent then cut", "silent then restored"])
@pytest.mark.parametrize("side", ["client", "server"])
def test_marker_and_change_agree_wherever_the_link_breaks(db, guard, background, side, fault):
    open_bank(db)
    with Link(db.port) as back:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{back.port}")
        with Link(proxy.port) as front:
            link = front if side == "client" else back
            for style, step in itertools.product(STYLES, STEPS):
                marker, direction, when, reached_server = STEPS[step]
                if style == "lone" and side == "client" and marker == COMMIT:
                    marker = b"END $$\0" if direction == TO_SERVER else b"DO\0"
                first = Try(f"{style} {step}", style)
                with connect(proxy.dsn_for(port=front.port)) as client:
                    arm = link.cut_at if fault == "cut" else link.silence_at
                    trap = arm(marker, direction, when)
                    making = background(first.make, client)
                    trap.wait()
                    (link.resume if fault == "silent then restored" else link.cut)()
                    making.result()
                committed = settle(db, proxy.dsn, first)

                if fault == "silent then restored":
                    assert first.told == "committed", first
                    continue
                assert reached_server in (None, committed), first
                if side == "server" and first.told != "committed":
                    assert first.error, f"{first} was not told that the server was lost"
                    if committed:
                        assert first.error.rule == "outcome_unknown", first
                        assert first.key in first.error.message


@pytest.mark.parametrize("fault", ["proxy killed", "client gone", "link cut", "backend terminated"])
def test_a_fault_while_the_server_is_committing_is_reported_truly(db, guard, background, fault):
    open_bank(db)
    db.execute(STALL_COMMITS)
    with Link(db.port) as back:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{back.port}")
        with Link(proxy.port) as front:
            strike = {
                "proxy killed": proxy.restart,
                "client gone": front.cut,
                "link cut": back.cut,
                "backend terminated": lambda: db.execute(TERMINATE + "wait_event = 'advisory'"),
            }[fault]
            for style in ("simple", "lone") if fault == "proxy killed" else STYLES:
                db.execute("SELECT pg_advisory_lock(1)")
                making = background(make_try, proxy.dsn_for(port=front.port), style, style)
                wait_until(db.blocked, "the commit to stall")
                strike()
                first = making.result()
                db.execute("SELECT pg_advisory_unlock(1)")
                assert first.told != "committed"
                settle(db, proxy.dsn, first)


def test_a_commit_that_waits_for_a_standby_is_never_called_lost(
    new_postgres, new_db, guard, background
):
    """The transaction has committed locally by then, even if its backend is terminated."""
    settings = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
    db = new_db(new_postgres(settings=settings))
    open_bank(db)
    dsn = guard(db=db).dsn_for(options="-c synchronous_commit=on")
    for style in ("simple", "pipeline", "lone"):
        making = background(make_try, dsn, style, style)
        wait_until(lambda: db.rows(TERMINATE + "wait_event = 'SyncRep'"), "the commit to wait")
        first = making.result()
        wait_until(lambda: db.sessions() == [], "the session to end")
        assert style in audit(db, db.user, [first])
