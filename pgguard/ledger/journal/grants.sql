-- Whoever owns a table can have it watched.
GRANT EXECUTE ON FUNCTION pgguard.journal_record, pgguard.journal_trigger, pgguard.journal_triggers TO PUBLIC;

-- These see only the caller's own transaction.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_start, pgguard.journal_summary, pgguard.journal_sum_change,
    pgguard.journal_sample, pgguard.journal_seal, pgguard.journal_finish, pgguard.journal_base_type
TO PUBLIC;

-- These admit only those who may undo.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_find, pgguard.journal_horizon, pgguard.journal_hold, pgguard.journal_show,
    pgguard.journal_images, pgguard.journal_seal_undo
TO PUBLIC;
