-- What the triggers on the ledger's own tables call. protection.py attaches them.

-- Members of pg_write_all_data pass every privilege check. Row security would stop them too, but
-- pg_dump refuses a table that has it. That role and GRANT ALL carry no grant option, and an owner
-- always has it. A WHEN clause would be parsed anew for each statement, and cost more than the call.
CREATE OR REPLACE FUNCTION pgguard.refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF pg_catalog.has_table_privilege(TG_RELID, 'TRUNCATE WITH GRANT OPTION') THEN
        RETURN NULL;
    END IF;
    RAISE insufficient_privilege USING
        MESSAGE = pg_catalog.format('permission denied for table %s', TG_TABLE_NAME),
        DETAIL = 'Only the ledger''s owner can change its tables.';
END $$;

-- On a subscriber, a row that collides with one of its own ledger's would stop the subscription,
-- and the application's rows with it. So the local row stays, and so does the local version.
CREATE OR REPLACE FUNCTION pgguard.merge_replicated() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    columns text;
BEGIN
    IF TG_TABLE_NAME = 'ledger_version' AND EXISTS (SELECT FROM pgguard.ledger_version) THEN
        RETURN NULL;
    END IF;
    SELECT string_agg(quote_ident(attname), ', ') INTO columns FROM pg_attribute
    WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped AND attgenerated = '';
    EXECUTE format(
        'INSERT INTO %1$s (%2$s) OVERRIDING SYSTEM VALUE SELECT %2$s FROM (SELECT ($1).*) AS arrived'
        ' ON CONFLICT DO NOTHING', TG_RELID::regclass, columns
    ) USING NEW;
    RETURN NULL;
END $$;

-- Whether a role could dump a table: every column of every row.
CREATE OR REPLACE FUNCTION pgguard.reads_whole(role oid, relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT has_schema_privilege(role, relnamespace, 'USAGE')
            AND has_table_privilege(role, relation, 'SELECT')
            AND (
                NOT relrowsecurity OR relkind <> 'r'
                OR NOT relforcerowsecurity AND pg_has_role(role, relowner, 'USAGE')
                OR (SELECT rolbypassrls OR rolsuper FROM pg_roles WHERE oid = role)
            )
        FROM pg_class WHERE oid = relation
    );
END $$;

-- The logins that can select from the ledger what they could not select from this table.
CREATE OR REPLACE FUNCTION pgguard.exposed_to(relation oid) RETURNS SETOF name
LANGUAGE plpgsql STABLE STRICT
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    reader oid;
    owner oid;
    secured boolean;
BEGIN
    FOR reader, owner, secured IN
        SELECT grantee, relowner, relrowsecurity FROM pg_class, LATERAL (
            SELECT grantee FROM aclexplode(relacl) WHERE privilege_type = 'SELECT'
            UNION ALL
            SELECT 'pg_read_all_data'::regrole::oid WHERE NOT relrowsecurity
        ) AS readers
        WHERE oid = 'pgguard.journal_rows'::regclass AND grantee <> relowner
    LOOP
        CONTINUE WHEN pgguard.reads_whole(nullif(reader, 0), relation);
        RETURN QUERY
        SELECT rolname FROM pg_roles
        WHERE rolcanlogin AND (rolbypassrls OR NOT secured)
            AND (reader = 0 OR pg_has_role(oid, reader, 'MEMBER'))
            AND NOT pg_has_role(oid, owner, 'MEMBER') AND NOT pgguard.reads_whole(oid, relation);
    END LOOP;
END $$;

-- A table can gain row security, or lose a grant, after the install chose who reads the ledger.
-- The journal's rows are checked once, with their transaction's record, unless their writer could
-- read them sooner. Only the ledger's functions get this far, and they have set search_path.
CREATE OR REPLACE FUNCTION pgguard.refuse_exposure() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    relations oid[];
    relation oid;
    reader name;
BEGIN
    CASE TG_TABLE_NAME
    WHEN 'journal_rows' THEN
        IF NOT (has_table_privilege(session_user, TG_RELID, 'SELECT') OR pg_has_role(session_user, 'pg_read_all_data', 'MEMBER')) THEN
            RETURN NEW;
        END IF;
        PERFORM FROM pg_class WHERE oid = NEW.relation AND NOT relrowsecurity
            AND has_schema_privilege(session_user, relnamespace, 'USAGE') AND has_table_privilege(session_user, oid, 'SELECT');
        IF FOUND THEN
            RETURN NEW;
        END IF;
        relations := ARRAY[NEW.relation];
    WHEN 'journal_transactions' THEN
        relations := ARRAY(SELECT json_object_keys(NEW.tables::json)::oid);
    WHEN 'approval_requests' THEN
        relations := ARRAY(
            SELECT c.oid FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
            WHERE c.relkind = 'r' AND c.relpersistence <> 't'
                AND NEW.changes ?| ARRAY[format('%I.%I', nspname, relname), nspname || '.' || relname]
        );
    END CASE;
    -- One query passes the usual table, which every reader of the ledger can plainly read.
    FOR relation IN
        SELECT t.oid FROM pg_class AS t WHERE t.oid = ANY (relations) AND (t.relrowsecurity OR EXISTS (
            SELECT FROM pg_class AS ledger, aclexplode(ledger.relacl)
            WHERE ledger.oid = 'pgguard.journal_rows'::regclass AND privilege_type = 'SELECT' AND (
                grantee <> ledger.relowner AND has_schema_privilege(nullif(grantee, 0), t.relnamespace, 'USAGE')
                    AND has_table_privilege(nullif(grantee, 0), t.oid, 'SELECT') OR grantee = ledger.relowner
            ) IS NOT TRUE))
    LOOP
        FOR reader IN SELECT pgguard.exposed_to(relation) LOOP
            RAISE insufficient_privilege USING MESSAGE = format(
                'pgguard: the ledger cannot keep values of %s, because the role %I can read the ledger'
                ' but not all of that table. An administrator must run `pgguard ledger install` again',
                relation::regclass, reader);
        END LOOP;
    END LOOP;
    RETURN NEW;
END $$;
