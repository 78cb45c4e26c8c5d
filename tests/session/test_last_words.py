"""What the server answered ahead of its FATAL reaches the client as it would directly."""

import select

from session.common import insert

from support import wait_until
from support.clocked import clocked
from support.wire import Q


def test_a_commit_that_is_read_together_with_a_fatal_error_is_a_success(db):
    client = clocked(db)
    client.each("BEGIN", insert(1))
    client.send(Q("COMMIT"))
    select.select([client.server.socket], [], [])
    wait_until(lambda: db.sessions() == ["idle"], "the commit")
    db.execute("SELECT pg_terminate_backend(%s, 30000)", [client.server.pid])
    reply = client.read_to_end()
    assert (reply.kinds, reply.tags, reply.sqlstate, db.ids()) == ("CZE", ["COMMIT"], "57P01", [1])
