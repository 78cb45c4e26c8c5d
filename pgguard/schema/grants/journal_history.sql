-- These admit only those who may undo, and show each only what it may read.
GRANT EXECUTE ON FUNCTION
    pgguard.journal_details, pgguard.journal_page, pgguard.journal_glimpses, pgguard.journal_log,
    pgguard.journal_first_after
TO PUBLIC;
