-- Finding the journal's records, and marking them as undone. The undo itself is in undo.sql.

CREATE OR REPLACE FUNCTION pgguard.journal_admit() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Here current_user is the ledger's owner.
    IF pgguard.is_restoring() OR NOT (pg_has_role(session_user, current_user, 'MEMBER') OR pgguard.is_approver()) THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'the role %I may not read the journal or undo: `pgguard approvers add` lets it', session_user);
    END IF;
END $$;

-- A record's tables, each with its `columns`, `types` and `key` (as positions), and with what it is
-- today: `relation`, and for each column its name `now`. Both are null for what has been dropped.
CREATE OR REPLACE FUNCTION pgguard.journal_today(work pgguard.journal_transactions) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    restored constant boolean := work.origin <> pgguard.journal_origin();
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(t.key, (t.value - 'attributes') || jsonb_build_object(
            'columns', jsonb_path_query_array(t.value, '$.attributes[*][0]'),
            'types', jsonb_path_query_array(t.value, '$.attributes[*][1]'),
            'key', ARRAY(
                SELECT array_position(a.numbers, part::int)
                FROM jsonb_array_elements(t.value -> 'key') WITH ORDINALITY AS k (part, place) ORDER BY place
            ),
            'relation', c.oid::bigint, 'now', a.names, 'hidden', pgguard.journal_hidden(c.oid, a.names)
        )), '{}')
        FROM jsonb_each(work.tables::jsonb) AS t
        CROSS JOIN LATERAL parse_ident(t.value ->> 'name') AS name
        LEFT JOIN LATERAL (
            SELECT oid FROM pg_class WHERE NOT restored AND oid = t.key::oid
            UNION ALL
            SELECT c.oid FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
            WHERE restored AND (n.nspname, c.relname, c.relkind) = (name[1]::name, name[2]::name, 'r')
        ) AS c ON true
        CROSS JOIN LATERAL (
            SELECT coalesce(array_agg(attname::text ORDER BY place), '{}') AS names,
                array_agg((was ->> 2)::int ORDER BY place) AS numbers
            FROM jsonb_array_elements(t.value -> 'attributes') WITH ORDINALITY AS each (was, place)
            LEFT JOIN pg_attribute ON attrelid = c.oid AND NOT attisdropped
                AND CASE WHEN restored THEN attname = (was ->> 0)::name ELSE attnum = (was ->> 2)::int END
        ) AS a
    );
END $$;

-- Why an undo of some work is not even tried. A receipt that only could not promise one is no bar:
-- see pgguard.undo_obstacle(), and MAY_BE_REFUSED in policy/commit/undoing.py.
CREATE OR REPLACE FUNCTION pgguard.journal_bar(work pgguard.journal_transactions) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN NOT starts_with(work.why_not, 'an undo may be refused by ') THEN work.why_not
        WHEN work.pruned THEN 'its rows have been pruned from the journal'
        WHEN work.receipt IS NULL THEN 'its record was never sealed'
    END
$$;

-- What has been taken back of some work, by those of its partial undos that are in force.
CREATE OR REPLACE FUNCTION pgguard.journal_parts_in_force(work text) RETURNS SETOF pgguard.journal_undone_parts
LANGUAGE sql STABLE AS $$
    SELECT * FROM pgguard.journal_undone_parts AS p
    WHERE p.work = $1 AND (SELECT undone_by FROM pgguard.journal_transactions WHERE holder = p.undo) IS NULL
$$;

-- Records, newest first. Each argument that is not null narrows them; `id` is a receipt's or a
-- holder, and `older_than` the holder at which the page before ended.
CREATE OR REPLACE FUNCTION pgguard.journal_find(
    id text, role text, since timestamptz, table_name text, older_than text, most int
) RETURNS TABLE (
    holder text, receipt_id text, login text, recorded_at timestamptz, xid text, tables jsonb,
    why_not text, receipt jsonb, undoes text[], undone_by text, partly_undone_by text[]
) LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    until constant timestamptz :=
        (SELECT t.recorded_at FROM pgguard.journal_transactions AS t WHERE t.holder = older_than);
    family text[];
BEGIN
    PERFORM pgguard.journal_admit();
    IF table_name IS NOT NULL THEN
        WITH RECURSIVE members (oid) AS (
            SELECT oid FROM pg_class
            WHERE relkind IN ('r', 'p') AND table_name IN (oid::regclass::text, relname)
            UNION
            SELECT inhrelid FROM members JOIN pg_inherits ON inhparent = members.oid
        )
        SELECT array_agg(oid::regclass::text) || table_name INTO family FROM members;
    END IF;
    RETURN QUERY
    SELECT t.holder, t.receipt_id, t.login, t.recorded_at, t.xid::text, t.tables::jsonb,
        pgguard.journal_bar(t), t.receipt,
        CASE WHEN t.undoes IS NOT NULL THEN ARRAY(
            SELECT u.receipt_id FROM pgguard.journal_transactions AS u
            WHERE u.holder = ANY (t.undoes) ORDER BY u.recorded_at DESC
        ) END,
        (SELECT u.receipt_id FROM pgguard.journal_transactions AS u WHERE u.holder = t.undone_by),
        ARRAY(
            SELECT u.receipt_id FROM pgguard.journal_transactions AS u
            WHERE t.undone_by IS NULL AND u.holder = ANY (ARRAY(SELECT DISTINCT undo FROM pgguard.journal_parts_in_force(t.holder)))
            ORDER BY u.recorded_at
        )
    FROM pgguard.journal_transactions AS t
    WHERE (id IS NULL OR t.receipt_id = id OR t.holder = id)
        AND (role IS NULL OR t.login = role)
        AND (since IS NULL OR t.recorded_at >= since)
        AND (older_than IS NULL OR t.recorded_at <= until AND (t.recorded_at < until OR t.holder < older_than))
        AND (table_name IS NULL OR EXISTS (
            SELECT FROM json_each(t.tables::json) AS e WHERE e.value ->> 'name' = ANY (family)
        ))
    ORDER BY t.recorded_at DESC, t.holder DESC LIMIT most;
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_horizon(role text) RETURNS timestamptz
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN (SELECT recorded_at FROM pgguard.journal_horizons WHERE login = role);
END $$;

