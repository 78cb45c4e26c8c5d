-- A transaction's changed rows as cells, and how they differ from the cells of a request's trial.
--
-- A cell is three hashes of eight bytes: its address (table, action, row and column), its value,
-- and an alternative that may be equal in the value's place. The trial's cells pass through the
-- agent's session, and may stand for rows that it cannot read. So the hashes are keyed, and each
-- holds the request's nonce and the cell's address: none can be matched with a guess.

INSERT INTO pgguard.approval_secret (secret) VALUES (concat(gen_random_uuid(), gen_random_uuid()))
ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION pgguard.approval_salt(binding jsonb) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN substr(sha256(convert_to(
        concat((SELECT secret FROM pgguard.approval_secret), binding ->> 'nonce'), 'UTF8')), 1, 16);
END $$;

-- Of the text's own bytes: in SQL_ASCII they need not be valid in any encoding.
CREATE OR REPLACE FUNCTION pgguard.approval_hash(salt bytea, value text) RETURNS bytea
LANGUAGE sql STABLE
RETURN substr(sha256(salt || decode(replace(value, E'\\', E'\\\\'), 'escape')), 1, 8);

CREATE OR REPLACE FUNCTION pgguard.approval_number(hash bytea) RETURNS bigint
LANGUAGE sql STABLE
RETURN ('x' || encode(hash, 'hex'))::bit(64)::bigint;

-- This transaction's net changes to a table. The new half of a row that changed its key, or has
-- none, is an 'arrival'. Where columns are hidden, a row that was written stays even if it ends as it
-- began: its absence would tell that a guess was right.
CREATE OR REPLACE FUNCTION pgguard.approval_changes(target oid, key jsonb, has_hidden boolean)
RETURNS TABLE (action text, id text, before text, after text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Rows that were each written once are net already, as in most bulk work.
    needs_netting constant boolean := (
        SELECT count(DISTINCT row_key) < count(*)
        FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id_if_assigned()) WHERE relation = target
    );
BEGIN
    RETURN QUERY
    WITH net AS MATERIALIZED (
        SELECT c.*, pgguard.journal_key(CASE half WHEN 'new' THEN c.after ELSE coalesce(c.before, c.after) END, key) AS id
        FROM pgguard.journal_changes(transaction_timestamp(), pg_current_xact_id_if_assigned(), target, key, needs_netting) AS c
        WHERE c.before IS DISTINCT FROM c.after
    ), halves AS (
        -- If more rows left than arrived, any of them may have been deleted on the way.
        SELECT count(*) FILTER (WHERE half = 'old') > count(*) FILTER (WHERE half = 'new') AS some_are_lost FROM net
    )
    SELECT CASE WHEN n.before IS NULL THEN 'insert' WHEN is_gone THEN 'delete' WHEN half = 'new' THEN 'arrival' ELSE 'update' END,
        n.id, n.before, CASE WHEN NOT is_gone THEN n.after END
    FROM net AS n, halves, LATERAL (SELECT n.after IS NULL OR some_are_lost AND half IS NOT DISTINCT FROM 'old') AS g (is_gone)
    UNION ALL
    SELECT 'update', idle.id, NULL, NULL FROM (
        SELECT pgguard.journal_key(r.before, key)
        FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id_if_assigned()) AS r
        WHERE has_hidden AND relation = target AND r.before IS NOT NULL
        EXCEPT SELECT n.id FROM net AS n
    ) AS idle (id);
END $$;

