GRANT EXECUTE ON FUNCTION
    pgguard.withdraw, pgguard.applier, pgguard.roles_with_due_requests, pgguard.claim_request,
    pgguard.renew_claim, pgguard.approved_work, pgguard.finish_applying, pgguard.retry_approval,
    pgguard.is_first_use
TO PUBLIC;
