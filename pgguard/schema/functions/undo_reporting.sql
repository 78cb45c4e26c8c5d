-- What an undo tells its caller. It shows only the values that the caller could select.

CREATE OR REPLACE FUNCTION pgguard.undo_names(of_part int, places int[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT name FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND place = ANY (places) ORDER BY place);
END $$;

-- Pairs of a column's name and its value, in the table's order.
CREATE OR REPLACE FUNCTION pgguard.undo_shown(of_part int, fields text[], places int[]) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT jsonb_agg(ARRAY[c.name, CASE WHEN length(value) > 80 THEN left(value, 80) || '...' ELSE value END] ORDER BY place)
        FROM pg_temp.pgguard_undo_columns AS c JOIN pg_temp.pgguard_undo_parts USING (part), pgguard.journal_value(fields[place]) AS value
        WHERE part = of_part AND place = ANY (places) AND place <> ALL (hidden)
    );
END $$;

-- The newest work in force that has changed a row since, in one of these places if there are any.
CREATE OR REPLACE FUNCTION pgguard.undo_later_work(
    work pgguard.journal_transactions, of_relation oid, of_key bigint, since timestamptz, places int[]
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object('id', t.holder, 'receipt_id', t.receipt_id, 'role', t.login, 'at', t.recorded_at)
        FROM pgguard.journal_rows AS r
        JOIN pgguard.journal_transactions AS t ON t.holder = concat(r.xid, '@', extract(epoch FROM r.began))
        WHERE r.relation = of_relation AND r.row_key = of_key AND r.changed_at > since AND t.holder <> work.holder
            AND t.undone_by IS NULL AND (pgguard.journal_differences(r.before, r.after) && places) IS NOT FALSE
            AND NOT EXISTS (  -- an undo of later work has only put things back
                SELECT FROM pgguard.journal_transactions AS u
                WHERE u.holder = ANY (t.undoes) AND u.recorded_at >= work.recorded_at)
        ORDER BY r.changed_at DESC LIMIT 1
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_conflicts(of_step int, work pgguard.journal_transactions, most int)
RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT (r.conflict - 'places') || jsonb_build_object(
        'table', p.name, 'columns', pgguard.undo_names(p.part, c.places),
        'can_keep', c.places <> '{}' AND p.key <> '{}' AND NOT c.places && p.key
            AND pgguard.undo_deriver(of_step, p.part, c.places) IS NULL
    ) || CASE WHEN r.number IS NULL OR (r.conflict -> 'among')::bigint > 1 THEN '{}' ELSE jsonb_build_object(
        'key', pgguard.undo_shown(p.part, coalesce(r.after, r.before), coalesce(nullif(p.key, '{}'), '{1,2,3}')),
        'now', pgguard.undo_shown(p.part, r.now, CASE
            WHEN c.places <> '{}' THEN c.places
            WHEN r.action = 'revert' AND p.writer IS NULL THEN r.places
            ELSE ARRAY(SELECT unnest(pgguard.undo_writable(p.part, true)) EXCEPT SELECT unnest(p.key) ORDER BY 1 LIMIT 8)
        END),
        'later', CASE WHEN r.conflict ? 'among' THEN pgguard.undo_later_neighbour(p.part, work, r.before, r.after, r.conflict ->> 'kind')
        ELSE pgguard.undo_later_work(
            work, p.relation, pgguard.undo_row_key(coalesce(r.after, r.before), p.key), r.changed_at,
            CASE WHEN r.conflict ->> 'kind' = 'changed' THEN c.places END) END
    ) END
    FROM (
        SELECT part, NULL::bigint AS number, conflict, NULL AS action, NULL::text[] AS before, NULL::text[] AS after,
            NULL::text[] AS now, NULL::int[] AS places, NULL::timestamptz AS changed_at
        FROM pg_temp.pgguard_undo_parts WHERE step = of_step AND conflict IS NOT NULL
        UNION ALL
        SELECT part, number, conflict, action, before, after, now, places, changed_at FROM pg_temp.pgguard_undo_rows
        WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND conflict IS NOT NULL
        ORDER BY 1, 2 DESC LIMIT most
    ) AS r
    JOIN pg_temp.pgguard_undo_parts AS p USING (part),
    LATERAL (SELECT ARRAY(SELECT jsonb_array_elements(r.conflict -> 'places')::int)) AS c (places)
    ORDER BY part, number DESC;
END $$;

-- The later work on another row that stands in this one's way: it took a unique value, removed the
-- parent or added a child. Only the newest journal rows of the other table are searched.
CREATE OR REPLACE FUNCTION pgguard.undo_later_neighbour(
    of_part int, work pgguard.journal_transactions, was text[], became text[], kind text
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    most constant int := 2000;
    own constant oid := (SELECT relation FROM pg_temp.pgguard_undo_parts WHERE part = of_part);
BEGIN
    RETURN (
        SELECT pgguard.undo_later_work(work, other, j.row_key, j.changed_at - interval '1 microsecond', NULL)
        FROM (
            SELECT own, indkey[0:indnkeyatts - 1], indkey[0:indnkeyatts - 1] FROM pg_index
            WHERE kind = 'key_taken' AND indrelid = own AND indisunique AND indexprs IS NULL
            UNION ALL SELECT confrelid, conkey, confkey FROM pg_constraint WHERE kind = 'gone' AND conrelid = own AND contype = 'f'
            UNION ALL SELECT conrelid, confkey, conkey FROM pg_constraint WHERE kind = 'dependants' AND confrelid = own
        ) AS links (other, own_numbers, other_numbers),
        pgguard.undo_pick(CASE kind WHEN 'dependants' THEN became ELSE was END, pgguard.undo_places(of_part, own, own_numbers)) AS wanted,
        LATERAL (
            SELECT ARRAY(
                SELECT (SELECT count(*)::int FROM pg_attribute WHERE attrelid = other AND attnum BETWEEN 1 AND number AND NOT attisdropped)
                FROM unnest(other_numbers) AS number) OFFSET 0
        ) AS theirs (places),
        LATERAL (
            SELECT * FROM pgguard.journal_rows WHERE began > work.began AND relation = other ORDER BY began DESC LIMIT most
        ) AS j
        WHERE '' <> ALL (wanted) AND wanted = pgguard.undo_pick(
            pgguard.journal_fields(CASE kind WHEN 'gone' THEN j.before ELSE j.after END), theirs.places)
        ORDER BY j.changed_at DESC LIMIT 1
    );
END $$;

-- For each table and fate: the rows to restore, revert and remove, the columns reverted, and those kept.
CREATE OR REPLACE FUNCTION pgguard.undo_tally(of_step int) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH shapes AS (
            SELECT part, fate, action, places, kept, count(*) AS rows, count(conflict) AS conflicts FROM pg_temp.pgguard_undo_rows
            WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND fate IS DISTINCT FROM 'idle' GROUP BY 1, 2, 3, 4, 5
        )
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'table', name, 'fate', fate, 'action', action, 'rows', rows, 'conflicts', conflicts,
            'columns', pgguard.undo_names(part, places), 'kept', pgguard.undo_names(part, kept)
        ) ORDER BY name, places), '[]')
        FROM shapes JOIN pg_temp.pgguard_undo_parts USING (part)
    );
END $$;
