-- What the catalogs and the lock manager say about the tables that this transaction wrote.

-- Changes with a dump and restore, after which tables and columns are known by name alone. It is
-- called immutable so that a connection reads the control file once.
CREATE OR REPLACE FUNCTION pgguard.journal_origin() RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN concat((pg_control_system()).system_identifier, ':', 'pgguard.journal_rows'::regclass::oid);
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_hash(value text) RETURNS text
LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(value, 'UTF8')), 'hex'), 20);

-- One row: the columns of the primary key, in the table's order.
CREATE OR REPLACE FUNCTION pgguard.journal_key_names(relation oid) RETURNS SETOF name[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT attname FROM pg_attribute WHERE attrelid = relation AND attnum = ANY ((
            SELECT indkey[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = relation AND indisprimary
        )::int2[]) ORDER BY attnum
    )
$$;

-- The shape that a recorder was made for: see functions_recorders.sql.
CREATE OR REPLACE FUNCTION pgguard.journal_shape_in(recorder oid) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT substr(split_part(prosrc, E'\n', 1), 4)::jsonb FROM pg_proc WHERE oid = recorder);

-- A recorder blanks nothing if it knows no key, or cannot find a column of it.
CREATE OR REPLACE FUNCTION pgguard.journal_keeps_whole(recorder oid, relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT count(*) = 0 OR count(attname) < count(*)
        FROM jsonb_array_elements_text(pgguard.journal_shape_in(recorder) -> 'key') AS name
        LEFT JOIN pg_attribute ON attrelid = relation AND attname = name::name
    );
END $$;

-- For each of a table's triggers that record, whether it misses no row, and leaves images that can
-- be paired by today's primary key. It needs search_path = pg_catalog and quote_all_identifiers = off.
CREATE OR REPLACE FUNCTION pgguard.journal_triggers(relation oid)
RETURNS TABLE (sound boolean) LANGUAGE sql STABLE AS $$
    -- Any state but ENABLE ALWAYS is silenced by some value of session_replication_role.
    SELECT tgenabled = 'A' AND tgtype = 29 AND tgconstraint = 0 AND cardinality(tgattr::int2[]) = 0
        -- pg_get_expr() fails on a condition that names a column.
        AND CASE WHEN strpos(tgqual::text, '{VAR') = 0 THEN
            pg_get_expr(tgqual, 0) = '(current_setting(''pgguard.journal''::text, true) IS NOT NULL)'
        ELSE false END
        AND (
            substr(tgfoid::regproc::text, 24, 20)
                = (SELECT pgguard.journal_hash(key::text) FROM pgguard.journal_key_names(relation) AS key)
            OR pgguard.journal_keeps_whole(tgfoid, relation)
        )
    FROM pg_trigger
    WHERE tgrelid = relation AND tgfoid >= 16384 AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
$$;

CREATE OR REPLACE FUNCTION pgguard.journal_trigger(relation oid)
RETURNS TABLE (present boolean, working boolean) LANGUAGE sql STABLE AS $$
    SELECT count(*) > 0, count(*) = 1 AND bool_and(sound) IS TRUE FROM pgguard.journal_triggers(relation)
$$;

-- Above READ COMMITTED, queries see the catalogs as they were when the transaction began. True if
-- another has since committed a change to the table's columns, key or triggers.
CREATE OR REPLACE FUNCTION pgguard.journal_is_stale(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT xmax FROM pg_class WHERE oid = relation
            UNION ALL SELECT xmax FROM pg_attribute WHERE attrelid = relation
            UNION ALL SELECT xmax FROM pg_index WHERE indrelid = relation AND indisprimary
            UNION ALL SELECT xmax FROM pg_trigger WHERE tgrelid = relation
        ) AS versions (replaced_by)
        WHERE CASE WHEN replaced_by <> '0' THEN
            pg_xact_status((me::text::bigint + age(me::xid) - age(replaced_by))::text::xid8) = 'committed'
        END
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_base_type(type oid) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT CASE typtype WHEN 'd' THEN pgguard.journal_base_type(typbasetype) ELSE oid END
        FROM pg_type WHERE oid = type
    );
