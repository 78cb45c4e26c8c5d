-- What a table's triggers and rules mean for an undo. Postgres does not say what a function writes,
-- so its source is read, and what cannot be read counts as writing anywhere.

CREATE OR REPLACE FUNCTION pgguard.undo_bare_code(source text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(
    regexp_replace(source, $$'(?:[^']|'')*'|--[^\n]*|/\*(?:[^*]|\*+[^*/])*\*+/$$, ' ', 'g'),
    $$\m(?:for\s+(?:no\s+key\s+)?update|update\s+set|distinct\s+from|extract\s*\(\s*\w+\s+from)\M$$, ' ', 'gi');

-- Some source with that of every function that it may call, and without comments and strings.
CREATE OR REPLACE FUNCTION pgguard.undo_code(source text) RETURNS text
LANGUAGE plpgsql STABLE AS $function$
BEGIN
    RETURN (
        WITH RECURSIVE called (code) AS (
            SELECT pgguard.undo_bare_code(source) COLLATE "C"
            UNION
            SELECT CASE
                WHEN lanname IN ('sql', 'plpgsql')
                THEN pgguard.undo_bare_code(coalesce(pg_get_function_sqlbody(p.oid), prosrc))
                WHEN provolatile = 'v' AND (lanname NOT IN ('c', 'internal') OR proname ~ '^dblink') THEN 'execute'
            END
            FROM called, regexp_matches(code, $$(?:"([^"]+)"|(\w[\w$]*))\s*\($$, 'g') AS name
            JOIN pg_proc AS p ON proname = coalesce(name[1], lower(name[2]))::name
            JOIN pg_language AS l ON l.oid = prolang
            WHERE p.oid >= 16384 AND pronamespace <> 'pgguard'::regnamespace
        )
        SELECT string_agg(code, ';') FROM called
    );
END $function$;

-- The relations that are named after some words. A name that finds no table gives a null.
CREATE OR REPLACE FUNCTION pgguard.undo_named_after(words text, code text) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $function$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT c.oid
        FROM regexp_matches(code, format(
            $$\m(?:%s)\s+(?:only\s+)?(?:(?:"([^"]+)"|(\w[\w$]*))\s*\.\s*)?(?:"([^"]+)"|(\w[\w$]*))$$, words
        ), 'gi') AS name
        LEFT JOIN (pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace)
            ON relname = coalesce(name[3], lower(name[4]))::name AND relkind IN ('r', 'p')
                AND relpersistence <> 't' AND nspname = coalesce(name[1], lower(name[2]), nspname)::name
    );
END $function$;

-- A table with its partitioned or inherited parents.
CREATE OR REPLACE FUNCTION pgguard.undo_lineage(relation oid) RETURNS oid[]
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE lineage (oid) AS (
        SELECT relation UNION SELECT inhparent FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
    )
    SELECT array_agg(oid) FROM lineage
$$;

-- The triggers and rules that a write to a table may meet, also when it goes through a parent.
--
--   targets   the tables that it writes, but for ignored ones. A null among them stands for any.
--   purpose   constraint: it stays on. guard: an ordinary trigger that checks a row against others,
--             and does nothing else. log: it writes only to ignored tables. Otherwise other.
--   versions  the xmin of the catalog rows that make it what it is.
CREATE OR REPLACE FUNCTION pgguard.undo_hooks(relation oid) RETURNS TABLE (
    host oid, kind text, name text, is_always boolean, events int, has_condition boolean, code text,
    targets oid[], reads oid[], purpose text, versions xid[]
) LANGUAGE plpgsql STABLE ROWS 3 AS $function$
DECLARE
    lineage constant oid[] := pgguard.undo_lineage(relation);
    is_constraint boolean;
    written oid[];
    code_version xid;
    refuses boolean;
BEGIN
    FOR host, kind, name, is_always, events, has_condition, is_constraint, code, versions, code_version IN
        SELECT tgrelid, 'trigger', tgname, tgenabled = 'A', tgtype, tgqual IS NOT NULL, tgconstraint <> 0,
            CASE
                WHEN lanname = 'plpgsql' THEN prosrc
                WHEN lanname IN ('c', 'internal') AND prosrc ~ ('^(tsvector_update_trigger|suppress_redundant'
                    '|moddatetime|insert_username|autoinc|triggered_change_notification|lo_manage)') THEN ''
                ELSE 'execute'
            END,
            -- Switching a trigger off and on renews its own row, and not those of its dependencies.
            t.xmin || ARRAY(SELECT xmin FROM pg_depend WHERE (classid, objid) = (t.tableoid, t.oid)), p.xmin
        FROM pg_trigger AS t JOIN pg_proc AS p ON p.oid = tgfoid JOIN pg_language AS l ON l.oid = prolang
        WHERE tgrelid = ANY (lineage) AND (tgrelid = relation OR tgtype & 1 = 0) AND tgtype & 28 <> 0
            AND tgenabled IN ('O', 'A') AND pronamespace <> 'pgguard'::regnamespace
            -- Postgres 14 calls a partition's copy of a trigger internal.
            AND (NOT tgisinternal OR tgparentid <> 0
                AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = tgconstraint AND contype <> 't'))
        UNION ALL
        SELECT ev_class, 'rule', rulename, ev_enabled = 'A', 28, false, false,
            substring(pg_get_ruledef(r.oid) FROM ' DO (.*)'),
            r.xmin || ARRAY(SELECT xmin FROM pg_depend WHERE (classid, objid) = (r.tableoid, r.oid)), NULL
        FROM pg_rewrite AS r WHERE ev_class = ANY (lineage) AND ev_enabled IN ('O', 'A')
        ORDER BY 1, 3
    LOOP
        code := pgguard.undo_code(code);
        written := pgguard.undo_named_after($$insert\s+into|update|delete\s+from|merge\s+into|truncate(?:\s+table)?$$, code)
            || CASE WHEN code ~* '\mexecute\M' THEN '{NULL}'::oid[] END;
        targets := ARRAY(
            SELECT each FROM unnest(written) AS each WHERE each IS NULL OR NOT pgguard.journal_is_ignored(each));
        reads := array_remove(pgguard.undo_named_after('from|join', code), NULL);
        refuses := code ~* $$\m(assert\M|raise\M(?!\s+(debug|log|info|notice|warning)\M))$$;
        purpose := CASE
            -- One that only derives data would do again what the journal takes back.
            WHEN is_constraint AND (refuses OR targets = '{}' OR code = 'execute') THEN 'constraint'
            WHEN written <> '{}' AND targets = '{}' THEN 'log'
            WHEN written = '{}' AND refuses AND reads <> '{}' AND kind = 'trigger'
                AND code !~* $$(\m(begin|then|else|loop)|;)\s*new\M[^;=]*=|\minto\s+(strict\s+)?new\M$$ THEN 'guard'
            ELSE 'other'
        END;
        IF targets <> '{}' THEN
            versions := versions || code_version;
        END IF;
        RETURN NEXT;
    END LOOP;
