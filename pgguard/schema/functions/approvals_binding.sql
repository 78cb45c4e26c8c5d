-- Decides, in the trial, how each column will be compared when the work comes again. The result is
-- a request's `binding`, {"began", "ended", "nonce", "reads_back", "tables"}. For each table whose
-- rows are bound, and each column that is not simply to be equal, it has what the column "is":
--
--   hidden     from the agent, so never compared: the answer would tell whether a guess was right
--   derived    from the other columns
--   ignored    by the policy
--   key        made anew for each new row
--   generated  by its default
--   time       equal, or moved with the clock
--
-- or the "parent", a key that it refers to. It must follow that to the same new row, unless the
-- reference is only "possible", and may also stay as it was.

CREATE OR REPLACE FUNCTION pgguard.approval_name(relation oid) RETURNS text
LANGUAGE sql STABLE
RETURN (pg_identify_object('pg_class'::regclass, relation, 0)).identity;

-- A key's name, which is the same in every partition.
CREATE OR REPLACE FUNCTION pgguard.approval_key_name(relation oid, name text) RETURNS text
LANGUAGE sql STABLE
RETURN pgguard.approval_name(coalesce(pg_partition_root(relation), relation)) || '.' || name;

-- Those of the tables whose rows can be told apart by what the caller may read.
CREATE OR REPLACE FUNCTION pgguard.approval_tables(relations oid[])
RETURNS TABLE (relation oid, name text, key jsonb, hidden int[], is_open boolean) LANGUAGE sql STABLE AS $$
    SELECT l.key::oid, pgguard.approval_name(l.key::oid), l.value -> 'key', hidden, l.value -> 'hidden' = '[]'
    FROM jsonb_each(pgguard.journal_layouts(relations)) AS l,
        pgguard.journal_unreadable(l.key::oid, ARRAY(SELECT jsonb_array_elements_text(l.value -> 'columns')), true) AS hidden
    WHERE hidden = '{}' OR l.value -> 'key' <> '[]'
        AND NOT EXISTS (SELECT FROM unnest(hidden) AS place WHERE l.value -> 'key' @> to_jsonb(place))
$$;

