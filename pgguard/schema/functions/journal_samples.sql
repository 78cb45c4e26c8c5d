-- Some of a transaction's rows, for people to read. `tables` is as pgguard.journal_layouts() gives it.
--
-- Anyone can ask for these and roll back. So nothing here depends on a hidden value: not which rows
-- are shown, nor their order, nor which of their columns.

-- Each change, numbered within its table and action. A table is netted only if a row of it was written
-- twice. It is not where columns are hidden, since which rows cancel would tell whether a guess was
-- right, nor where an update moves a key or has none, since that would come out as a delete.
CREATE OR REPLACE FUNCTION pgguard.journal_changes_shown(began timestamptz, xid xid8, tables jsonb)
RETURNS TABLE (relation oid, action text, number bigint, before text, after text) LANGUAGE sql STABLE AS $$
    WITH layouts AS MATERIALIZED (
        SELECT key::oid AS relation, value -> 'key' AS key, value -> 'hidden' = '[]' AS is_open FROM jsonb_each(tables)
    ), recorded AS MATERIALIZED (
        SELECT relation, key, is_open, before, after, row_key, changed_at
        FROM pgguard.journal_rows_of($1, $2) JOIN layouts USING (relation)
    ), netted AS MATERIALIZED (
        SELECT relation FROM recorded WHERE is_open GROUP BY relation
        HAVING count(*) > count(DISTINCT row_key) AND bool_or(CASE
            WHEN row_key IS NULL AND before <> after THEN pgguard.journal_key(before, key) <> pgguard.journal_key(after, key)
        END) IS NOT TRUE
    ), changes AS (
        SELECT relation, before, after, NULL::timestamptz AS changed_at
        FROM pgguard.journal_net($1, $2, tables), generate_series(1, times)
        WHERE EXISTS (SELECT FROM netted) AND relation IN (SELECT relation FROM netted)
        UNION ALL
        SELECT relation, before, after, changed_at FROM recorded
        WHERE relation NOT IN (SELECT relation FROM netted) AND (is_open AND before = after) IS NOT TRUE
    )
    SELECT relation, action, row_number() OVER (
        PARTITION BY relation, action
        ORDER BY changed_at, CASE WHEN changed_at IS NULL THEN coalesce(before, after) END COLLATE "C"
    ), before, after
    FROM (
        SELECT *, CASE WHEN before IS NULL THEN 'insert' WHEN after IS NULL THEN 'delete' ELSE 'update' END AS action
        FROM changes
    ) AS each
$$;

