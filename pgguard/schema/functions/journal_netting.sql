-- What a transaction's recorded rows come to. Triggers do not fire in the order of the changes, so
-- nothing here depends on order: for each key and column, a value counts -1 as a before and +1 as
-- an after. A field that the recorder blanked is in both, and cancels.

-- One key's images, each with its count, as one before and after. Both are null if nothing remains.
CREATE OR REPLACE FUNCTION pgguard.journal_merge(images text[], gains bigint[], key jsonb, OUT pair text[])
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    SELECT ARRAY[
        CASE WHEN count(was) > 0 THEN '(' || string_agg(coalesce(was, kept), ',' ORDER BY place) || ')' END,
        CASE WHEN count(became) > 0 THEN '(' || string_agg(coalesce(became, kept), ',' ORDER BY place) || ')' END
    ] INTO pair
    FROM (
        SELECT place, min(field) FILTER (WHERE gain < 0) AS was, min(field) FILTER (WHERE gain > 0) AS became,
            CASE WHEN key @> to_jsonb(place) THEN min(field) ELSE '' END AS kept
        FROM (
            SELECT place, field COLLATE "C", sum(gain) AS gain
            FROM unnest(images, gains) AS i (image, gain),
                unnest(pgguard.journal_fields(image)) WITH ORDINALITY AS f (field, place)
            GROUP BY 1, 2
        ) AS counted
        GROUP BY place
    ) AS fields;
END $$;

-- The net changes. `tables` gives each oid's key. Inserts and deletes are whole, and an update has
-- at least its key and what changed. With no key, or where that changed, an update is a delete and
-- an insert. `changed_at` is the last time at which the row left or took one of its lasting images.
CREATE OR REPLACE FUNCTION pgguard.journal_net_with_times(began timestamptz, xid xid8, tables jsonb)
RETURNS TABLE (relation oid, before text, after text, times bigint, changed_at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT relation, pair[1], pair[2], times, changed_at
    FROM (
        SELECT relation, changed_at, CASE WHEN is_plain THEN abs(gains[1]) ELSE 1 END AS times,
            CASE WHEN is_plain
                THEN ARRAY[images[array_position(signs, -1)], images[array_position(signs, 1)]]
                ELSE pgguard.journal_merge(images, gains, tables #> ARRAY[relation::text, 'key'])
            END AS pair
        FROM (
            SELECT relation, array_agg(image) AS images, array_agg(gain) AS gains,
                array_agg(sign(gain)::int) AS signs, max(changed_at) AS changed_at,
                count(*) = 1 OR count(*) = 2 AND sum(gain) = 0 AND max(gain) = 1 AS is_plain
            FROM (
                SELECT relation, image, sum(sign) AS gain, max(changed_at) AS changed_at
                FROM pgguard.journal_rows_of($1, $2), LATERAL (VALUES (before, -1), (after, 1)) AS v (image, sign)
                WHERE image IS NOT NULL
                GROUP BY relation, image HAVING sum(sign) <> 0
            ) AS remaining
            GROUP BY relation, pgguard.journal_key(image, tables #> ARRAY[relation::text, 'key'])
        ) AS keys
        OFFSET 0
    ) AS changes
    WHERE coalesce(pair[1], pair[2]) IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION pgguard.journal_net(began timestamptz, xid xid8, tables jsonb)
RETURNS TABLE (relation oid, before text, after text, times bigint) LANGUAGE sql STABLE AS $$
    SELECT relation, before, after, times FROM pgguard.journal_net_with_times($1, $2, $3)
$$;

-- A table's columns as they are today, and the positions of its primary key among them.
CREATE OR REPLACE FUNCTION pgguard.journal_layout(relation oid, OUT columns text[], OUT key jsonb)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    columns := ARRAY(
        SELECT attname FROM pg_attribute
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum
    );
    key := to_jsonb(ARRAY(
        SELECT array_position(columns, name::text COLLATE "default")
        FROM pgguard.journal_key_names(relation) AS names, unnest(names) AS name
    ));
END $$;

-- What this transaction has done to one table: the net rows inserted, updated and deleted, and the
-- columns that the updates changed. An update of the key, or in a table with none, is an update.
-- Where a column is hidden from the caller, netting would tell whether a guess at it was right, so
-- the counts are gross and no column is named.
CREATE OR REPLACE FUNCTION pgguard.journal_net_of(relation oid, OUT counts bigint[], OUT columns text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
    layout constant record := pgguard.journal_layout(relation);
    wanted constant oid := relation;
BEGIN
    SELECT ARRAY[
        count(*) - count(before), count(before) + count(after) - count(*), count(*) - count(after)
    ], '{}' INTO counts, columns
    FROM pgguard.journal_rows_of(transaction_timestamp(), me) AS r WHERE r.relation = wanted;
    IF counts[2] = 0 AND least(counts[1], counts[3]) = 0
        OR pgguard.journal_hidden(relation, layout.columns) <> '{}'
    THEN
        RETURN;
    END IF;

    WITH net AS (
        SELECT before, after, times, pgguard.journal_differences(before, after) AS changed
        FROM pgguard.journal_net(
            transaction_timestamp(), me, jsonb_build_object(wanted, jsonb_build_object('key', layout.key))
        ) AS n
        WHERE n.relation = wanted
    ), moves AS (
        SELECT old_key, new_key, pgguard.journal_differences(before, after) AS changed
        FROM pgguard.journal_rows_of(transaction_timestamp(), me) AS r,
            pgguard.journal_key(before, layout.key) AS old_key, pgguard.journal_key(after, layout.key) AS new_key
        WHERE r.relation = wanted AND row_key IS NULL AND before <> after AND old_key <> new_key
    ), ends AS (
        -- The net deletes at which a move began, and the net inserts at which one ended.
        SELECT is_insert, least(sum(times), sum(moved)) AS times
        FROM (
            SELECT before IS NULL, pgguard.journal_key(coalesce(before, after), layout.key), times, 0
            FROM net WHERE changed IS NULL AND EXISTS (SELECT FROM moves)
            UNION ALL SELECT false, old_key, 0, 1 FROM moves
            UNION ALL SELECT true, new_key, 0, 1 FROM moves
        ) AS each (is_insert, key, times, moved)
        GROUP BY is_insert, key
    ), paired (times) AS (
        SELECT coalesce(least(sum(times) FILTER (WHERE is_insert), sum(times) FILTER (WHERE NOT is_insert)), 0)
        FROM ends
    )
    SELECT ARRAY[inserted - paired.times, updated + paired.times, deleted - paired.times], ARRAY(
        SELECT layout.columns[place] FROM (
            SELECT unnest(changed) FROM net UNION SELECT unnest(changed) FROM moves WHERE paired.times > 0
        ) AS places (place) ORDER BY place
    ) INTO counts, columns
    FROM paired, (
        SELECT coalesce(sum(times) FILTER (WHERE before IS NULL), 0), count(changed),
            coalesce(sum(times) FILTER (WHERE after IS NULL), 0)
        FROM net
    ) AS totals (inserted, updated, deleted);
END $$;
