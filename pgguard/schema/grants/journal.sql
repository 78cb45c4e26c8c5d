-- Whoever owns a table can have it watched. The others tell only what the catalogs do.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_make_recorder, pgguard.journal_trigger, pgguard.journal_triggers, pgguard.journal_hash,
    pgguard.journal_key_names, pgguard.journal_keeps_whole, pgguard.journal_shape, pgguard.journal_shape_in,
    pgguard.journal_shape_name, pgguard.journal_store_pattern, pgguard.journal_list_patterns,
    pgguard.journal_intent, pgguard.journal_is_ignored, pgguard.journal_lineage, pgguard.journal_glob_matches,
    pgguard.journal_has_new_key, pgguard.journal_stands_by, pgguard.journal_all_triggers,
    pgguard.journal_unique_name, pgguard.journal_steps_to_add, pgguard.journal_steps_to_watch,
    pgguard.journal_steps_to_unwatch, pgguard.journal_has_foreign_partition, pgguard.journal_application_tables,
    pgguard.journal_recorder_at_hand, pgguard.journal_follow_ddl, pgguard.journal_on_ddl,
    pgguard.journal_count_unwatched
TO PUBLIC;

DO $$
DECLARE
    recorder regprocedure;
BEGIN
    FOR recorder IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = 'pgguard'::regnamespace AND starts_with(proname, 'journal_record')
    LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', recorder);
    END LOOP;
END $$;

-- These see only the caller's own transaction.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_sum_change, pgguard.journal_sample, pgguard.journal_base_type
TO PUBLIC;

-- These compare it with an earlier one of the same login.
GRANT EXECUTE ON FUNCTION pgguard.compare_runs, pgguard.journal_compare TO PUBLIC;

-- These admit only those who may undo.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_find, pgguard.journal_horizon, pgguard.journal_hold
TO PUBLIC;
