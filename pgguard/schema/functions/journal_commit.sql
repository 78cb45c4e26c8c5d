-- The journal's part in a commit.

-- For each of the `tables` of an account: its oid, whether it is watched, whether its layout is the
-- one that this snapshot shows, its recorded rows and their bytes, its net counts, its changed
-- columns if they are wanted, whether it is ignored, and what might refuse an undo.
CREATE OR REPLACE FUNCTION pgguard.journal_recorded(tables json, names_columns boolean) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
    t record;
    net record;
    counts bigint[];
    columns text[];
    recorded json[] := '{}';
BEGIN
    FOR t IN
        SELECT oid, ARRAY(SELECT * FROM pgguard.journal_triggers(oid, missed_none)) = '{true}' AS is_watched,
            coalesce(rows, 0) AS rows, coalesce(befores, 0) AS befores, coalesce(afters, 0) AS afters,
            coalesce(bytes, 0) AS bytes, has_idle_update,
            EXISTS (SELECT FROM pg_constraint WHERE conrelid = written.oid AND (contype = 't' OR NOT convalidated))
                OR rows > befores AND pg_get_replica_identity_index(oid) IS NULL AND EXISTS (SELECT FROM pg_publication)
                AS is_unusual
        FROM (SELECT (json_array_elements(tables) ->> 0)::oid AS oid) AS written
        LEFT JOIN (
            SELECT relation, count(*) AS rows, count(before) AS befores, count(after) AS afters,
                sum(coalesce(octet_length(before), 0) + coalesce(octet_length(after), 0)) AS bytes,
                bool_or(before = after) AS has_idle_update,
                count(*) = pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
                    + pg_stat_get_xact_tuples_deleted(relation) AS missed_none
            FROM pgguard.journal_rows_of(transaction_timestamp(), me) GROUP BY relation
        ) AS r ON relation = oid
    LOOP
        counts := ARRAY[t.rows - t.befores, t.befores + t.afters - t.rows, t.rows - t.afters];
        columns := '{}';
        -- Rows that were only inserted, or only deleted, or each written once, are net already.
        IF t.befores > 0 AND t.afters > 0 AND (t.rows > 1 OR t.has_idle_update OR names_columns) THEN
            IF t.has_idle_update OR names_columns OR t.rows > (
                SELECT count(DISTINCT row_key) FROM pgguard.journal_rows_of(transaction_timestamp(), me)
                WHERE relation = t.oid
            ) THEN
                net := pgguard.journal_net_of(t.oid);
                counts := net.counts;
                columns := net.columns;
            END IF;
        END IF;
        recorded := recorded || json_build_array(
            t.oid::int8, t.is_watched, pgguard.reads_committed() OR NOT pgguard.journal_is_stale(t.oid),
            t.rows, t.bytes, counts, columns,
            t.rows = 0 AND NOT t.is_watched AND pgguard.journal_is_ignored(t.oid),
            CASE WHEN t.is_unusual THEN pgguard.undo_obstacle(t.oid, counts) END);
    END LOOP;
    RETURN to_json(recorded);
END $$;