END $$;

-- Each lasting table that this transaction has locked for writing, and each other relation that it
-- has locked strongly enough to alter. `kind` is null for one that it has dropped. `counted` is false
-- only if surely no row changed, since Postgres's counters also hold earlier transactions.
CREATE OR REPLACE FUNCTION pgguard.journal_tables() RETURNS TABLE (
    oid oid, name text, kind "char", watched boolean, altered boolean, silenced boolean,
    counted boolean, columns text[], key int[], hidden int[], attributes text[], key_numbers int2[]
) LANGUAGE sql STABLE AS $$
    SELECT held.oid, held.oid::regclass::text, c.relkind,
        (SELECT working FROM pgguard.journal_trigger(held.oid)),
        held.strongly OR c.oid IS NULL
            OR NOT pgguard.reads_committed() AND pgguard.journal_is_stale(held.oid),
        held.silenced,
        c.relkind = 'f' OR NOT current_setting('track_counts')::boolean
            OR pg_stat_get_xact_tuples_inserted(held.oid) + pg_stat_get_xact_tuples_updated(held.oid)
                + pg_stat_get_xact_tuples_deleted(held.oid) > 0,
        a.columns, ARRAY(SELECT array_position(a.numbers, unnest(k.numbers))),
        CASE
            WHEN NOT c.relrowsecurity
                AND has_table_privilege(pgguard.journal_caller(), c.oid, 'SELECT')
                AND has_schema_privilege(pgguard.journal_caller(), c.relnamespace, 'USAGE')
            THEN '{}' ELSE pgguard.journal_hidden(held.oid, a.columns)
        END,
        a.attributes, coalesce(k.numbers, '{}')
    FROM (
        SELECT coalesce(relation, objid) AS oid,
            bool_or(mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock')) AS strongly,
            bool_or(locktype = 'advisory') AS silenced
        FROM pg_locks
        WHERE pid = pg_backend_pid() AND (
            locktype = 'relation' AND relation >= 16384
                AND mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'AccessExclusiveLock')
            OR locktype = 'advisory' AND classid = pgguard.journal_gap() AND objsubid = 2
        )
        GROUP BY 1
    ) AS held
    -- OFFSET keeps this a lookup, whatever the size of the schema.
    LEFT JOIN LATERAL (
        SELECT oid, relkind, relpersistence, relnamespace, relrowsecurity
        FROM pg_class WHERE oid = held.oid OFFSET 0
    ) AS c ON true
    CROSS JOIN LATERAL (
        SELECT coalesce(array_agg(attname::text), '{}') AS columns,
            coalesce(array_agg(attnum), '{}') AS numbers,
            coalesce(array_agg(ARRAY[attname::text, format_type(atttypid, atttypmod), attnum::text]), '{}')
                AS attributes
        FROM (
            SELECT attname, atttypid, atttypmod, attnum FROM pg_attribute
            WHERE attrelid = held.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
        ) AS ordered
    ) AS a
    LEFT JOIN LATERAL (
        SELECT indkey[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = held.oid AND indisprimary OFFSET 0
    ) AS k (numbers) ON true
    WHERE c.oid IS NULL OR c.relpersistence <> 't' AND c.relnamespace <> 'pgguard'::regnamespace
        AND (c.relkind IN ('r', 'f') OR held.strongly AND c.relkind <> 't')
$$;

-- Their layouts by oid, as pgguard.journal_net() and pgguard.journal_sample_of() take them.
CREATE OR REPLACE FUNCTION pgguard.journal_layouts(trusted boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(oid, jsonb_build_object(
            'name', name, 'columns', columns, 'key', key, 'hidden', hidden)), '{}')
        FROM pgguard.journal_tables() WHERE watched AND (trusted OR NOT altered)
    );
END $$;