-- Holds records against another undo and against pruning, and gives their tables as they are today.
CREATE OR REPLACE FUNCTION pgguard.journal_hold(holders text[]) RETURNS TABLE (holder text, tables jsonb)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN QUERY
    SELECT t.holder, pgguard.journal_today(t) FROM pgguard.journal_transactions AS t
    WHERE t.holder = ANY (holders) ORDER BY t.recorded_at DESC FOR UPDATE;
END $$;

-- Records this transaction as the undo of some work, and gives its receipt. Undoing an undo puts
-- what that undid back in force, and so on down.
CREATE OR REPLACE FUNCTION pgguard.journal_seal_undo(holders text[], why_not text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
    id constant text := 'undo-' || left(replace(gen_random_uuid()::text, '-', ''), 12);
    counts jsonb;
    row_count bigint;
    result jsonb;
    earliest timestamptz;
    latest timestamptz;
    notes jsonb;
    turning text[] := holders;
    turned text[] := '{}';
    undoers text[] := array_fill(me, ARRAY[cardinality(holders)]);
BEGIN
    SELECT coalesce(jsonb_agg(jsonb_build_array(entry -> 0, entry -> 5, false)), '[]'), coalesce(sum((entry ->> 3)::bigint), 0),
        coalesce(why_not, 'an undo may be refused by ' || min(entry ->> 8))
    INTO counts, row_count, why_not
    FROM json_array_elements(pgguard.journal_recorded(to_json(ARRAY(
        SELECT DISTINCT ARRAY[relation] FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id())
    )), false)) AS entry;
    result := jsonb_strip_nulls(jsonb_build_object(
        'id', id, 'outcome', 'committed', 'ended_at', clock_timestamp(), 'by', pgguard.actor(),
        'undoable', why_not IS NULL, 'why_not', why_not));
    PERFORM pgguard.journal_store(me, result, counts, row_count);
    UPDATE pgguard.journal_transactions SET undoes = holders WHERE holder = me;

    -- Work is undone while its undo is in force, or while its partial ones add up to all of it.
    WHILE turning <> '{}' LOOP
        UPDATE pgguard.journal_transactions AS t SET undone_by = CASE
            WHEN EXISTS (SELECT FROM pgguard.journal_undone_parts WHERE (work, undo) = (t.holder, each.undoer)) THEN (
                SELECT (array_agg(undo ORDER BY split_part(undo, '@', 1)::numeric DESC))[1]
                FROM pgguard.journal_parts_in_force(t.holder)
                HAVING sum((last - first + 1) * coalesce(cardinality(places), 1)) >= min(cells_in_work))
            ELSE (SELECT u.holder FROM pgguard.journal_transactions AS u WHERE u.holder = each.undoer AND u.undone_by IS NULL)
        END
        FROM unnest(turning, undoers) AS each (holder, undoer) WHERE t.holder = each.holder;
        turned := turned || turning;
        SELECT coalesce(array_agg(undone), '{}'), array_agg(holder) INTO turning, undoers
        FROM pgguard.journal_transactions, unnest(undoes) AS undone WHERE holder = ANY (turning);
    END LOOP;
    SELECT min(t.began), max(t.recorded_at), jsonb_object_agg(t.holder, CASE
        WHEN u.holder IS NULL THEN '{}' ELSE jsonb_build_object(
            'undone', jsonb_build_object('receipt', u.receipt_id, 'by', coalesce(u.receipt ->> 'by', u.login), 'at', u.recorded_at))
    END)
    INTO earliest, latest, notes
    FROM pgguard.journal_transactions AS t LEFT JOIN pgguard.journal_transactions AS u ON u.holder = t.undone_by
    WHERE t.holder = ANY (turned);

    -- The note goes into the markers' receipts, where every release's retries find it. A marker is
    -- written in the same transaction as the record, so the index on time leads to it.
    UPDATE pgguard.markers SET receipt = (receipt - 'undone') || (notes -> holder)
    WHERE recorded_at BETWEEN earliest - interval '1 minute' AND latest + interval '1 hour'
        AND notes ? holder AND jsonb_typeof(receipt) = 'object';
    UPDATE pgguard.digest_markers SET receipt = (receipt - 'undone') || (notes -> holder)
    WHERE recorded_at BETWEEN earliest - interval '1 minute' AND latest + interval '1 hour'
        AND notes ? holder AND jsonb_typeof(receipt) = 'object';
    RETURN result;
END $$;
