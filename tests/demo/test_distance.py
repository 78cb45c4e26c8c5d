from pgguard.demo.distance import DistantLink
from support.wire import Q, Sync, X, connect, dial


def test_a_round_trip_is_a_wait_for_the_server_however_the_bytes_are_cut(db):
    with DistantLink(db.port, delay=0.05) as link, connect(db.dsn_for(port=link.port)) as client:
        assert link.count(lambda: client.each("BEGIN", "SELECT 1", "COMMIT")) == 3
        assert link.count(lambda: client.run(*[X("SELECT 1")] * 100, Sync, cuts=[9, 99])) == 1
        assert link.count(lambda: client.run(Q("SELECT 1"), Q("SELECT pg_sleep(0.1)"))) == 1


def test_a_plain_read_takes_one_round_trip_under_the_default_policy(db, guard):
    with DistantLink(db.port) as link:
        client = dial(guard(upstream=link.url))
        assert link.count(lambda: client.sql("SELECT 1").ok()) == 1
