GRANT USAGE ON SCHEMA pgguard TO PUBLIC;
GRANT SELECT ON pgguard.ledger_version TO PUBLIC;
-- These tell only what the catalogs do.
GRANT EXECUTE ON FUNCTION pgguard.reads_whole, pgguard.exposed_to TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    pgguard.begin_recording, pgguard.claim_key, pgguard.gather, pgguard.earlier_run, pgguard.fail_to_serialize, pgguard.seal,
    pgguard.outcome, pgguard.outcome_under
TO PUBLIC;
