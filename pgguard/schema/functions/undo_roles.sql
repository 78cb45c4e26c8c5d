-- An undo reads and writes each table as that table's owner. Its checks, index expressions and
-- triggers are the owner's code, which must run neither as the ledger's owner nor as an approver.
--
-- SET ROLE is forbidden inside a definer function, and RESET ROLE would reverse it. So for each
-- role there is a temporary definer function, which is gone again before the undo returns.

CREATE OR REPLACE FUNCTION pgguard.undo_can_become(member name, role oid) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN pg_has_role(member, role, 'USAGE') AND pg_has_role(
    member, role, CASE WHEN current_setting('server_version_num')::int >= 160000 THEN 'SET' ELSE 'MEMBER' END);

CREATE OR REPLACE FUNCTION pgguard.undo_runner(role oid) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'pg_temp.pgguard_undo_as_' || role::text;

-- Takes back what default privileges have given away on a new object.
CREATE OR REPLACE FUNCTION pgguard.undo_make_private(object text, acl aclitem[], owner oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('REVOKE ALL ON %s FROM %s', object, array_to_string('PUBLIC'::text || ARRAY(
        SELECT DISTINCT grantee::regrole::text FROM aclexplode(acl) WHERE grantee NOT IN (0, owner)
    ), ', '));
END $$;

-- Lets the ledger's owner act as a role that the caller can become. It runs with the caller's rights.
CREATE OR REPLACE FUNCTION pgguard.undo_lend(role oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
    runner constant text := pgguard.undo_runner(role) || '(text, boolean, text)';
BEGIN
    EXECUTE format($$
        CREATE FUNCTION %s RETURNS TABLE (number bigint, address tid, version xid, value text)
        LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
        SET enable_nestloop = on SET enable_seqscan = on AS $body$
        BEGIN
            PERFORM pg_catalog.set_config('search_path', $3, true);
            IF $2 THEN
                RETURN QUERY EXECUTE $1;
            ELSE
                EXECUTE $1;
            END IF;
            SET CONSTRAINTS ALL IMMEDIATE;  -- or a trigger could be left to run at commit, as the approver
        END $body$
    $$, runner);
    PERFORM pgguard.undo_make_private('FUNCTION ' || runner, proacl, proowner)
    FROM pg_proc WHERE oid = runner::regprocedure;
    IF NOT has_database_privilege(role, current_database(), 'TEMP')
        AND NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user)
    THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'an undo writes as the table''s owner, which needs: GRANT TEMPORARY ON DATABASE %I TO %s',
            current_database(), role::regrole);
    END IF;
    EXECUTE format('ALTER FUNCTION %1$s OWNER TO %2$s; GRANT EXECUTE ON FUNCTION %1$s TO %3$s',
        runner, role::regrole, (SELECT nspowner::regrole FROM pg_namespace WHERE nspname = 'pgguard'));
END $function$;

-- The role as which a table is written: its owner, or else the caller with its own privileges.
CREATE OR REPLACE FUNCTION pgguard.undo_actor(relation oid) RETURNS oid
LANGUAGE plpgsql AS $$
DECLARE
    owner constant oid := (SELECT relowner FROM pg_class WHERE oid = relation);
    role oid := owner;
BEGIN
    IF NOT (pgguard.undo_can_become(current_user, owner) OR pgguard.undo_can_become(pgguard.journal_caller(), owner)) THEN
        role := (SELECT oid FROM pg_roles WHERE rolname = pgguard.journal_caller());
    END IF;
    IF to_regclass('pg_temp.pgguard_undo_rows_' || role) IS NULL THEN
        IF pgguard.undo_can_become(current_user, role) THEN
            PERFORM pgguard.undo_lend(role);
        END IF;
        EXECUTE format(
            'CREATE TEMP VIEW pgguard_undo_rows_%1$s WITH (security_barrier) AS'
            ' SELECT * FROM pg_temp.pgguard_undo_rows WHERE actor = %2$L', role, role);
        PERFORM pgguard.undo_make_private('TABLE ' || oid::regclass, relacl, relowner)
        FROM pg_class WHERE oid = to_regclass('pg_temp.pgguard_undo_rows_' || role);
        EXECUTE format('GRANT SELECT ON pg_temp.pgguard_undo_rows_%s TO %s', role, role::regrole);
        INSERT INTO pg_temp.pgguard_undo_actors VALUES (role);
    END IF;
    RETURN role;
END $$;

-- Runs SQL as a role. Other people's code runs meanwhile, so nothing is taken on trust afterwards.
-- It must have no SET clause, which would hide a changed search_path from it.
CREATE OR REPLACE FUNCTION pgguard.undo_as(
    role oid, statement text, gives_rows boolean DEFAULT true, path text DEFAULT 'pg_catalog, pg_temp'
) RETURNS TABLE (number bigint, address tid, version xid, value text) LANGUAGE plpgsql AS $$
DECLARE
    runner constant text := pgguard.undo_runner(role);
    stage constant oid := to_regclass('pg_temp.pgguard_undo_rows');
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_proc WHERE oid = to_regprocedure(runner || '(text, boolean, text)')
            AND prosecdef AND proowner = role
            AND proallargtypes = '{text,bool,text,int8,tid,xid,text}'::regtype[]::oid[]
    ) THEN
        RAISE insufficient_privilege USING MESSAGE = format('the ledger''s owner cannot act as %s', role::regrole);
    END IF;
    RETURN QUERY EXECUTE format('SELECT * FROM %s($1, $2, $3)', runner) USING statement, gives_rows, path;
    IF pg_catalog.current_setting('search_path') OPERATOR(pg_catalog.<>) 'pg_catalog, pg_temp' THEN
        RAISE EXCEPTION 'a function that the table calls has changed search_path';
    END IF;
    IF to_regclass('pg_temp.pgguard_undo_rows') IS DISTINCT FROM stage THEN
        RAISE EXCEPTION 'a function that the table calls has dropped the undo''s own tables';
    END IF;
END $$;

-- Where the code of these tables finds what it does not qualify: in their own schemas, on the role's
-- usual path, and then in schemas with functions to which only the role and superusers can add.
CREATE OR REPLACE FUNCTION pgguard.undo_search_path(role oid, relations oid[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    most constant int := 100;
BEGIN
    RETURN concat_ws(', ',
        'pg_catalog',
        (
            SELECT string_agg(DISTINCT relnamespace::regnamespace::text, ', ') FROM pg_class
            WHERE oid = ANY (relations) AND relowner = role
        ),
        coalesce((
            SELECT nullif(substr(setting, 13), '') FROM pg_db_role_setting, unnest(setconfig) AS setting
            WHERE starts_with(setting, 'search_path=') AND setrole IN (0, role)
                AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
            ORDER BY setrole DESC, setdatabase DESC LIMIT 1
        ), '"$user"'),
        'public',
        nullif(array_to_string(ARRAY(
            SELECT n.oid::regnamespace FROM pg_namespace AS n
            WHERE n.oid IN (SELECT pronamespace FROM pg_proc WHERE oid >= 16384)
                AND nspname <> 'pgguard' AND nspname !~ '^pg_' AND NOT EXISTS (
                    SELECT FROM aclexplode(coalesce(nspacl, acldefault('n', nspowner)))
                    WHERE privilege_type = 'CREATE'
                        AND CASE grantee WHEN 0 THEN true ELSE NOT pg_has_role(grantee, role, 'MEMBER') END)
            ORDER BY n.oid LIMIT most
        ), ', '), ''),
        'pg_temp');
END $$;