CREATE OR REPLACE FUNCTION pgguard.journal_start_of(value text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN length(value) > 200 THEN left(value, 200) || '...' ELSE value END;

CREATE OR REPLACE FUNCTION pgguard.journal_common_length(a text, b text) RETURNS int
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    low int := 0;
    high int := least(length(a), length(b));
    middle int;
BEGIN
    WHILE low < high LOOP
        middle := (low + high + 1) / 2;
        IF left(a, middle) = left(b, middle) THEN
            low := middle;
        ELSE
            high := middle - 1;
        END IF;
    END LOOP;
    RETURN low;
END $$;

-- An old and a new value. Long ones are cut to the stretch in which they differ, with 40 characters on
-- either side. Past 1,200 characters the middle of that is left out, with a warning unless it is equal in both.
CREATE OR REPLACE FUNCTION pgguard.journal_excerpts(was text, became text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    pair text[] := ARRAY[was, became];
    middles text[] := '{"",""}';
    head int;
    tail int;
BEGIN
    IF (was <> became AND greatest(length(was), length(became)) > 200) IS NOT TRUE THEN
        RETURN ARRAY[pgguard.journal_start_of(was), pgguard.journal_start_of(became)];
    END IF;
    head := pgguard.journal_common_length(was, became);
    tail := pgguard.journal_common_length(reverse(substr(was, head + 1)), reverse(substr(became, head + 1)));
    head := greatest(head - 40, 0);
    tail := greatest(tail - 40, 0);
    FOR side IN 1 .. 2 LOOP
        pair[side] := substr(pair[side], head + 1, length(pair[side]) - head - tail);
        IF length(pair[side]) > 1200 THEN
            middles[side] := substr(left(pair[side], -500), 501);
            pair[side] := format(
                '%s [... %s characters%s ...] %s', left(pair[side], 500), length(middles[side]),
                CASE WHEN side = 2 AND middles[1] <> middles[2] THEN ', which may differ' END, right(pair[side], 500));
        END IF;
        pair[side] := concat(CASE WHEN head > 0 THEN '...' END, pair[side], CASE WHEN tail > 0 THEN '...' END);
    END LOOP;
    RETURN pair;
END $$;

-- Where two JSON objects or arrays differ, down to 20 levels: {"count": N, "parts": [[path, was, became]]}
-- with the first 20 parts. A null is a key that is absent. Null for any other two values.
CREATE OR REPLACE FUNCTION pgguard.journal_json_differences(was text, became text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF left(was, 1) NOT IN ('{', '[') OR left(became, 1) <> left(was, 1) THEN
        RETURN NULL;
    END IF;
    RETURN (
        WITH RECURSIVE parts (path, depth, a, b) AS (
            SELECT '' COLLATE "C", 0, was::jsonb, became::jsonb
            UNION ALL
            SELECT path || step, depth + 1, x, y FROM parts, LATERAL (
                SELECT '.' || CASE WHEN key ~ '^\w+$' THEN key ELSE to_json(key)::text END, a -> key, b -> key
                FROM jsonb_object_keys(CASE WHEN jsonb_typeof(a) = 'object' AND jsonb_typeof(b) = 'object' THEN a || b END) AS key
                UNION ALL
                SELECT '[' || n || ']', a -> n, b -> n
                FROM generate_series(0, CASE WHEN jsonb_typeof(a) = 'array' AND jsonb_typeof(b) = 'array'
                    THEN greatest(jsonb_array_length(a), jsonb_array_length(b)) - 1 END) AS n
            ) AS steps (step, x, y)
            WHERE depth < 20 AND x IS DISTINCT FROM y
        ), leaves AS (
            SELECT path, a, b, row_number() OVER (ORDER BY path) AS number FROM parts
            WHERE depth = 20 OR (jsonb_typeof(a) = jsonb_typeof(b) AND jsonb_typeof(a) IN ('object', 'array')) IS NOT TRUE
        )
        SELECT jsonb_build_object('count', count(*), 'parts', jsonb_agg(
            pgguard.journal_start_of(path) || pgguard.journal_excerpts(a::text, b::text) ORDER BY number
        ) FILTER (WHERE number <= 20))
        FROM leaves HAVING count(*) > 0
    );
EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
    RETURN NULL;
END $$;

-- One change as {"before", "after", "inside"}, each by column. `inside` has the differences of JSON
-- values. A field that is blank in both images was not kept. Whether an unchanged one was kept
-- depends on whether the key changed, so with a hidden key none is shown.
CREATE OR REPLACE FUNCTION pgguard.journal_shown(before text, after text, layout jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    has_hidden_key constant boolean := EXISTS (
        SELECT FROM jsonb_array_elements(layout -> 'key') AS place WHERE layout -> 'hidden' @> place);
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'before', CASE WHEN before IS NOT NULL THEN coalesce(jsonb_object_agg(name, pair[1]), '{}') END,
            'after', CASE WHEN after IS NOT NULL THEN coalesce(jsonb_object_agg(name, pair[2]), '{}') END
        ) || coalesce(nullif(
            jsonb_build_object('inside', jsonb_object_agg(name, inside) FILTER (WHERE inside IS NOT NULL)), '{"inside": null}'
        ), '{}')
        FROM (
            SELECT name, pgguard.journal_excerpts(pgguard.journal_value(was), pgguard.journal_value(became)) AS pair,
                CASE WHEN was <> became THEN
                    pgguard.journal_json_differences(pgguard.journal_value(was), pgguard.journal_value(became))
                END AS inside
            FROM ROWS FROM (
                jsonb_array_elements_text(layout -> 'columns'), unnest(pgguard.journal_fields(before)),
                unnest(pgguard.journal_fields(after))
            ) WITH ORDINALITY AS f (name, was, became, place)
            WHERE name IS NOT NULL AND NOT layout -> 'hidden' @> to_jsonb(place)
                AND (was = became AND (was = '' OR has_hidden_key)) IS NOT TRUE
            OFFSET 0
        ) AS fields
    );
END $$;

-- Up to `most` changed rows of each table, shared among its actions: deletes, updates, then inserts.
CREATE OR REPLACE FUNCTION pgguard.journal_sample_of(began timestamptz, xid xid8, tables jsonb, most int)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH turns AS (
            SELECT *, row_number() OVER (PARTITION BY relation ORDER BY number, harm) AS turn
            FROM pgguard.journal_changes_shown(began, xid, tables), array_position('{delete,update,insert}', action) AS harm
            WHERE number <= most
        ), samples AS (
            SELECT t ->> 'name' AS name, t -> 'columns' AS columns, t -> 'key' AS key, t -> 'hidden' AS hidden, jsonb_agg(
                jsonb_build_object('action', action) || pgguard.journal_shown(before, after, t) ORDER BY harm, number
            ) AS rows
            FROM turns, jsonb_extract_path(tables, relation::text) AS t
            WHERE turn <= most GROUP BY t
        )
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'table', name,
            'columns', columns,
            'key', ARRAY(SELECT columns -> (place::int - 1) FROM jsonb_array_elements(key) AS place),
            'hidden', ARRAY(SELECT columns -> (place::int - 1) FROM jsonb_array_elements(hidden) AS place),
            'rows', CASE WHEN jsonb_array_length(hidden) < jsonb_array_length(columns) THEN rows ELSE '[]' END
        ) ORDER BY name), '[]')
        FROM samples
    );
END $$;

-- For a request: each table's sample, with its summary. A request holds 4 MB of this, so a large one
-- has fewer rows.
CREATE OR REPLACE FUNCTION pgguard.journal_sample(relations oid[]) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_nestloop = off SET jit = off SET quote_all_identifiers = off SET work_mem = '32MB' AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
    tables constant jsonb := pgguard.journal_layouts(relations);
    summaries constant jsonb := pgguard.journal_summary_of(transaction_timestamp(), me, tables);
    most int;
    result jsonb;
BEGIN
    FOREACH most IN ARRAY ARRAY[20, 3] LOOP
        result := to_jsonb(ARRAY(
            SELECT t || jsonb_build_object('summary', coalesce(summaries -> (t ->> 'table'), '[]'))
            FROM jsonb_array_elements(pgguard.journal_sample_of(transaction_timestamp(), me, tables, most)) AS t
        ));
        EXIT WHEN octet_length(result::text) <= 4 * 1024 * 1024;
    END LOOP;
    RETURN result;
END $$;
