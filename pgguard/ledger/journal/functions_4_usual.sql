-- pgguard.journal_sum_up() for the usual transaction, at a fraction of its cost: a few rows that
-- need no netting, in watched tables only, and no lock that casts doubt. Null for any other. It
-- names no changed column, and counts an update of a key as an update.
--
-- What Postgres spends here goes on starting each expression and plan node, so there are few.
CREATE OR REPLACE FUNCTION pgguard.journal_sum_up_simply(me xid8, receipt jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    -- Each row's relation times 4, plus 1, 2 or 3 for its action. Null if it is huge, or as it was.
    changes constant int8[] := ARRAY(
        SELECT relation::int8 * 4 + CASE
            WHEN octet_length(before) > 1000000 OR octet_length(after) > 1000000 THEN NULL
            WHEN before IS NULL THEN 1 WHEN after IS NULL THEN 3 WHEN before <> after THEN 2
        END
        FROM pgguard.journal_rows WHERE began = transaction_timestamp() AND xid = me LIMIT 101
    );
    locked oid[];  -- null for a lock that casts doubt
    entries text[];  -- of the record's `tables`: empty for a table with no rows, null for an unusual one
    stored text;
BEGIN
    IF cardinality(changes) NOT BETWEEN 1 AND 100 OR array_position(changes, NULL) IS NOT NULL THEN
        RETURN NULL;
    END IF;
    locked := ARRAY(
        SELECT CASE WHEN mode = 'RowExclusiveLock' THEN relation END FROM pg_lock_status()
        WHERE pid = pg_backend_pid() AND (
            relation >= 16384 AND mode = ANY ('{RowExclusiveLock,ShareRowExclusiveLock,AccessExclusiveLock}')
            OR classid = pgguard.journal_gap())
    );
    entries := ARRAY(
        SELECT CASE
            WHEN relpersistence = 't' THEN CASE WHEN i + u + d = 0 THEN '' END
            WHEN ARRAY(SELECT * FROM pgguard.journal_triggers(oid)) <> '{true}' THEN NULL
            WHEN i + u + d = 0 THEN ''
            WHEN u = 0 AND i * d = 0 OR i + u + d = 1 THEN concat(
                '"', oid, '":{"name":', to_json(oid::regclass::text),
                ',"net":[', i, ',', u, ',', d, '],"altered":false,"attributes":', to_json(ARRAY(
                    SELECT ARRAY[attname::text, format_type(atttypid, atttypmod), attnum::text] FROM pg_attribute
                    WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
                )),
                ',"key":[', (
                    SELECT array_to_string(indkey[0:indnkeyatts - 1], ',') FROM pg_index
                    WHERE indrelid = t.oid AND indisprimary
                ), ']}')
        END
        FROM (
            SELECT oid, relpersistence,
                cardinality(array_positions(changes, oid::int8 * 4 + 1)) AS i,
                cardinality(array_positions(changes, oid::int8 * 4 + 2)) AS u,
                cardinality(array_positions(changes, oid::int8 * 4 + 3)) AS d
            FROM pg_class
            WHERE oid = ANY (locked) AND relkind = ANY ('{r,f}') AND relnamespace <> 'pgguard'::regnamespace
            OFFSET 0
        ) AS t
    );
    IF array_position(locked, NULL) IS NOT NULL OR array_position(entries, NULL) IS NOT NULL THEN
        RETURN NULL;
    END IF;
    stored := concat('{', array_to_string(array_remove(entries, ''), ','), '}');
    INSERT INTO pgguard.journal_transactions VALUES (
        pgguard.holder(me), transaction_timestamp(), me, clock_timestamp(), receipt ->> 'id',
        session_user, pgguard.journal_origin(), stored, cardinality(changes), NULL,
        receipt || jsonb_build_object('transaction_id', me::text, 'undoable', true, 'why_not', NULL)
    ) ON CONFLICT DO NOTHING;
    RETURN CASE WHEN FOUND THEN concat('{"xid":"', me, '","usual":', stored, '}') END;
END $$;