-- The cells of this transaction under a binding. `rule` says what one stands for:
--
--   row        that the row has this action. A deleted row's value is all that it held.
--   value      a column that an update changes. A number's alternative is its gain.
--   time       a time, whose alternative is its milliseconds plus a mask
--   reference  to a new row, which is known by its other values, as `label`
--   key        a new key. It may differ, and only pairs the values of two attempts' statements.
--   sum        of a column's hashes over the inserted or the deleted rows, to name what differs
CREATE OR REPLACE FUNCTION pgguard.approval_cells(relations oid[], binding jsonb)
RETURNS TABLE (
    address bytea, value bytea, alternative bytea, rule text, relation oid, action text, name text, row_address bytea,
    id text, plain text
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    salt constant bytea := pgguard.approval_salt(binding);
BEGIN
    RETURN QUERY
    WITH columns AS MATERIALIZED (
        SELECT t.relation, t.name AS table_name, t.key, t.hidden, c.name, c.place, plan ->> 'parent' AS parent,
            plan ? 'possible' AS may_stay, pgguard.approval_key_name(t.relation, c.name) AS key_name,
            CASE WHEN c.place = ANY (t.hidden) THEN 'hidden' WHEN plan ? 'parent' THEN 'reference'
                ELSE coalesce(plan ->> 'is', 'fixed') END AS role,
            c.type IN ('numeric', 'uuid') AS has_spellings,
            c.type IN ('smallint', 'integer', 'bigint', 'numeric', 'real', 'double precision', 'money')
                AND NOT c.is_key AND NOT c.is_reference AS is_amount
        FROM pgguard.approval_tables(relations) AS t, pgguard.journal_columns(t.relation, NULL, '{}') AS c,
            jsonb_extract_path(binding, 'tables', t.name, c.name) AS plan
        WHERE binding -> 'tables' ? t.name
    ), tables AS MATERIALIZED (
        SELECT relation, table_name, key, hidden <> '{}' AS has_hidden, bool_or(role IN ('key', 'reference')) AS is_linked,
            array_agg(place ORDER BY place) FILTER (WHERE role = 'fixed') AS fixed,
            array_agg(place ORDER BY place) FILTER (WHERE role IN ('fixed', 'key', 'generated')) AS kept,
            array_agg(place ORDER BY place) FILTER (WHERE role = 'time') AS times,
            array_agg(place ORDER BY place) FILTER (WHERE role NOT IN ('hidden', 'derived', 'ignored')) AS compared
        FROM columns GROUP BY 1, 2, 3, 4
    ), arrivals AS (
        SELECT relation, pgguard.journal_key(after, key) AS id, min(changed_at) AS changed_at
        FROM tables JOIN pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id_if_assigned()) USING (relation)
        WHERE is_linked AND before IS NULL GROUP BY 1, 2
    ), changes AS MATERIALIZED (
        -- Rows that have no key of their own pair off by their values, their times and their order.
        SELECT relation, action, id, before, after, compared, pgguard.approval_hash(salt, concat(
            table_name, ' ', action, ' ', known_by, ' ',
            row_number() OVER (PARTITION BY relation, action, known_by ORDER BY stamps, changed_at, after)
        )) AS row_address
        FROM (
            SELECT t.relation, table_name, compared, c.*,
                CASE
                    WHEN action = 'insert' THEN pgguard.journal_pick(after, fixed)::text
                    WHEN action = 'arrival' THEN pgguard.journal_pick(after, kept)::text
                    WHEN key = '[]' THEN pgguard.journal_pick(before, compared)::text
                    ELSE id
                END COLLATE "C" AS known_by,
                CASE WHEN action IN ('insert', 'arrival') THEN pgguard.journal_pick(after, times)::text END
                    COLLATE "C" AS stamps
            FROM tables AS t, pgguard.approval_changes(t.relation, key, has_hidden) AS c
        ) AS each
        LEFT JOIN arrivals USING (relation, id)
    ), fields AS MATERIALIZED (
        SELECT f.relation, action, id, row_address, name, role, parent, may_stay, key_name, is_amount, has_spellings,
            was, became, pgguard.approval_plain(pgguard.journal_value(became)) AS plain,
            pgguard.approval_hash(salt || row_address, name) AS address
        FROM (
            SELECT relation, action, id, row_address, unnest(pgguard.journal_fields(before)) AS was, unnest(new) AS became,
                generate_subscripts(new, 1) AS place
            FROM changes, pgguard.journal_fields(after) AS new WHERE after IS NOT NULL
        ) AS f
        JOIN columns USING (relation, place)
        WHERE CASE action
            WHEN 'update' THEN was <> became AND role NOT IN ('hidden', 'derived', 'ignored')
            ELSE role IN ('time', 'reference') OR role = 'key' AND action = 'insert'
        END
    ), labels AS (
        SELECT key_name AS parent, plain, min(encode(address, 'hex')) AS label FROM fields
        WHERE role = 'key' AND action = 'insert' GROUP BY 1, 2
    ), valued AS (
        SELECT relation, action, id, row_address, name, address, plain,
            CASE WHEN role = 'key' AND action = 'insert' THEN 'key' WHEN role = 'reference' THEN role
                WHEN seconds IS NOT NULL THEN 'time' ELSE 'value' END AS rule,
            CASE
                WHEN label IS NOT NULL AND NOT may_stay THEN '>' || label
                WHEN became = '' THEN ''
                WHEN has_spellings OR role = 'key' AND action = 'insert' THEN '=' || plain
                ELSE '=' || pgguard.journal_value(became)
            END AS content,
            CASE
                WHEN label IS NOT NULL THEN '>' || label
                -- NULL, NaN and the infinities have no gain. Money prints as "-$1,000.00".
                WHEN is_amount AND was ~ '[0-9]' AND became ~ '[0-9]' THEN
                    '+' || trim_scale(translate(became, '"$,', '')::numeric - translate(was, '"$,', '')::numeric)
            END AS other, seconds
        FROM (
            SELECT *, CASE WHEN substr(plain, 5, 1) = '-' THEN pgguard.approval_time(plain) END AS seconds FROM fields OFFSET 0
        ) AS f
        LEFT JOIN labels USING (parent, plain)
    ), sums AS (
        SELECT relation, action, table_name, name,
            concat(count(*), ' ', sum(hashtextextended(field COLLATE "C", 0))) AS total
        FROM (
            SELECT relation, action, unnest(image) AS field, generate_subscripts(image, 1) AS place
            FROM changes, pgguard.journal_fields(coalesce(after, before)) AS image WHERE action IN ('insert', 'delete')
        ) AS f
        JOIN columns USING (relation, place)
        WHERE role = 'fixed' OR action = 'delete' AND role NOT IN ('hidden', 'derived', 'ignored')
        GROUP BY 1, 2, 3, 4
    )
    SELECT row_address, held, held, 'row', relation, action, NULL, row_address, id, NULL
    FROM (
        SELECT *, CASE action WHEN 'delete' THEN pgguard.approval_hash(
            salt || row_address, concat(':', pgguard.journal_pick(before, compared))
        ) ELSE pgguard.approval_hash(salt || row_address, ':') END AS held
        FROM changes OFFSET 0
    ) AS c
    UNION ALL
    SELECT address, pgguard.approval_hash(salt || address, content), CASE rule
            WHEN 'time' THEN int8send(
                pgguard.approval_number(pgguard.approval_hash(salt || address, '@')) / 2 + (seconds * 1000)::bigint)
            ELSE pgguard.approval_hash(salt || address, coalesce(other, '~' || content))
        END, rule, relation, action, name, row_address, id, plain
    FROM valued
    UNION ALL
    SELECT address, pgguard.approval_hash(salt || address, total),
        pgguard.approval_hash(salt || address, '#' || split_part(total, ' ', 1)), 'sum', relation, action, name,
        NULL, NULL, NULL
    FROM sums, pgguard.approval_hash(salt, concat('sum ', table_name, ' ', action, ' ', name)) AS address;