-- Stores this transaction's record. `counts` is as calls.SEAL says, and the receipt has an "id" and
-- a "why_not". The layouts come from the catalog, so that no caller can have images misread.
CREATE OR REPLACE FUNCTION pgguard.journal_store(
    me text, receipt jsonb, counts jsonb, row_count bigint, statements jsonb DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (octet_length(receipt ->> 'id') BETWEEN 1 AND 1024) IS NOT TRUE OR pg_column_size(statements) > 256 * 1024 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: a receipt id must be 1 to 1024 bytes long, and its statements at most 256 KiB';
    END IF;
    INSERT INTO pgguard.journal_transactions (
        holder, began, xid, recorded_at, receipt_id, login, origin, tables, row_count, why_not, receipt,
        statements, principal
    ) VALUES (
        me, transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), receipt ->> 'id',
        session_user, pgguard.journal_origin(),
        '{' || array_to_string(ARRAY(
            SELECT concat(
                '"', oid, '":{"name":', to_json(oid::regclass::text),
                ',"net":[', (entry #> '{1,0}')::int8, ',', (entry #> '{1,1}')::int8, ',', (entry #> '{1,2}')::int8,
                '],"altered":', to_json((entry -> 2)::boolean), ',"attributes":', to_json(ARRAY(
                    SELECT ARRAY[attname::text, format_type(atttypid, atttypmod), attnum::text] FROM pg_attribute
                    WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
                )), ',"key":[', (
                    SELECT array_to_string(indkey[0:indnkeyatts - 1], ',') FROM pg_index
                    WHERE indrelid = t.oid AND indisprimary
                ), ']}')
            FROM (
                SELECT entry, (entry ->> 0)::oid AS oid FROM jsonb_array_elements(counts) AS entry
                WHERE entry #> '{1,2}' IS NOT NULL AND entry -> 2 IS NOT NULL  -- or the JSON would be broken
            ) AS t
        ), ',') || '}',
        row_count, receipt ->> 'why_not', receipt, statements, pgguard.principal_on_record(pgguard.principal())
    ) ON CONFLICT ON CONSTRAINT journal_transactions_pkey DO UPDATE
    SET recorded_at = excluded.recorded_at, receipt_id = excluded.receipt_id, login = excluded.login,
        tables = excluded.tables, row_count = excluded.row_count, why_not = excluded.why_not,
        receipt = excluded.receipt, statements = excluded.statements, principal = excluded.principal;
END $$;

-- These tables' layouts by oid, as pgguard.journal_net() and pgguard.journal_sample_of() take them.
CREATE OR REPLACE FUNCTION pgguard.journal_layouts(relations oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(relation, jsonb_build_object(
            'name', relation::regclass::text, 'columns', columns, 'key', key,
            'hidden', pgguard.journal_hidden(relation, columns))), '{}')
        FROM unnest(relations) AS relation, pgguard.journal_layout(relation)
        -- Images from before a change of columns would be misread, and a hidden value shown.
        WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND attisdropped AND age(xmin) <= 0)
    );
END $$;

-- How much this transaction changed a column's sum over some tables. Even whether it did would give
-- a hidden value away, one guess at a time.
CREATE OR REPLACE FUNCTION pgguard.journal_sum_change(
    relations oid[], column_name text, OUT change numeric, OUT problem text, OUT subject text
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
    places jsonb := '{}';  -- by oid: the column's position
    t record;
BEGIN
    FOR t IN
        SELECT relation, attgenerated, pgguard.journal_base_type(atttypid)::regtype AS type, (
            SELECT count(*) FILTER (WHERE NOT attisdropped) FROM pg_attribute
            WHERE attrelid = relation AND attnum BETWEEN 1 AND a.attnum
            HAVING NOT bool_or(attisdropped AND age(xmin) <= 0)
        ) AS place
        FROM unnest(relations) AS relation
        LEFT JOIN LATERAL (
            SELECT * FROM pg_attribute WHERE attrelid = relation AND attname = column_name::name AND attnum > 0 OFFSET 0
        ) AS a ON true
    LOOP
        problem := CASE
            WHEN t.place IS NULL THEN 'no_column'
            WHEN t.type <> ALL ('{int2,int4,int8,numeric,float4,float8,money}'::regtype[]) THEN 'not_a_number'
            WHEN t.attgenerated = 'v' THEN 'virtual'  -- a trigger sees it as null
            WHEN pgguard.journal_hidden(t.relation, ARRAY[column_name]) <> '{}' THEN 'unreadable'
        END;
        IF problem IS NOT NULL THEN
            subject := t.relation::regclass;
            RETURN;
        END IF;
        places := places || jsonb_build_object(t.relation, t.place);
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
