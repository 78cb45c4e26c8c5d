from pgguard.sql.functions import Effect, effect_of, is_builtin


def test_the_list_knows_every_documented_function_of_the_server(db):
    names = db.column(
        """
        SELECT DISTINCT proname::text FROM pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^(pg_|lo_|json|array_|to_)'
          AND NOT 'internal'::regtype = ANY (proargtypes)
        """
    )
    assert len(names) > 400
    assert [name for name in names if not is_builtin(name)] == []


def test_no_function_that_the_server_marks_as_writing_is_harmless(db):
    # A function that writes must be marked parallel unsafe. These are too, but only read.
    readers = {"currval", "lastval", "currtid2", "loread", "pg_export_snapshot"}
    readers |= {"pg_replication_origin_progress", "pg_replication_origin_session_progress"}
    readers |= {"pg_sequence_last_value", "pg_get_sequence_data"}
    readers |= {"lo_open", "lo_close", "lo_get", "lo_lseek", "lo_lseek64", "lo_tell", "lo_tell64"}
    unsafe = db.column(
        "SELECT proname::text FROM pg_proc WHERE provolatile = 'v' AND proparallel = 'u'"
    )
    assert "lo_unlink" in unsafe
    assert {name for name in unsafe if effect_of("", name) is Effect.HARMLESS} <= readers
