-- The stored patterns, and what they say of a table.

CREATE OR REPLACE FUNCTION pgguard.journal_glob_matches(name name, glob text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN name::text LIKE translate(
    replace(replace(replace(glob, E'\\', E'\\\\'), '%', E'\\%'), '_', E'\\_'), '*?', '%_');

-- The names of a table and of its ancestors.
CREATE OR REPLACE FUNCTION pgguard.journal_lineage(relation oid) RETURNS TABLE (schema name, name name)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE lineage (oid) AS (
        SELECT relation
        UNION
        SELECT inhparent FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
    )
    SELECT nspname, relname
    FROM lineage JOIN pg_class AS c USING (oid) JOIN pg_namespace AS n ON n.oid = c.relnamespace
$$;

-- 'watch', 'unwatch', 'ignore' or null. The latest pattern that matches decides, except that an
-- ignored table stays so until an administrator names it with no wildcard. Any other role's
-- 'unwatch' holds only for the tables that it owns.
CREATE OR REPLACE FUNCTION pgguard.journal_intent(relation oid) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN (
        WITH matching AS (
            SELECT action, stated_at, action = 'ignore' OR stated_by = '' AND name_glob !~ '[*?]' AS is_firm
            FROM pgguard.journal_lineage(relation) AS l JOIN pgguard.journal_patterns
                ON pgguard.journal_glob_matches(l.name, name_glob) AND pgguard.journal_glob_matches(l.schema, schema_glob)
            WHERE action = 'watch' OR stated_by = '' OR EXISTS (
                SELECT FROM pg_class AS c, pg_roles AS r
                WHERE c.oid = relation AND rolname = stated_by::name AND pg_has_role(r.oid, relowner, 'USAGE'))
        )
        SELECT coalesce(
            (SELECT CASE action WHEN 'ignore' THEN action END FROM matching WHERE is_firm ORDER BY stated_at DESC LIMIT 1),
            (SELECT action FROM matching WHERE action <> 'ignore' ORDER BY stated_at DESC LIMIT 1))
    );
END $$;

-- Whether a table's changes need no recording: they are no loss, and no bar to an undo.
CREATE OR REPLACE FUNCTION pgguard.journal_is_ignored(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pgguard.journal_patterns WHERE action = 'ignore') THEN
        RETURN false;
    END IF;
    RETURN pgguard.journal_intent(relation) IS NOT DISTINCT FROM 'ignore';
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_list_patterns() RETURNS SETOF pgguard.journal_patterns
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM pgguard.journal_patterns ORDER BY stated_at, schema_glob, name_glob
$$;

-- An agent may own tables. It must not be able to declare their data worthless.
CREATE OR REPLACE FUNCTION pgguard.journal_store_pattern(action text, schema_glob text, name_glob text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    most constant int := 1000;
    caller constant name := pgguard.journal_caller();
    author constant text :=
        CASE WHEN pg_has_role(session_user, current_user, 'MEMBER') AND NOT pgguard.is_restoring() OR pgguard.is_approver()
        THEN '' ELSE caller END;
BEGIN
    PERFORM pgguard.check_size('pattern', schema_glob || name_glob, 256);
    IF author <> '' THEN
        IF action = 'ignore' THEN
            RAISE insufficient_privilege USING
                MESSAGE = 'only the ledger''s owner or an approver can have tables ignored';
        ELSIF NOT EXISTS (
            SELECT FROM pg_class AS c, pgguard.journal_lineage(c.oid) AS l
            WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND pg_has_role(caller, relowner, 'USAGE')
                AND pgguard.journal_glob_matches(l.name, name_glob) AND pgguard.journal_glob_matches(l.schema, schema_glob)
        ) THEN
            RETURN;  -- it has no say in these tables, and is told so for each
        ELSIF (SELECT count(*) FROM pgguard.journal_patterns WHERE stated_by = author) >= most THEN
            RAISE program_limit_exceeded USING MESSAGE = format('a role can store at most %s patterns', most);
        END IF;
    END IF;
    INSERT INTO pgguard.journal_patterns VALUES (schema_glob, name_glob, author, action, clock_timestamp())
    ON CONFLICT ON CONSTRAINT journal_patterns_pkey DO UPDATE SET action = excluded.action, stated_at = excluded.stated_at;
END $$;