-- Whether a column's name says that it refers to a table, as order_id does of shop_orders.
CREATE OR REPLACE FUNCTION pgguard.approval_is_named_after(name text, parent text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN lower(name) ~ '(id|key|no|number)$' AND strpos(
    lower(name), coalesce(substring(regexp_replace(lower(parent), '(ies|es|s|y|e)$', '') FROM '[[:alnum:]]{3,}$'), '"')) > 0;

-- `ignores` are LIKE patterns of table.column. Something was read after the write number `read_after`.
CREATE OR REPLACE FUNCTION pgguard.approval_plan(
    relations oid[], work text, ignores text[], read_after bigint, OUT tables jsonb, OUT reads_back boolean
) LANGUAGE sql STABLE AS $$
    WITH bound AS MATERIALIZED (
        SELECT * FROM pgguard.approval_tables(relations)
    ), recorded AS MATERIALIZED (
        SELECT relation, before, after, row_key, row_number() OVER (PARTITION BY relation, before IS NULL) AS number
        FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id_if_assigned())
        WHERE after IS NOT NULL AND relation = ANY (relations)
    ), writes AS MATERIALIZED (
        SELECT * FROM pgguard.approval_writes(work) WHERE EXISTS (SELECT FROM recorded WHERE before IS NULL)
    ), spelled AS MATERIALIZED (
        -- The values in the statements, and whether one came after the client had read something.
        SELECT value, max(number) > (
            SELECT least(read_after, min(number)) FROM writes WHERE form ~* '\mreturning\M|^select\M'
        ) AS is_late
        FROM (
            SELECT number, unnest(pgguard.approval_elements(item)) FROM writes, unnest(given) AS item
            UNION ALL
            SELECT number, pgguard.approval_plain(regexp_split_to_table(copy ->> 'copy', '[\s,;"]+')) FROM writes
        ) AS each (number, value)
        GROUP BY value
    ), inserts AS MATERIALIZED (
        -- Each table that a statement inserts into, and the columns that it names, if any.
        SELECT DISTINCT m[1] AS target, regexp_split_to_array(m[2], '[\s,]+') AS names,
            form ~* 'nextval|uuid\w*\(' OR given && '{default,DEFAULT}' AS may_generate
        FROM writes, regexp_matches(
            lower(replace(replace(form, '"?', ''), '"', '')),
            '(?:insert into|^copy) (?:\S+\.)?([^\s(]+)(?: as \w+)? ?(?:\(([^)]*)\))?', 'g') AS m
    ), samples AS MATERIALIZED (
        SELECT relation, place::int, pgguard.approval_plain(pgguard.journal_value(became)) AS value
        FROM recorded, unnest(pgguard.journal_fields(before), pgguard.journal_fields(after))
            WITH ORDINALITY AS f (was, became, place)
        WHERE number <= 200 AND became <> '' AND became IS DISTINCT FROM was
        GROUP BY 1, 2, 3
    ), looks AS (
        SELECT relation, place, count(*) AS values_seen, bool_and(pgguard.approval_time(value) IS NOT NULL) AS looks_timed,
            -- As a UUID, a cuid, a ULID or a Nano ID does.
            bool_and(value ~ '^[A-Za-z0-9_-]{20,32}$') AND avg((value ~ '[0-9].*[A-Za-z]')::int) > 0.8 AS looks_random,
            bool_or(spelled.value IS NOT NULL) AS is_spelled
        FROM samples LEFT JOIN spelled USING (value) GROUP BY 1, 2
    ), columns AS MATERIALIZED (
        SELECT b.relation, b.name AS table_name, root.name AS root, c.name, c.place, c.has_generator, refers.parent,
            pgguard.approval_key_name(b.relation, c.name) AS key_name, l.looks_random, l.values_seen,
            CASE
                WHEN c.place = ANY (b.hidden) THEN 'hidden'
                WHEN c.is_derived THEN 'derived'
                WHEN root.name || '.' || c.name LIKE ANY (ignores) THEN 'ignored'
                WHEN refers.parent IS NOT NULL THEN NULL
                WHEN c.is_time OR l.looks_timed THEN 'time'
                WHEN b.relation NOT IN (SELECT relation FROM recorded WHERE before IS NULL) THEN NULL
                -- A date that the client gave must not pass for today's.
                WHEN c.type = 'date' THEN
                    CASE WHEN c.has_generator AND (i.is_named OR i.names_none) IS NOT TRUE THEN 'generated' END
                WHEN c.has_generator AND (i.is_named IS NOT TRUE OR i.may_generate) THEN
                    CASE WHEN is_unique OR l.looks_random THEN 'key' ELSE 'generated' END
                -- A key that was copied from another table is in no statement.
                WHEN is_unique AND (c.has_generator OR l.looks_random) AND (l.is_spelled OR i.may_generate) THEN 'key'
            END AS role
        FROM bound AS b
        CROSS JOIN pgguard.journal_columns(b.relation, NULL, '{}') AS c
        LEFT JOIN looks AS l ON (l.relation, l.place) = (b.relation, c.place),
        LATERAL (
            SELECT relname::text FROM pg_class WHERE oid = coalesce(pg_partition_root(b.relation), b.relation)
        ) AS root (name), LATERAL (
            SELECT attnum, EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND attnum = ANY (indkey))
            FROM pg_attribute WHERE attrelid = b.relation AND attname = c.name::name
        ) AS a (attnum, is_unique), LATERAL (
            SELECT min((
                SELECT pgguard.approval_key_name(confrelid, attname) FROM pg_attribute AS p
                WHERE attrelid = confrelid AND p.attnum = confkey[array_position(conkey, a.attnum)]
            ))
            FROM pg_constraint WHERE conrelid = b.relation AND contype = 'f' AND a.attnum = ANY (conkey)
        ) AS refers (parent), LATERAL (
            SELECT bool_or(lower(c.name) = ANY (names)), bool_or(names IS NULL), bool_or(may_generate)
            FROM inserts WHERE target = lower(root.name)
        ) AS i (is_named, names_none, may_generate)
    ), new_keys AS MATERIALIZED (
        SELECT k.*, k.has_generator AND spelled.is_late AS is_read_back, count(*) OVER (PARTITION BY key_name) AS total
        FROM (
            SELECT key_name, root, has_generator, looks_random, relation, row_key,
                pgguard.approval_plain(pgguard.journal_value((pgguard.journal_fields(after))[place])) AS value
            FROM columns JOIN recorded USING (relation) WHERE role = 'key' AND before IS NULL
        ) AS k
        LEFT JOIN spelled USING (value)
    ), leads AS MATERIALIZED (
        -- Many references have no foreign key. A small number that equals a new key proves little.
        SELECT c.relation, c.place, k.key_name AS parent, bool_or(is_read_back) AS is_read_back,
            c.parent IS NOT NULL OR bool_or(k.looks_random) OR pgguard.approval_is_named_after(c.name, k.root)
                OR c.root = k.root AND c.name ~* 'parent' AS is_sure,
            c.root <> k.root AND count(*) = c.values_seen AND count(*) = max(total) AS is_possible
        FROM columns AS c JOIN samples USING (relation, place) JOIN new_keys AS k USING (value)
        WHERE c.role IS NULL AND k.key_name = coalesce(c.parent, k.key_name)
        GROUP BY c.relation, c.place, c.name, c.root, c.parent, c.values_seen, k.key_name, k.root
    ), guesses AS MATERIALIZED (
        SELECT DISTINCT ON (relation, place) relation, place, parent, is_read_back,
            is_sure OR is_read_back IS TRUE AS must_follow
        FROM leads WHERE is_sure OR is_possible AND parent NOT IN (SELECT parent FROM leads WHERE is_sure)
        ORDER BY relation, place, is_sure DESC, is_read_back IS TRUE DESC, parent
    ), plans AS (
        SELECT table_name, coalesce(jsonb_object_agg(name, plan) FILTER (WHERE plan <> '{}'), '{}') AS plan
        FROM columns AS c LEFT JOIN guesses AS g USING (relation, place), jsonb_strip_nulls(jsonb_build_object(
            'is', role, 'possible', nullif(NOT must_follow, false), 'parent',
            CASE WHEN role IS NULL AND c.parent IN (SELECT key_name FROM columns WHERE role = 'key') THEN c.parent
                ELSE g.parent END
        )) AS plan
        GROUP BY table_name
    )
    SELECT (SELECT coalesce(jsonb_object_agg(table_name, plan), '{}') FROM plans),
        EXISTS (SELECT FROM guesses WHERE is_read_back) OR EXISTS (
            SELECT FROM new_keys JOIN recorded USING (relation, row_key) WHERE is_read_back AND before IS NOT NULL
        )