END $function$;

-- Whether a row version was made after some work began to write. A frozen xmin can be from before a
-- wraparound, so one that is in the future is old too.
CREATE OR REPLACE FUNCTION pgguard.undo_is_newer(version xid, work xid8) RETURNS boolean
LANGUAGE sql STABLE
RETURN (version::text::bigint - work::text::bigint) & 4294967295
    BETWEEN 1 AND pg_snapshot_xmax(pg_current_snapshot())::text::bigint - work::text::bigint
    AND version::text::bigint > 2;

-- What might refuse an undo that is run at once, or null. `counts` are the rows inserted, updated
-- and deleted. A commit asks only about a table that has an unusual constraint or no replica identity.
CREATE OR REPLACE FUNCTION pgguard.undo_obstacle(relation oid, counts bigint[]) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = on AS $function$
DECLARE
    -- The bits of tgtype for what the undo would do.
    inverse constant int := 8 * sign(counts[1]) + 16 * sign(counts[2]) + 4 * sign(counts[3]);
    obstacle text;
BEGIN
    IF counts[1] > 0 AND pg_get_replica_identity_index(relation) IS NULL THEN
        SELECT format('the publication %I, since %s has no replica identity', pubname, relation::regclass)
        INTO obstacle FROM pg_publication
        WHERE pubdelete AND (SELECT relreplident <> 'f' AND relpersistence = 'p' FROM pg_class WHERE oid = relation)
            AND CASE WHEN puballtables THEN true ELSE EXISTS (
                SELECT FROM pg_get_publication_tables(pubname::text) AS published
                WHERE published.relid = ANY (pgguard.undo_lineage(relation))
            ) END;
    END IF;
    IF obstacle IS NULL AND counts[2] + counts[3] > 0 THEN
        -- An updated row passed, so its old values pass too unless they differ in the constraint's columns.
        SELECT format('the constraint %I on %s, which is not validated', conname, relation::regclass)
        INTO obstacle FROM pg_constraint
        WHERE conrelid = relation AND NOT convalidated AND CASE WHEN counts[3] > 0 OR 0 = ANY (conkey) THEN true ELSE (
            SELECT columns = '{}' OR columns && ARRAY(
                SELECT attname::text COLLATE "default" FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (conkey))
            FROM pgguard.journal_net_of(relation)
        ) END;
    END IF;
    IF obstacle IS NULL AND EXISTS (SELECT FROM pg_constraint WHERE conrelid = relation AND contype = 't') THEN
        -- One that judges the data passes what was there before. One that judges the change may not.
        SELECT format('the constraint trigger %I on %s', name, relation::regclass) INTO obstacle
        FROM pgguard.undo_hooks(relation)
        WHERE purpose = 'constraint' AND events & inverse <> 0 AND (
            targets <> '{}'
            OR reads = '{}' AND code ~* '\m(raise|assert)\M' AND (has_condition OR code ~* '\mold\M' OR code !~* '\mnew\M')
            OR inverse & 16 <> 0 AND code ~* $$\m(old\.\w+\s*([<>]=?)\s*new|new\.\w+\s*([<>]=?)\s*old|old\.\w+\s*=\s*(and|then))\M$$
        );
    END IF;
    RETURN obstacle;
END $function$;
