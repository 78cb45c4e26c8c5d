-- What `pgguard undo` and the console call. They change no table but the ledger's own: an undo
-- writes with the privileges of whoever runs it.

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

-- Records, newest first. Each argument that is not null narrows them; `id` is a receipt's or a
-- holder, and `older_than` the holder at which the page before ended.
CREATE OR REPLACE FUNCTION pgguard.journal_find(
    id text, role text, since timestamptz, table_name text, older_than text, most int
) RETURNS TABLE (
    holder text, receipt_id text, login text, recorded_at timestamptz, xid text, tables jsonb,
    why_not text, receipt jsonb, undoes text[], undone_by text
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
        CASE
            WHEN t.why_not IS NOT NULL THEN t.why_not
            WHEN t.pruned THEN 'its rows have been pruned from the journal'
            WHEN t.receipt IS NULL THEN 'its record was never sealed'
        END,
        t.receipt,
        CASE WHEN t.undoes IS NOT NULL THEN ARRAY(
            SELECT u.receipt_id FROM pgguard.journal_transactions AS u
            WHERE u.holder = ANY (t.undoes) ORDER BY u.recorded_at DESC
        ) END,
        (SELECT u.receipt_id FROM pgguard.journal_transactions AS u WHERE u.holder = t.undone_by)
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

CREATE OR REPLACE FUNCTION pgguard.journal_show(id text, most int) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN (
        SELECT pgguard.journal_sample_of(t.began, t.xid, (
            -- Images from before and after a change of columns cannot be told apart.
            SELECT coalesce(jsonb_object_agg(key, value), '{}')
            FROM jsonb_each(pgguard.journal_today(t)) WHERE NOT (value -> 'altered')::boolean
        ), most)
        FROM pgguard.journal_transactions AS t WHERE t.holder = id AND NOT t.pruned
    );
END $$;

-- Every row of a record, oldest first, for a caller who may read all of them.
CREATE OR REPLACE FUNCTION pgguard.journal_images(id text)
RETURNS TABLE (relation oid, before text, after text)
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    work pgguard.journal_transactions;
    tables jsonb;
    unreadable text;
    found_rows bigint;
BEGIN
    PERFORM pgguard.journal_admit();
    SELECT * INTO STRICT work FROM pgguard.journal_transactions
    WHERE holder = id AND why_not IS NULL AND NOT pruned;
    tables := pgguard.journal_today(work);
    SELECT min(value ->> 'name') INTO unreadable FROM jsonb_each(tables) WHERE value -> 'hidden' <> '[]';
    IF unreadable IS NOT NULL THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'the role %I needs SELECT on every column of %s, and no row security on it',
            pgguard.journal_caller(), unreadable);
    END IF;
    RETURN QUERY
    SELECT r.relation, r.before, r.after FROM pgguard.journal_rows_of(work.began, work.xid) AS r
    WHERE tables ? r.relation::text ORDER BY r.changed_at;
    GET DIAGNOSTICS found_rows = ROW_COUNT;
    -- A cursor WITH HOLD, for one, can write between the seal and the commit.
    IF found_rows <> work.row_count OR work.row_count <> (
        SELECT count(*) FROM pgguard.journal_rows_of(work.began, work.xid) AS r
        WHERE r.relation IN (SELECT oid FROM pg_class WHERE relpersistence <> 't')
            OR tables ? r.relation::text
    ) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            'the journal does not hold exactly the rows that %s was sealed with', work.receipt_id);
    END IF;
END $$;

-- Records this transaction as the undo of some work, and gives its receipt. Undoing an undo puts
-- what that undid back in force, and so on down.
CREATE OR REPLACE FUNCTION pgguard.journal_seal_undo(holders text[], why_not text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
    id constant text := 'undo-' || left(replace(gen_random_uuid()::text, '-', ''), 12);
    counts jsonb;
    row_count bigint;
    result jsonb;
    earliest timestamptz;
    latest timestamptz;
    notes jsonb;
BEGIN
    PERFORM pgguard.journal_admit();
    SELECT coalesce(jsonb_agg(jsonb_build_array(relation::int8, net.counts, false)), '[]'), coalesce(sum(rows), 0)
    INTO counts, row_count
    FROM (
        SELECT relation, count(*) AS rows FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id())
        GROUP BY relation
    ) AS recorded, pgguard.journal_net_of(relation) AS net;
    result := jsonb_strip_nulls(jsonb_build_object(
        'id', id, 'outcome', 'committed', 'ended_at', clock_timestamp(), 'by', session_user,
        'undoable', why_not IS NULL, 'why_not', why_not));
    PERFORM pgguard.journal_store(me, result, counts, row_count);
    UPDATE pgguard.journal_transactions SET undoes = holders WHERE holder = me;

    WITH RECURSIVE turned (holder, undone_by) AS (
        SELECT unnest(holders) COLLATE "C", me COLLATE "C"
        UNION
        SELECT unnest(t.undoes), CASE WHEN turned.undone_by IS NULL THEN t.holder END
        FROM turned JOIN pgguard.journal_transactions AS t USING (holder)
    ), updated AS (
        UPDATE pgguard.journal_transactions AS t SET undone_by = turned.undone_by
        FROM turned WHERE t.holder = turned.holder RETURNING t.holder, t.began, t.recorded_at, t.undone_by
    )
    SELECT min(t.began), max(t.recorded_at), jsonb_object_agg(t.holder, CASE
        WHEN u.holder IS NULL THEN '{}' ELSE jsonb_build_object(
            'undone', jsonb_build_object('receipt', u.receipt_id, 'by', u.login, 'at', u.recorded_at))
    END)
    INTO earliest, latest, notes
    FROM updated AS t LEFT JOIN pgguard.journal_transactions AS u ON u.holder = t.undone_by;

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

-- Where a sequence stands, for an undoer who cannot read it. No row if the ledger's owner cannot either.
CREATE OR REPLACE FUNCTION pgguard.journal_sequence_state(sequence oid)
RETURNS TABLE (last_value bigint, is_called boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    IF has_sequence_privilege(sequence, 'SELECT')
        AND (SELECT has_schema_privilege(relnamespace, 'USAGE') FROM pg_class WHERE oid = sequence)
    THEN
        RETURN QUERY EXECUTE format('SELECT last_value, is_called FROM %s', sequence::regclass);
    END IF;
END $$;
