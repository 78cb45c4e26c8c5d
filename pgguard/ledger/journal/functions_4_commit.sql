-- What the proxy calls when a journaled transaction ends. pgguard/ledger/journal_calls.py gives
-- the arguments and the answers.

-- By oid, as array literals: the net rows inserted, updated and deleted, and the changed positions.
CREATE OR REPLACE FUNCTION pgguard.journal_net_counts(trusted boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    layouts constant jsonb := pgguard.journal_layouts(trusted);
    me constant xid8 := pg_current_xact_id_if_assigned();
BEGIN
    RETURN (
        WITH kinds AS (
            SELECT relation, before IS NULL AS inserted, after IS NULL AS deleted,
                pgguard.journal_differences(before, after) AS changed, sum(times) AS times
            FROM pgguard.journal_net(transaction_timestamp(), me, layouts) GROUP BY 1, 2, 3, 4
        ), each_table AS (
            SELECT relation, array_agg(DISTINCT place) FILTER (WHERE place IS NOT NULL) AS changed,
                ARRAY[
                    coalesce(sum(times) FILTER (WHERE inserted), 0),
                    coalesce(sum(times) FILTER (WHERE place = changed[1]), 0),
                    coalesce(sum(times) FILTER (WHERE deleted), 0)
                ] AS counts
            FROM kinds LEFT JOIN LATERAL unnest(changed) AS place ON true GROUP BY relation
        )
        SELECT coalesce(jsonb_object_agg(
            relation, jsonb_build_object('counts', counts::text, 'changed', changed::text)), '{}')
        FROM each_table
    );
END $$;

-- Sums up this transaction, and stores its record, which is sealed if there is a `receipt`. An undo
-- switches other triggers off and leaves the journal's alone, so its strong locks are `trusted`.
CREATE OR REPLACE FUNCTION pgguard.journal_sum_up(
    receipt_id text, trusted boolean, receipt jsonb, callers_why_not text
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    most_rows constant int := 100000;
    most_bytes constant int := 256 * 1024 * 1024;
    me constant xid8 := pg_current_xact_id_if_assigned();
    recording boolean := pgguard.journal_is_on();
    why_not text;
    unwatched text;
    t record;
    netted jsonb;
    counts bigint[];  -- inserted, updated, deleted
    gross bigint[];
    changed int[];  -- positions
    columns text[];
    is_stored boolean := false;
    reported json[] := '{}';
    stored text[] := '{}';
    gross_rows bigint := 0;
    net_rows bigint := 0;
    bytes bigint := 0;
BEGIN
    PERFORM pgguard.check_size('receipt id', receipt_id, 1024);
    IF me IS NULL THEN
        RETURN json_build_object(
            'recording', recording, 'xid', NULL, 'stored', false, 'why_not', NULL, 'tables', reported);
    END IF;
    IF pgguard.journal_is_chained() THEN
        recording := recording AND pgguard.journal_chain_is_whole();
    END IF;

    FOR t IN
        SELECT l.*, coalesce(r.rows, 0) AS rows, r.befores, r.afters, r.bytes, r.before, r.after
        FROM pgguard.journal_tables() AS l
        LEFT JOIN (
            SELECT relation, count(*) AS rows, count(before) AS befores, count(after) AS afters,
                sum(coalesce(octet_length(before), 0) + coalesce(octet_length(after), 0)) AS bytes,
                min(before) AS before, min(after) AS after
            FROM pgguard.journal_rows_of(transaction_timestamp(), me) GROUP BY relation
        ) AS r ON r.relation = l.oid
    LOOP
        recording := recording AND NOT t.silenced;
        IF t.kind IS NULL THEN
            why_not := coalesce(why_not, 'it dropped or rebuilt a relation');
        ELSIF t.altered AND NOT trusted AND (why_not IS NULL OR t.kind IN ('r', 'p')) THEN
            why_not := format('%s was created, altered, truncated or locked', t.name);
        ELSIF t.kind = 'f' THEN
            why_not := coalesce(why_not, format('it wrote to the foreign table %s', t.name));
        END IF;
        CONTINUE WHEN t.kind IS NULL OR t.kind NOT IN ('r', 'p', 'f');

        IF t.counted AND NOT t.watched THEN
            unwatched := coalesce(unwatched, t.name || ' is not watched');
        END IF;
        gross := CASE t.rows WHEN 0 THEN '{0,0,0}'
            ELSE ARRAY[t.rows - t.befores, t.befores + t.afters - t.rows, t.rows - t.afters] END;
        counts := gross;
        columns := '{}';
        -- Where a value is hidden, netting would tell whether a guess at it was right. Rows that
        -- were only inserted, or only deleted, are net already.
        IF t.hidden = '{}' AND t.befores > 0 AND t.afters > 0 THEN
            -- One row updated once is the usual case, and needs no query.
            changed := CASE WHEN t.rows = 1 THEN pgguard.journal_differences(t.before, t.after) END;
            IF changed IS NULL OR changed = '{}' OR t.key = '{}' OR changed && t.key THEN
                netted := coalesce(netted, pgguard.journal_net_counts(trusted));
                counts := coalesce(netted #>> ARRAY[t.oid::text, 'counts'], '{0,0,0}');
                changed := coalesce(netted #>> ARRAY[t.oid::text, 'changed'], '{}');
            END IF;
            FOR place IN 1 .. cardinality(changed) LOOP
                columns := columns || t.columns[changed[place]];
            END LOOP;
        END IF;

        reported := reported || json_build_object(
            'oid', t.oid::bigint, 'name', t.name, 'watched', t.watched, 'altered', t.altered,
            'silenced', t.silenced, 'counted', t.counted, 'netted', t.hidden = '{}',
            'net', counts, 'gross', gross, 'columns', columns);
        CONTINUE WHEN t.rows = 0;
        stored := stored || format('"%s":%s', t.oid, json_build_object(
            'name', t.name, 'attributes', t.attributes, 'key', t.key_numbers,
            'net', counts, 'altered', t.altered AND NOT trusted));
        gross_rows := gross_rows + t.rows;
        net_rows := net_rows + counts[1] + counts[2] + counts[3];
        bytes := bytes + t.bytes;
    END LOOP;

    why_not := CASE
        WHEN NOT recording THEN 'recording was switched off'
        WHEN why_not IS NOT NULL THEN why_not
        WHEN net_rows > most_rows THEN 'it changed more than 100,000 rows'
        WHEN bytes > most_bytes THEN 'its rows take more than 256 MiB'
        WHEN receipt IS NOT NULL THEN coalesce(callers_why_not, unwatched)
    END;
    IF cardinality(reported) = 0 AND why_not IS NULL AND NOT trusted THEN
        NULL;  -- it wrote to no lasting table
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RAISE SQLSTATE 'PGG02' USING MESSAGE = 'pgguard: this transaction turned read-only after a write';
    ELSE
        INSERT INTO pgguard.journal_transactions VALUES (
            pgguard.holder(me), transaction_timestamp(), me, clock_timestamp(), receipt_id,
            session_user, pgguard.journal_origin(),
            concat('{', array_to_string(stored, ','), '}'), gross_rows, why_not,
            receipt || jsonb_build_object('transaction_id', me::text, 'undoable', why_not IS NULL, 'why_not', why_not)
        ) ON CONFLICT ON CONSTRAINT journal_transactions_pkey DO UPDATE
        SET recorded_at = excluded.recorded_at, receipt_id = excluded.receipt_id, login = excluded.login,
            tables = excluded.tables, row_count = excluded.row_count, why_not = excluded.why_not,
            receipt = excluded.receipt;
        is_stored := true;
    END IF;
    RETURN json_build_object(
        'recording', recording, 'xid', me::text, 'stored', is_stored, 'why_not', why_not, 'tables', reported);
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_summary(receipt_id text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    RETURN pgguard.journal_sum_up(receipt_id, false, NULL, NULL);
END $$;

-- Both steps in one, so that COMMIT can follow in the same batch.
CREATE OR REPLACE FUNCTION pgguard.journal_finish(receipt jsonb, why_not text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    summary text;
BEGIN
    IF pg_column_size(receipt) > 4 * 1024 * 1024 OR octet_length(why_not) > 4096 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgguard: the receipt or the reason is too long';
    END IF;
    IF why_not IS NULL AND octet_length(receipt ->> 'id') BETWEEN 1 AND 1024 AND pgguard.journal_is_on()
        AND pgguard.reads_committed() AND current_setting('transaction_read_only') = 'off'
    THEN
        summary := pgguard.journal_sum_up_simply(pg_current_xact_id_if_assigned(), receipt);
        IF summary IS NOT NULL THEN
            RETURN summary;
        END IF;
    END IF;
    summary := pgguard.journal_sum_up(receipt ->> 'id', false, receipt, why_not)::text;
    IF summary::json ->> 'recording' <> 'true' THEN
        RAISE SQLSTATE 'PGG01' USING MESSAGE = 'pgguard: the journal was switched off in this transaction';
    END IF;
    RETURN summary;
END $$;

-- Like pgguard.seal(), it reaches the record by INSERT, to leave no predicate lock.
CREATE OR REPLACE FUNCTION pgguard.journal_seal(receipt jsonb, why_not text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant xid8 := pg_current_xact_id();
    origin text;
BEGIN
    PERFORM pgguard.check_size('receipt', receipt::text, 4 * 1024 * 1024),
        pgguard.check_size('reason', coalesce(why_not, '-'), 4096);
    INSERT INTO pgguard.journal_transactions AS t
    VALUES (pgguard.holder(me), transaction_timestamp(), me, clock_timestamp(), '', '', '', '{}', 0)
    ON CONFLICT ON CONSTRAINT journal_transactions_pkey DO UPDATE
    SET receipt = journal_seal.receipt, why_not = coalesce(t.why_not, journal_seal.why_not)
    RETURNING t.origin INTO origin;
    IF origin = '' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pgguard: this transaction has no record in the journal to seal';
    END IF;
END $$;

-- How much this transaction changed a column's sum over some tables and their descendants. Even
-- whether it did would give a hidden value away, one guess at a time.
CREATE OR REPLACE FUNCTION pgguard.journal_sum_change(
    tables json, column_name text, OUT change numeric, OUT problem text, OUT subject text
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
    roots oid[] := '{}';
    inherited boolean := false;
    places jsonb := '{}';  -- by oid: the column's position
    t record;
BEGIN
    FOR t IN
        SELECT wanted, c.oid, c.relkind = 'r' AND c.relhassubclass AS inherited
        FROM json_array_elements_text(tables) AS wanted
        LEFT JOIN (pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace)
            ON n.nspname = split_part(wanted, '.', 1)::name AND c.relkind IN ('r', 'p')
            AND c.relname = substr(wanted, strpos(wanted, '.') + 1)::name
    LOOP
        IF t.oid IS NULL THEN
            SELECT 'missing', t.wanted INTO problem, subject;
            RETURN;
        END IF;
        roots := roots || t.oid;
        inherited := inherited OR t.inherited;
    END LOOP;
    IF NOT pgguard.journal_is_on()
        OR me IS NOT NULL AND pgguard.journal_is_chained() AND NOT pgguard.journal_chain_is_whole()
    THEN
        SELECT 'unrecorded', tables ->> 0 INTO problem, subject;
        RETURN;
    END IF;

    FOR t IN
        SELECT l.*, array_position(l.columns, column_name) AS place, r.relation IS NOT NULL AS changed,
            EXISTS (
                WITH RECURSIVE lineage (oid) AS (
                    SELECT l.oid
                    UNION
                    SELECT inhparent FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
                )
                SELECT FROM lineage WHERE lineage.oid = ANY (roots)
            ) AS listed,
            (
                SELECT pgguard.journal_base_type(atttypid)::regtype FROM pg_attribute
                WHERE attrelid = l.oid AND attname = column_name::name
            ) AS type,
            EXISTS (
                SELECT FROM pg_attribute WHERE attrelid = l.oid AND attname = column_name::name AND attgenerated = 'v'
            ) AS is_virtual
        FROM pgguard.journal_tables() AS l
        LEFT JOIN (
            SELECT DISTINCT relation FROM pgguard.journal_rows_of(transaction_timestamp(), me)
        ) AS r ON r.relation = l.oid
    LOOP
        problem := CASE
            -- A child can be dropped or disowned with no strong lock on its parent.
            WHEN inherited AND t.altered AND coalesce(t.kind, 'r') = 'r' THEN 'unrecorded'
            WHEN NOT t.listed THEN NULL
            WHEN t.altered OR t.silenced THEN 'unrecorded'
            WHEN NOT t.watched AND t.counted THEN 'unwatched'
            WHEN NOT t.changed THEN NULL
            WHEN t.place IS NULL THEN 'no_column'
            WHEN t.type <> ALL ('{int2,int4,int8,numeric,float4,float8,money}'::regtype[]) THEN 'not_a_number'
            WHEN t.is_virtual THEN 'virtual'  -- a trigger sees it as null
            WHEN t.place = ANY (t.hidden) THEN 'unreadable'
        END;
        IF problem IS NOT NULL THEN
            subject := t.name;
            RETURN;
        END IF;
        IF t.listed AND t.changed THEN
            places := places || jsonb_build_object(t.oid, t.place);
        END IF;
    END LOOP;

    -- Equal values cancel first, so that an untouched NaN does no harm. Money prints as "-$1,000.00".
    SELECT coalesce(sum(gain * translate(field, '"$,', '')::numeric), 0) INTO change
    FROM (
        SELECT (pgguard.journal_fields(image))[(places -> relation::text)::int] AS field, sum(sign) AS gain
        FROM pgguard.journal_rows_of(transaction_timestamp(), me),
            LATERAL (VALUES (before, -1), (after, 1)) AS v (image, sign)
        WHERE places ? relation::text GROUP BY 1
    ) AS fields
    WHERE field <> '' AND gain <> 0;
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_sample() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    RETURN pgguard.journal_sample_of(
        transaction_timestamp(), pg_current_xact_id_if_assigned(), pgguard.journal_layouts(false), 20);
END $$;
