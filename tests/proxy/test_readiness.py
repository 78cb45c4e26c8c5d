"""/readyz, in front of a real server that is in trouble."""

import os
import signal

from proxy.common import turned_away

from support import wait_until


def test_a_server_that_hangs_or_shuts_down_is_not_ready_and_the_cause_is_given(
    new_postgres, new_db, guard
):
    db = new_db(new_postgres())
    proxy = guard(db=db, upstream=f"{db.server.url}?connect_timeout=1&sslmode=disable")
    postmaster = int(db.value("SELECT pg_read_file('postmaster.pid')").split()[0])
    assert proxy.get("/readyz")[0] == 200

    os.kill(postmaster, signal.SIGSTOP)
    try:
        wait_until(lambda: proxy.get("/readyz")[0] == 503, "the probe")
        assert "no answer in 1s" in proxy.get("/readyz")[1]
        assert proxy.metric("pgguard_upstream_reachable") == 0
    finally:
        os.kill(postmaster, signal.SIGCONT)
    session = proxy.connect()
    assert proxy.get("/readyz")[0] == 200

    os.kill(postmaster, signal.SIGTERM)  # a smart shutdown, which waits for `session`
    wait_until(lambda: "shutting down" in proxy.get("/readyz")[1], "the probe")
    assert proxy.get("/readyz")[0] == 503
    assert turned_away(proxy.dsn).sqlstate == "57P03"
    assert session.execute("SELECT 1").fetchone() == (1,)
    db.server.stop()
