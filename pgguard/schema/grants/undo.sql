-- It admits only those who may undo.
GRANT EXECUTE ON FUNCTION pgguard.undo TO PUBLIC;

-- These run with the caller's own rights. The roles as which an undo writes need them.
GRANT EXECUTE ON FUNCTION
    pgguard.undo_lend, pgguard.undo_runner, pgguard.undo_can_become, pgguard.undo_make_private,
    pgguard.undo_image, pgguard.undo_pick, pgguard.undo_lineage, pgguard.journal_value
TO PUBLIC;
