-- What the catalogs say about the tables that are watched.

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

-- The shape that a recorder was made for: see journal_recorders.sql.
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

-- Whether a table's primary key is not the one that its recorder would pair rows by.
CREATE OR REPLACE FUNCTION pgguard.journal_has_new_key(recorder oid, relation oid) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT substr(recorder::regproc::text, 24, 20) <> pgguard.journal_hash(key::text)
        AND (key <> '{}' OR NOT pgguard.journal_keeps_whole(recorder, relation))
    FROM pgguard.journal_key_names(relation) AS key
$$;

-- Whether the clone of a parent's trigger leaves a partition's rows to another trigger, or to none.
CREATE OR REPLACE FUNCTION pgguard.journal_stands_by(relation oid, clone name) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid = relation AND (tgparentid = 0 OR tgname < clone) AND tgenabled = 'A'
            AND tgfoid >= 16384 AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
    ) OR (SELECT relkind = 'f' FROM pg_class WHERE oid = relation);
END $$;

-- For each of a table's triggers that record, whether it misses no row, and leaves images that can
-- be paired by today's primary key. It needs search_path = pg_catalog and quote_all_identifiers = off.
-- Its condition is costly to read, and need not be if it `missed_none` of this transaction's rows.
CREATE OR REPLACE FUNCTION pgguard.journal_triggers(relation oid, missed_none boolean DEFAULT false)
RETURNS TABLE (sound boolean) LANGUAGE sql STABLE AS $$
    -- Any state but ENABLE ALWAYS is silenced by some value of session_replication_role.
    SELECT tgenabled = 'A' AND tgtype = 29 AND tgconstraint = 0 AND cardinality(tgattr::int2[]) = 0
        -- pg_get_expr() fails on a condition that names a column.
        AND CASE WHEN missed_none THEN true WHEN strpos(tgqual::text, '{VAR') = 0 THEN
            pg_get_expr(tgqual, 0) = '(current_setting(''pgguard.journal''::text, true) IS NOT NULL)'
        ELSE false END
        AND (
            substr(tgfoid::regproc::text, 24, 20)
                = (SELECT pgguard.journal_hash(key::text) FROM pgguard.journal_key_names(relation) AS key)
            OR pgguard.journal_keeps_whole(tgfoid, relation)
        )
    FROM pg_trigger
    WHERE tgrelid = relation AND tgfoid >= 16384 AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
        AND (tgparentid = 0 OR tgenabled <> 'D' AND NOT pgguard.journal_stands_by(relation, tgname))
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
