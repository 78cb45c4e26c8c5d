-- ALTER DEFAULT PRIVILEGES, or a later GRANT ... ON ALL TABLES, may have opened the ledger to
-- anyone. Take every grant back; each part's grants.sql then gives what is needed, and readers.py
-- what backups need.
DO $$
DECLARE
    revocation text;
BEGIN
    FOR revocation IN
        SELECT DISTINCT format(
            'REVOKE ALL ON %s FROM %s CASCADE',
            object.name,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        )
        FROM (
            SELECT 'SCHEMA pgguard', nspowner, nspacl
            FROM pg_namespace WHERE nspname = 'pgguard'
            UNION ALL
            SELECT 'TABLE ' || c.oid::regclass, relowner, relacl || attacl
            FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid
            WHERE relnamespace = 'pgguard'::regnamespace
            UNION ALL
            SELECT 'ROUTINE ' || oid::regprocedure, proowner, coalesce(proacl, acldefault('f', proowner))
            FROM pg_proc WHERE pronamespace = 'pgguard'::regnamespace
        ) AS object (name, owner, acl), aclexplode(object.acl)
        WHERE grantee <> object.owner
    LOOP
        EXECUTE revocation;
    END LOOP;
END $$;
