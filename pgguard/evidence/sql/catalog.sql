-- A picture of the relations that this transaction has locked strongly enough to alter them, but for
-- the oids in the argument, and of the schemas that have been dropped or renamed.
--
-- Queries see the catalog as of their snapshot, while locks and functions show the present. So from
-- a cursor that was declared ahead of a statement, this gives what the statement found.
WITH locks AS (
    SELECT relation, classid, objid, mode FROM pg_lock_status()
    WHERE pid = pg_backend_pid()
        AND mode = ANY ('{ShareUpdateExclusiveLock,ShareRowExclusiveLock,AccessExclusiveLock}')
), locked AS (
    SELECT relation AS oid, bool_or(mode <> 'ShareUpdateExclusiveLock') AS strongly,
        bool_or(mode = 'AccessExclusiveLock') AS exclusively
    FROM locks WHERE relation >= 16384 AND relation <> ALL (:'argument'::oid[]) GROUP BY relation
), classes AS (
    SELECT c.*, relpersistence <> 't' AND relkind = ANY ('{r,p,f,c,m}') AS holds_data,
        -- Nothing rewrites the row of a system column, so it tells who made the table.
        coalesce((SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum = -1 LIMIT 1), version)
            AS creator
    FROM locked, LATERAL (SELECT xmin AS version, * FROM pg_class WHERE oid = locked.oid OFFSET 0) AS c
), columns AS (
    SELECT a.* FROM classes, LATERAL (
        SELECT xmin AS version, attrelid, attnum, attname, attisdropped, atttypid, atttypmod,
            concat(attname, attnotnull, atthasdef, atthasmissing) AS traits
        FROM pg_attribute WHERE attrelid = classes.oid AND attnum > 0 OFFSET 0
    ) AS a
    WHERE holds_data
), schemas AS (
    SELECT xmin AS version, oid, nspname,
        (pg_identify_object_as_address('pg_namespace'::regclass, oid, 0)).object_names[1] AS now
    FROM pg_namespace WHERE xmax <> '0'
)
SELECT json_build_object(
    'created', pg_stat_get_xact_tuples_inserted('pg_class'::regclass),
    'last_schema', (SELECT max(oid)::int8 FROM pg_namespace),
    'locked', ARRAY(
        SELECT json_build_array(
            oid::int8, strongly, exclusively,
            (pg_identify_object('pg_class'::regclass, oid, 0)).identity IS NULL)
        FROM locked),
    'relations', ARRAY(
        SELECT json_build_object(
            'oid', c.oid::int8, 'schema', n.nspname, 'bare_name', relname,
            'name', format('%I.%I', n.nspname, relname), 'kind', relkind,
            'is_temporary', relpersistence = 't', 'version', version, 'creator', creator,
            'file', relfilenode::int8, 'tablespace', reltablespace::int8, 'last_column', relnatts,
            'had_rows', reltuples > 0 OR pg_stat_get_live_tuples(c.oid) > 0,
            'rows', coalesce(nullif(pg_stat_get_live_tuples(c.oid), 0), reltuples::int8),
            'protections', CASE WHEN NOT holds_data THEN '{}' ELSE array_remove(ARRAY[
                CASE WHEN relrowsecurity THEN 'disable row security on' END,
                CASE WHEN relrowsecurity AND relforcerowsecurity THEN 'stop forcing row security on' END,
                (SELECT 'stop the journal of' FROM pg_trigger JOIN pg_proc AS p ON p.oid = tgfoid
                    WHERE tgrelid = c.oid AND tgenabled = 'A' AND starts_with(proname, 'journal_record')
                        AND pronamespace = to_regnamespace('pgguard') LIMIT 1)
            ], NULL) || ARRAY(
                SELECT format('drop the restrictive policy %I on', polname) FROM pg_policy
                WHERE polrelid = c.oid AND NOT polpermissive AND relrowsecurity) END,
            'family', CASE WHEN NOT holds_data THEN '{}' ELSE ARRAY(
                WITH RECURSIVE lineage (oid) AS (
                    SELECT c.oid
                    UNION
                    SELECT inhparent FROM lineage,
                        LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = lineage.oid OFFSET 0) AS parent
                )
                SELECT (
                    SELECT json_build_array((SELECT nspname FROM pg_namespace WHERE oid = relnamespace LIMIT 1), relname)
                    FROM pg_class WHERE oid = lineage.oid LIMIT 1)
                FROM lineage) END)
        FROM classes AS c,
            LATERAL (SELECT nspname FROM pg_namespace WHERE oid = relnamespace LIMIT 1) AS n),
    'columns', ARRAY(
        SELECT json_build_array(
            attrelid::int8, attnum, attname, quote_ident(attname), attisdropped, atttypid::int8, atttypmod,
            version, traits)
        FROM columns),
    'schemas', ARRAY(
        SELECT json_build_array(oid::int8, nspname, quote_ident(nspname), now, version) FROM schemas
        WHERE now <> nspname OR now IS NULL
            AND oid IN (SELECT objid FROM locks WHERE classid = 'pg_namespace'::regclass)),
    -- Which of those versions are this transaction's: any other that it can see has committed.
    'own', ARRAY(
        SELECT version::text
        FROM (
            SELECT version FROM classes UNION SELECT creator FROM classes
            UNION SELECT version FROM columns UNION SELECT version FROM schemas
        ) AS versions, pg_snapshot_xmax(pg_current_snapshot()) AS horizon
        WHERE CASE
            WHEN age(version) NOT BETWEEN -100000000 AND 0 THEN false
            WHEN age(version) <= age(horizon::xid) THEN true
            ELSE pg_xact_status((horizon::text::int8 + age(horizon::xid) - age(version))::text::xid8)
                = 'in progress'
        END)
)