END $$;

-- One way in which work differs. `id` is a row's, from pgguard.journal_key(), for an example.
CREATE OR REPLACE FUNCTION pgguard.approval_difference(kind text, words text, relation oid, id text, ending text)
RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_strip_nulls(jsonb_build_object(
        'kind', kind, 'words', words, 'table', pgguard.approval_name(relation), 'example', (
            SELECT string_agg(
                concat(l.columns[place::int], ' = ', left(fields[number], 100)), ', ' ORDER BY number) || coalesce(ending, '')
            FROM pgguard.journal_layout(relation) AS l, jsonb_array_elements(l.key) WITH ORDINALITY AS k (place, number),
                pgguard.journal_fields('(' || left(id, -1) || ')') AS fields
            WHERE id IS NOT NULL AND pgguard.journal_hidden(relation, l.columns) = '{}'
        )))
$$;

CREATE OR REPLACE FUNCTION pgguard.approval_rows(count bigint) RETURNS text
LANGUAGE sql STABLE
RETURN regexp_replace(count::text, '([0-9])(?=([0-9]{3})+$)', '\1,', 'g') || CASE count WHEN 1 THEN ' row' ELSE ' rows' END;

-- How this transaction's rows go beyond a trial's. A difference's kind is 'row', 'column', 'value' or
-- 'reference'. `was` and `became` pair values of the two attempts' statements. Of those pairs,
-- `new_keys` are a new row's key in each, and `gains` a number that changed by the same amount.
CREATE OR REPLACE FUNCTION pgguard.approval_row_differences(
    relations oid[], binding jsonb, stored bytea, moved numrange, was text[], became text[],
    OUT differences jsonb, OUT new_keys bigint, OUT gains bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    salt constant bytea := pgguard.approval_salt(binding);
    cells constant bytea := stored || ''::bytea;  -- read from TOAST once
BEGIN
    WITH trial AS (
        SELECT substr(cells, at, 8) AS address, substr(cells, at + 8, 8) AS value, substr(cells, at + 16, 8) AS alternative
        FROM generate_series(1, length(cells), 24) AS at
    ), unequal AS MATERIALIZED (
        SELECT c.*, t.value AS old_value, t.address IS NULL AS is_new, CASE
            WHEN rule = 'time' THEN moved @> (
                pgguard.approval_number(c.alternative)::numeric - pgguard.approval_number(t.alternative)) / 1000
            ELSE c.alternative = t.alternative
        END AS has_alternative
        FROM pgguard.approval_cells(relations, binding) AS c LEFT JOIN trial AS t USING (address)
        WHERE c.value IS DISTINCT FROM t.value
    ), faults AS (
        SELECT relation, action, name, count(*) AS count, (min(ARRAY[id, plain]))::text[] AS example,
            CASE WHEN rule = 'row' AND is_new AND action IN ('update', 'delete') THEN 'row'
                WHEN rule = 'reference' AND NOT is_new THEN rule
                WHEN rule <> 'row' AND is_new THEN 'column' ELSE 'value' END AS kind
        FROM (
            SELECT *, bool_or(rule = 'row' AND is_new) OVER (PARTITION BY row_address) AS is_in_new_row
            FROM unequal WHERE rule NOT IN ('key', 'sum') AND has_alternative IS NOT TRUE
        ) AS u
        WHERE rule = 'row' OR NOT is_in_new_row
        GROUP BY relation, action, name, kind
    ), worded AS (
        SELECT relation, action, name, kind, pgguard.approval_difference(kind, CASE
            WHEN kind = 'row' THEN format('it %ss %s in %s that the request did not show', action, rows, target)
            WHEN kind = 'column' THEN format('it changes %I in %s of %s, where the request did not', name, rows, target)
            WHEN kind = 'reference' THEN format('%I refers to another row in %s of %s', name, rows, target)
            WHEN name IS NOT NULL THEN format('it gives %I another value in %s of %s', name, rows, target)
            WHEN action = 'delete' THEN format('it deletes %s in %s whose values have changed', rows, target)
            WHEN action = 'insert' THEN format('it inserts %s into %s with other values', rows, target)
            ELSE format('it leaves %s of %s with other values', rows, target)
        END || coalesce((
            -- A sum tells only where the rows are the same, or as many.
            SELECT ' (' || string_agg(quote_ident(u.name), ', ' ORDER BY u.name) || ')' FROM unequal AS u
            WHERE f.name IS NULL AND rule = 'sum' AND has_alternative AND (u.relation, u.action) = (f.relation, f.action)
                AND NOT EXISTS (SELECT FROM faults AS o WHERE (o.relation, o.action, o.kind) = (f.relation, f.action, 'row'))
        ), ''), relation, CASE WHEN action IN ('update', 'delete') THEN example[1] END,
        CASE WHEN name IS NOT NULL THEN format(', where it becomes %L', left(example[2], 100)) END) AS difference
        FROM faults AS f, pgguard.approval_rows(count) AS rows, pgguard.approval_name(relation) AS target
    ), paired AS (
        SELECT bool_or(rule = 'key') AS is_key
        FROM unnest(was, became) AS p (was, became) JOIN unequal ON plain = p.became
        WHERE (rule = 'key' OR rule = 'value' AND has_alternative)
            AND old_value = pgguard.approval_hash(salt || address, '=' || p.was)
        GROUP BY p.was, p.became
    )
    SELECT (SELECT coalesce(jsonb_agg(difference ORDER BY kind <> 'row', relation, action, name), '[]') FROM worded),
        count(*) FILTER (WHERE is_key), count(*) FILTER (WHERE NOT is_key)
    INTO differences, new_keys, gains FROM paired;
END $$;