$$;

-- What binds this transaction's rows in these tables. It is rolled back next, so the proxy carries
-- the answer to pgguard.request_approval(). `cells` is in base64. Past the limit no rows are bound.
CREATE OR REPLACE FUNCTION pgguard.bind_rows(
    relations oid[], work text, ignores text[], read_after bigint, OUT binding jsonb, OUT cells text, OUT reads_back boolean
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_nestloop = off SET jit = off SET quote_all_identifiers = off SET TimeZone = 'UTC' SET DateStyle = ISO
SET array_nulls = on SET work_mem = '32MB' AS $$
DECLARE
    most_cells constant int := 1500000;
    tables jsonb;
    packed bytea;
BEGIN
    binding := jsonb_build_object(
        'began', transaction_timestamp(), 'ended', clock_timestamp(), 'nonce', gen_random_uuid(), 'tables', '{}'::jsonb);
    SELECT * INTO tables, reads_back FROM pgguard.approval_plan(relations, work, ignores, read_after);
    binding := binding || jsonb_build_object('reads_back', reads_back);
    -- In the order of their hashes, which tells nothing.
    SELECT string_agg(address || value || alternative, '' ORDER BY address) INTO packed
    FROM (
        SELECT * FROM pgguard.approval_cells(relations, binding || jsonb_build_object('tables', tables)) LIMIT most_cells + 1
    ) AS c;
    IF coalesce(length(packed), 0) <= 24 * most_cells THEN
        binding := binding || jsonb_build_object('tables', tables);
        cells := encode(packed, 'base64');
    END IF;
END $$;
