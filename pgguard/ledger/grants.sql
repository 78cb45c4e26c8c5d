GRANT USAGE ON SCHEMA pgguard TO PUBLIC;
GRANT SELECT ON pgguard.ledger_version TO PUBLIC;
-- These tell only what the catalogs do.
GRANT EXECUTE ON FUNCTION pgguard.reads_whole, pgguard.exposed_to TO PUBLIC;
GRANT EXECUTE ON FUNCTION
    pgguard.claim, pgguard.claim_duplicate, pgguard.seal, pgguard.outcome
TO PUBLIC;
