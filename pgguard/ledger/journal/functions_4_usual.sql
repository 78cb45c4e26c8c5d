-- pgguard.journal_sum_up() for the usual transaction, at a fraction of its cost: a few rows that
-- need no netting, in watched tables only, and no lock that casts doubt. Null for any other. It
-- names no changed column, and counts an update of a key as an update.
--
-- What Postgres spends here goes on starting each expression and plan node, so there are few.
CREATE OR REPLACE FUNCTION pgguard.journal_sum_up_simply(me xid8, receipt jsonb) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    -- Each row's relation and action, such as '16402u'. Null for one that is huge, or as it was.
    changes constant text[] := ARRAY(
        SELECT relation::text || CASE
            WHEN octet_length(before) > 1000000 OR octet_length(after) > 1000000 THEN NULL
            WHEN before IS NULL THEN 'i' WHEN after IS NULL THEN 'd' WHEN before <> after THEN 'u'
        END
        FROM pgguard.journal_rows WHERE began = transaction_timestamp() AND xid = me LIMIT 101
    );
    is_usual boolean;
    reported text;
    stored text;
    row_count bigint;
BEGIN
    IF cardinality(changes) NOT BETWEEN 1 AND 100 OR array_position(changes, NULL) IS NOT NULL THEN
        RETURN NULL;
    END IF;
    SELECT bool_and(coalesce(usual AND (u = 0 AND i * d = 0 OR i + u + d = 1), false)), sum(i + u + d),
        string_agg(format(
            '{"oid":%s,"name":%s,"net":[%s,%s,%s],"gross":[%3$s,%4$s,%5$s],"columns":[],"watched":true,'
            '"altered":false,"silenced":false,"counted":true,"netted":false}', oid, name, i, u, d), ','),
        string_agg(CASE WHEN i + u + d > 0 THEN format(
            '"%s":{"name":%s,"net":[%s,%s,%s],"altered":false,%s}', oid, name, i, u, d, (
                SELECT format('"columns":%s,"types":%s,"numbers":%s,"key":%s',
                    columns, types, to_json(numbers), to_json(ARRAY(
                        SELECT array_position(numbers, unnest(indkey[0:indnkeyatts - 1]))
                        FROM pg_index WHERE indrelid = t.oid AND indisprimary)))
                FROM (
                    SELECT json_agg(attname), json_agg(format_type(atttypid, atttypmod)), array_agg(attnum)
                    FROM (
                        SELECT attname, atttypid, atttypmod, attnum FROM pg_attribute
                        WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
                    ) AS ordered
                ) AS a (columns, types, numbers)
            )) END, ',')
    INTO is_usual, row_count, reported, stored
    FROM (
        SELECT c.oid, to_json(c.oid::regclass::text) AS name,
            mode = 'RowExclusiveLock' AND ARRAY(SELECT * FROM pgguard.journal_triggers(c.oid)) = '{true}' AS usual,
            cardinality(array_positions(changes, c.oid::text || 'i')) AS i,
            cardinality(array_positions(changes, c.oid::text || 'u')) AS u,
            cardinality(array_positions(changes, c.oid::text || 'd')) AS d
        FROM pg_lock_status() AS l LEFT JOIN LATERAL (
            SELECT oid, relkind, relpersistence, relnamespace FROM pg_class WHERE oid = l.relation OFFSET 0
        ) AS c ON true
        WHERE pid = pg_backend_pid() AND (
            relation >= 16384 AND mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'AccessExclusiveLock')
            OR classid = pgguard.journal_gap()
        ) AND (
            mode <> 'RowExclusiveLock' OR c.oid IS NULL
            OR relkind IN ('r', 'f') AND relpersistence <> 't' AND relnamespace <> 'pgguard'::regnamespace
        )
        OFFSET 0
    ) AS t;
    IF is_usual THEN
        INSERT INTO pgguard.journal_transactions VALUES (
            pgguard.holder(me), transaction_timestamp(), me, clock_timestamp(), receipt ->> 'id',
            session_user, pgguard.journal_origin(), concat('{', stored, '}')::json, row_count, NULL,
            receipt || jsonb_build_object('transaction_id', me::text, 'undoable', true, 'why_not', NULL)
        ) ON CONFLICT DO NOTHING
        RETURNING format('{"recording":true,"xid":"%s","stored":true,"why_not":null,"tables":[%s]}', me, reported)
        INTO reported;
        RETURN reported;
    END IF;
    RETURN NULL;
END $$;
