-- All of a transaction's rows by column, so that one odd row among thousands is seen.
--
-- A column's cells fall into groups. Each goes to the first `kind` that fits it:
--
--   far      a number that moves, or is, far outside the middle 80% of the others
--   gain     a common step: the same amount added to a number,
--   suffix   the same text added at the end,
--   parts    or the same new values inside JSON
--   value    a common new value, or any if there are few. NULL and the empty string always count.
--   up, down any other number
--   paths    any other JSON, by where it changes
--   other    the rest
--
-- Common is 5% of the column's cells. Inserted and deleted rows add only their columns with few
-- values, and inserted rows their numbers. Past 2,000,000 such cells they add nothing.

-- By table name, a list of {"action", "column", "rows", "of", "groups"}: the column's cells, the rows that
-- have the action, and the three largest and three smallest groups. Each has its first row as an example.
CREATE OR REPLACE FUNCTION pgguard.journal_summary_of(began timestamptz, xid xid8, tables jsonb)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH changes AS MATERIALIZED (
            SELECT * FROM pgguard.journal_changes_shown(began, xid, tables)
        ), columns AS MATERIALIZED (
            SELECT t.key::oid AS relation, c.place, c.name, c.is_key, c.type IN ('json', 'jsonb') AS is_json,
                c.type IN ('smallint', 'integer', 'bigint', 'numeric', 'real', 'double precision')
                    AND NOT c.is_key AND NOT c.is_reference AS is_amount
            FROM jsonb_each(tables) AS t, pgguard.journal_columns(t.key::oid, NULL, '{}') AS c
            WHERE NOT t.value -> 'hidden' @> to_jsonb(c.place)
        ), totals AS MATERIALIZED (
            SELECT relation, action, count(*) AS total,
                count(*) * jsonb_array_length(tables #> ARRAY[relation::text, 'columns']) AS cells
            FROM changes GROUP BY 1, 2
        ), pairs AS MATERIALIZED (
            -- A deleted row's value stands where a new one does.
            SELECT relation, action, place, was COLLATE "C", became COLLATE "C", count(*) AS rows, min(number) AS number
            FROM (
                SELECT relation, action, number, unnest(old) AS was, unnest(new) AS became, generate_subscripts(new, 1) AS place
                FROM (
                    SELECT relation, action, number, pgguard.journal_fields(coalesce(after, before)) AS new,
                        CASE action WHEN 'update' THEN pgguard.journal_fields(before) END AS old
                    FROM changes
                    WHERE action = 'update' OR (SELECT sum(cells) FROM totals WHERE action <> 'update') <= 2000000
                    OFFSET 0
                ) AS images
            ) AS fields
            WHERE was IS DISTINCT FROM became
            GROUP BY 1, 2, 3, 4, 5
        ), wanted AS MATERIALIZED (
            SELECT c.*, action, cells
            FROM (SELECT relation, action, place, sum(rows) AS cells, count(*) AS variety FROM pairs GROUP BY 1, 2, 3) AS p
            JOIN columns AS c USING (relation, place)
            WHERE action = 'update'
                OR NOT is_key AND (variety <= least(20, cells / 2) OR action = 'insert' AND is_amount AND cells >= 10)
        ), cells AS MATERIALIZED (
            SELECT relation, action, place, rows, number, cells, was, became, inside, amount, amount - old_amount AS gain,
                CASE WHEN old_amount <> 0 THEN amount::float8 / old_amount::float8 END AS ratio,
                CASE WHEN is_amount THEN 'gain' WHEN is_json THEN 'parts' ELSE 'suffix' END AS step_kind,
                CASE
                    WHEN is_amount THEN trim_scale(amount - old_amount)::text
                    WHEN is_json THEN inside ->> 'count' || jsonb_path_query_array(inside, 'strict $.parts[*][0, 2]')::text
                    WHEN was <> '' AND starts_with(became, was) THEN substr(became, length(was) + 1)
                END COLLATE "C" AS step
            FROM (
                SELECT relation, action, place, rows, number, cells, is_amount, is_json,
                    pgguard.journal_value(was) AS was, pgguard.journal_value(became) AS became,
                    CASE WHEN is_amount AND length(was) <= 40 AND was ~ '[0-9]$' AND was !~ 'e' THEN was::numeric END AS old_amount,
                    CASE WHEN is_amount AND length(became) <= 40 AND became ~ '^-?[0-9.]+(e[+-][0-9]{2})?$'
                        THEN became::numeric END AS amount,
                    CASE WHEN is_json THEN
                        pgguard.journal_json_differences(pgguard.journal_value(was), pgguard.journal_value(became))
                    END AS inside
                FROM pairs JOIN wanted USING (relation, action, place) OFFSET 0
            ) AS each
        ), spreads AS MATERIALIZED (
            SELECT relation, action, place,
                percentile_disc('{0.1,0.9}'::float8[]) WITHIN GROUP (ORDER BY coalesce(gain, amount)::float8) AS gains,
                percentile_disc('{0.1,0.9}'::float8[]) WITHIN GROUP (ORDER BY ratio) AS ratios
            FROM cells WHERE amount IS NOT NULL GROUP BY 1, 2, 3 HAVING count(*) > 10
        ), counted AS (
            SELECT *, sum(rows) OVER (PARTITION BY relation, action, place, step) AS same_step,
                sum(rows) OVER (PARTITION BY relation, action, place, became) AS same_value,
                dense_rank() OVER (PARTITION BY relation, action, place ORDER BY became) AS value_number
            FROM cells
        ), classed AS (
            SELECT c.*, CASE
                WHEN step IS NOT NULL AND same_step * 20 >= cells
                    AND same_step > CASE WHEN inside IS NULL THEN same_value ELSE 1 END THEN step_kind
                WHEN same_value > 1 AND same_value * 20 >= cells AND inside IS NULL OR coalesce(became, '') = '' THEN 'value'
                -- Where the others move by one factor, only the factor tells. Elsewhere the amount must agree.
                WHEN gains IS NOT NULL AND amount IS NOT NULL
                    AND (ratio BETWEEN ratios[1] - margin AND ratios[2] + margin) IS NOT TRUE
                    AND (ratio IS NOT NULL AND ratios[2] - ratios[1] <= 0.05 OR coalesce(gain, amount)::float8
                        NOT BETWEEN 6 * gains[1] - 5 * gains[2] AND 6 * gains[2] - 5 * gains[1]) THEN 'far'
                WHEN inside IS NOT NULL THEN 'paths'
                WHEN max(value_number) OVER (PARTITION BY relation, action, place) <= least(20, cells / 2) THEN 'value'
                WHEN gain > 0 THEN 'up' WHEN gain < 0 THEN 'down' ELSE 'other'
            END AS kind
            FROM (
                SELECT *, greatest(5 * (ratios[2] - ratios[1]), 0.1) AS margin
                FROM counted LEFT JOIN spreads USING (relation, action, place)
            ) AS c
        ), groups AS (
            SELECT relation, action, place, cells, kind, sum(rows) AS rows, min(number) AS number,
                min(amount) AS low, max(amount) AS high, min(ratio) AS low_ratio, max(ratio) AS high_ratio, CASE kind
                    WHEN 'value' THEN became WHEN step_kind THEN step WHEN 'far' THEN sign(coalesce(gain, amount))::text
                    WHEN 'paths' THEN jsonb_path_query_array(inside, 'strict $.parts[*][0]')::text
                END COLLATE "C" AS detail
            FROM classed GROUP BY relation, action, place, cells, kind, detail
        ), chosen AS MATERIALIZED (
            SELECT * FROM (
                SELECT *, row_number() OVER by_size AS rank, count(*) OVER (PARTITION BY relation, action, place) AS ranks
                FROM groups
                WINDOW by_size AS (
                    PARTITION BY relation, action, place ORDER BY rows DESC, kind = 'far' OR detail IS NULL, number)
            ) AS ranked
            WHERE rank <= 3 OR rank > ranks - 3
        ), examples AS MATERIALIZED (
            SELECT relation, action, number, shown, (
                SELECT jsonb_object_agg(name, shown #> ARRAY[CASE action WHEN 'insert' THEN 'after' ELSE 'before' END, name])
                FROM jsonb_array_elements(t -> 'key') AS place, jsonb_extract_path_text(t, 'columns', (place::int - 1)::text) AS name
                HAVING NOT bool_or(t -> 'hidden' @> place)
            ) AS key
            FROM (
                SELECT relation, action, number, tables -> relation::text AS t,
                    pgguard.journal_shown(before, after, tables -> relation::text) AS shown
                FROM changes WHERE (relation, action, number) IN (SELECT relation, action, number FROM chosen) OFFSET 0
            ) AS each
        ), items AS (
            SELECT relation, action, place, jsonb_build_object(
                'action', action, 'column', name, 'rows', g.cells, 'of', total, 'groups', jsonb_agg(jsonb_build_object(
                    'kind', kind, 'rows', rows, 'key', key, 'before', shown -> 'before' -> name,
                    'after', shown -> 'after' -> name, 'inside', shown -> 'inside' -> name,
                    'detail', CASE WHEN kind IN ('value', 'gain', 'suffix') THEN pgguard.journal_start_of(detail) END,
                    'low', low::text, 'high', high::text,
                    'low_ratio', round(low_ratio::numeric, 3), 'high_ratio', round(high_ratio::numeric, 3)
                ) ORDER BY rank)
            ) AS item
            FROM chosen AS g JOIN examples USING (relation, action, number) JOIN columns USING (relation, place)
            JOIN totals USING (relation, action)
            GROUP BY relation, action, place, name, g.cells, total
        )
        SELECT coalesce(jsonb_object_agg(tables #>> ARRAY[relation::text, 'name'], list), '{}')
        FROM (SELECT relation, jsonb_agg(item ORDER BY action, place) AS list FROM items GROUP BY relation) AS lists
    );
END $$;
