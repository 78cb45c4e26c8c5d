"""Messages that the server sends unasked."""

from session.common import BAD_READ, CONSERVED, DEBIT, UNTOUCHED, attempt, transact

from support.wire import dial


def test_an_idle_listener_hears_only_what_commits(guard, connect):
    proxy = guard()
    listener, speaker = connect(proxy), connect(proxy)
    listener.each("LISTEN news")
    attempt(speaker, "NOTIFY news, 'lone'")
    attempt(speaker, "BEGIN", "NOTIFY news, 'failed'", BAD_READ, "COMMIT")
    transact(speaker, "NOTIFY news, 'kept'").ok()
    assert listener.read_until("A").notifications == [("news", "kept")]


def test_a_notification_is_not_lost_among_pgguards_own_replies(db, guard, connect):
    client = connect(guard(autocommit_writes="single", check=[CONSERVED]))
    client.each("LISTEN news")
    assert client.sql("NOTIFY news, 'own'").notifications == [("news", "own")]
    client.each("BEGIN")
    db.execute("NOTIFY news, 'meanwhile'")
    replies = attempt(client, BAD_READ, "ROLLBACK")
    heard = [note for reply in replies for note in reply.notifications]
    assert (heard or client.read_until("A").notifications) == [("news", "meanwhile")]


def test_a_setting_undone_by_pgguards_rollback_is_reported(guard, connect):
    client = connect(guard(require_where=True), application_name="before")
    attempt(client, "BEGIN", "SET application_name = 'during'", "DELETE FROM t", "ROLLBACK")
    assert client.parameters["application_name"] == "before"


def test_the_servers_farewell_reaches_the_client(db, guard):
    client = dial(guard())
    client.each("BEGIN", DEBIT)
    db.execute("SELECT pg_terminate_backend(%s)", [client.pid])
    error = client.read_to_end().errors[0]
    assert (error.severity, error.sqlstate, db.balances()) == ("FATAL", "57P01", UNTOUCHED)
