GRANT EXECUTE ON FUNCTION pgguard.principal, pgguard.proven_principal, pgguard.setting TO PUBLIC;
