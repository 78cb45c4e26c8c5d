-- Reading the journal: one row's history, and all the rows of one transaction.

-- The table that `pgguard restore` made in place of a dropped one, if it still has that name and owner.
CREATE OR REPLACE FUNCTION pgguard.journal_successor(dropped oid, origin text) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT c.oid FROM pgguard.restores JOIN pgguard.kept_steps AS s USING (holder),
            jsonb_array_elements(copies) AS copy, parse_ident(copy ->> 'name') AS name,
            pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
        WHERE s.origin = journal_successor.origin AND (copy ->> 'relation')::oid = dropped
            AND (nspname, relname) = (name[1]::name, name[2]::name) AND pg_get_userbyid(relowner) = (copy ->> 'owner')::name
        LIMIT 1
    );
END $$;

-- A record's tables as pgguard.journal_today() gives them, with `hidden` as it holds for reading. If
-- a table was altered and its columns' numbers have a gap, its images may be from either side of a
-- drop, so no field can be named. A table that is gone has no privileges to go by, unless it was restored.
CREATE OR REPLACE FUNCTION pgguard.journal_readable(work pgguard.journal_transactions) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(key, value || jsonb_build_object('hidden', CASE
            WHEN (value -> 'altered')::boolean AND work.tables::jsonb #>> ARRAY[key, 'attributes', '-1', '2'] <> width::text
                THEN to_jsonb(ARRAY(SELECT generate_series(1, width)))
            WHEN value -> 'relation' <> 'null' THEN value -> 'hidden'
            WHEN pg_has_role(session_user, current_user, 'MEMBER') THEN '[]'
            ELSE to_jsonb(pgguard.journal_hidden(
                pgguard.journal_successor(key::oid, work.origin),
                ARRAY(SELECT jsonb_array_elements_text(value -> 'columns'))))
        END)), '{}')
        FROM jsonb_each(pgguard.journal_today(work)), jsonb_array_length(value -> 'columns') AS width
    );
END $$;

-- A value as an image has it.
CREATE OR REPLACE FUNCTION pgguard.journal_field(value text) RETURNS text
LANGUAGE sql STABLE
RETURN substr(left(concat(ROW(value)), -1), 2);

-- An image of no more than `width` fields, with the hidden ones blank, and values cut at `longest`.
CREATE OR REPLACE FUNCTION pgguard.journal_censor(image text, width int, hidden jsonb, longest int) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN '(' || array_to_string(ARRAY(
        SELECT CASE
            WHEN hidden @> to_jsonb(place) THEN ''
            WHEN length(value) > longest THEN pgguard.journal_field(left(value, longest) || '...')
            ELSE field
        END
        FROM unnest((pgguard.journal_fields(image))[:width]) WITH ORDINALITY AS f (field, place),
            pgguard.journal_value(field) AS value
    ), ',') || ')';
END $$;

-- One row: a pair of images as the caller may see them. Where that is not as they were recorded,
-- `changed` gives the positions at which they differed.
CREATE OR REPLACE FUNCTION pgguard.journal_pair(was text, became text, layout jsonb, longest int)
RETURNS TABLE (before text, after text, changed int[]) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN is_plain THEN was ELSE pgguard.journal_censor(was, width, layout -> 'hidden', longest) END,
        CASE WHEN is_plain THEN became ELSE pgguard.journal_censor(became, width, layout -> 'hidden', longest) END,
        CASE WHEN NOT is_plain THEN ARRAY(
            SELECT place FROM unnest(pgguard.journal_differences(was, became)) AS place
            WHERE place <= width AND NOT layout -> 'hidden' @> to_jsonb(place)) END
    FROM (
        SELECT jsonb_array_length(layout -> 'columns'),
            layout -> 'hidden' = '[]' AND layout -> 'altered' = 'false' AND greatest(octet_length(was), octet_length(became)) <= longest
    ) AS facts (width, is_plain)
$$;

-- What pgguard.journal_find() leaves out. A receipt can be its role's own writing, so the request
-- that it names counts only if this transaction used it.
CREATE OR REPLACE FUNCTION pgguard.journal_details(holders text[]) RETURNS TABLE (
    holder text, tables jsonb, row_count bigint, pruned boolean, statements jsonb, principal jsonb,
    request text, approved_by text, approved_at timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN QUERY
    SELECT t.holder, pgguard.journal_readable(t), t.row_count, t.pruned, t.statements, t.principal,
        r.id, r.decided_by, r.decided_at
    FROM pgguard.journal_transactions AS t
    LEFT JOIN pgguard.approval_requests AS r ON r.id = (t.receipt ->> 'approval') COLLATE "C" AND r.approved AND EXISTS (
        SELECT FROM (
            SELECT u.receipt_id, u.used_at FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket
            UNION ALL
            SELECT b.receipt_id, b.used_at FROM pgguard.approval_batches AS b WHERE b.request = r.id
        ) AS uses
        WHERE uses.receipt_id = t.receipt_id AND uses.used_at BETWEEN t.began AND t.recorded_at
    )
    WHERE t.holder = ANY (holders);
END $$;

-- Sorts 9 ahead of 10.
CREATE OR REPLACE FUNCTION pgguard.journal_natural(key text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(
    regexp_replace(left(key, 200), '([0-9]+)', repeat('0', 19) || E'\\1', 'g'), '0*([0-9]{20})', E'\\1', 'g');

-- A stretch of the rows that a transaction changed in one table. If they are `netted`, they are in the
-- order of their keys, and otherwise as they were recorded. Netting would tell whether a guess at a
-- hidden value was right.
CREATE OR REPLACE FUNCTION pgguard.journal_page(
    id text, wanted oid, netted boolean, skip bigint, most bigint, longest int
) RETURNS TABLE (before text, after text, changed int[]) LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    work pgguard.journal_transactions;
    layout jsonb;
BEGIN
    PERFORM pgguard.journal_admit();
    SELECT * INTO work FROM pgguard.journal_transactions WHERE holder = id AND NOT pruned;
    layout := CASE WHEN FOUND THEN pgguard.journal_readable(work) -> wanted::text END;
    IF layout IS NULL THEN
        RETURN;
    ELSIF netted AND layout -> 'hidden' = '[]' AND layout -> 'altered' = 'false' THEN
        RETURN QUERY
        SELECT pair.* FROM (
            SELECT n.before, n.after
            FROM pgguard.journal_net(work.began, work.xid, jsonb_build_object(wanted, layout)) AS n,
                generate_series(1, times)
            WHERE relation = wanted
            ORDER BY pgguard.journal_natural(pgguard.journal_key(coalesce(n.before, n.after), layout -> 'key')) COLLATE "C",
                n.before, n.after
            OFFSET skip LIMIT most
        ) AS page, pgguard.journal_pair(page.before, page.after, layout, longest) AS pair;
    ELSE
        RETURN QUERY
        SELECT pair.* FROM (
            SELECT r.before, r.after FROM pgguard.journal_rows AS r
            WHERE (began, xid, relation) = (work.began, work.xid, wanted)
            ORDER BY changed_at, r.ctid OFFSET skip LIMIT most
        ) AS page, pgguard.journal_pair(page.before, page.after, layout, longest) AS pair;
    END IF;
END $$;

-- The first few rows of each of some transactions, at a cost that their size does not raise.
CREATE OR REPLACE FUNCTION pgguard.journal_glimpses(holders text[], most int, longest int)
RETURNS TABLE (holder text, relation oid, before text, after text, changed int[])
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN QUERY
    WITH work AS MATERIALIZED (
        SELECT t.holder, t.began, t.xid, pgguard.journal_readable(t) AS layouts
        FROM pgguard.journal_transactions AS t WHERE t.holder = ANY (holders) AND NOT t.pruned
    )
    SELECT work.holder, first.relation, pair.* FROM work, LATERAL (
        SELECT r.* FROM pgguard.journal_rows AS r WHERE (r.began, r.xid) = (work.began, work.xid) LIMIT most
    ) AS first, pgguard.journal_pair(first.before, first.after, layouts -> first.relation::text, longest) AS pair
    WHERE layouts ? first.relation::text;
END $$;

-- The oids that tables of these names used to have. Those of a dropped table are found
-- by skipping through the index. After a restore from a dump, every record is read.
CREATE OR REPLACE FUNCTION pgguard.journal_former_oids(names text[]) RETURNS SETOF oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE seen (relation) AS (
        SELECT min(relation) FROM pgguard.journal_rows
        UNION ALL
        SELECT (SELECT min(relation) FROM pgguard.journal_rows WHERE relation > seen.relation)
        FROM seen WHERE relation IS NOT NULL
    )
    SELECT seen.relation FROM seen, LATERAL (
        SELECT began, xid FROM pgguard.journal_rows AS r
        WHERE r.relation = seen.relation ORDER BY row_key DESC, began DESC LIMIT 1
    ) AS sample
    JOIN pgguard.journal_transactions AS t ON holder = sample.xid::text || '@' || extract(epoch FROM sample.began)::text
    WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = seen.relation)
        AND t.tables::jsonb #>> ARRAY[seen.relation::text, 'name'] = ANY (names);

    IF (SELECT origin FROM pgguard.journal_transactions ORDER BY recorded_at LIMIT 1) <> pgguard.journal_origin() THEN
        RETURN QUERY
        SELECT DISTINCT key::oid FROM pgguard.journal_transactions, json_each(tables::json)
        WHERE origin <> pgguard.journal_origin() AND NOT pruned AND value ->> 'name' = ANY (names);
    END IF;
END $$;

-- Whether an image has these values, by the columns' names of today. Never by a hidden one.
CREATE OR REPLACE FUNCTION pgguard.journal_has_values(image text, layout jsonb, wanted jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    fields constant text[] := pgguard.journal_fields(image);
    names constant text[] := ARRAY(SELECT jsonb_array_elements_text(
        layout -> CASE layout -> 'relation' WHEN 'null' THEN 'columns' ELSE 'now' END));
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM jsonb_each_text(wanted), array_position(names, key) AS place
        WHERE (fields[place] = pgguard.journal_field(value) AND NOT layout -> 'hidden' @> to_jsonb(place)) IS NOT TRUE
    );
END $$;

-- The changes to some tables, newest first. `names` are theirs, and `members` the oids of those that
-- exist. `key` is null, or maps columns to values as Postgres prints them. If it holds a table's whole
-- primary key, the index leads to the row. Images with no `row_key` are whole, and are all looked at.
CREATE OR REPLACE FUNCTION pgguard.journal_log(
    members oid[], names text[], key jsonb, role text, since timestamptz, until timestamptz, most int, longest int
) RETURNS TABLE (holder text, relation oid, before text, after text, changed int[])
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    relations oid[];
    fields constant text[] := ARRAY(SELECT ',' || pgguard.journal_field(value) || ',' FROM jsonb_each_text(key));
    candidates refcursor;
    candidate record;
    work pgguard.journal_transactions;
    layouts jsonb;
    layout jsonb;
    given int := 0;
BEGIN
    PERFORM pgguard.journal_admit();
    relations := ARRAY(SELECT unnest(members) UNION SELECT pgguard.journal_former_oids(names));
    since := coalesce(since, '-infinity');
    until := coalesce(until, 'infinity');
    IF key IS NULL THEN
        OPEN candidates FOR
        SELECT r.* FROM (
            SELECT t.began, t.xid FROM pgguard.journal_transactions AS t
            WHERE recorded_at BETWEEN since AND until AND login = coalesce(role, login) AND NOT pruned
                AND tables ~ ('"(' || array_to_string(relations, '|') || ')":[{]')
            ORDER BY recorded_at DESC OFFSET 0
        ) AS t, LATERAL (
            SELECT r.*, false AS is_by_index FROM pgguard.journal_rows AS r
            WHERE (r.began, r.xid) = (t.began, t.xid) AND (r.relation = ANY (relations)) IS TRUE
            ORDER BY changed_at DESC LIMIT most
        ) AS r;
    ELSE
        OPEN candidates FOR
        WITH hashed AS MATERIALIZED (
            SELECT each.oid, (
                SELECT hashtextextended(
                    '(' || string_agg(pgguard.journal_field(key ->> name), ',' ORDER BY place) || ')' COLLATE "C", 0)
                FROM pgguard.journal_key_names(each.oid) AS key_names,
                    unnest(key_names) WITH ORDINALITY AS part (name, place)
                HAVING bool_and(key ? name) AND each.oid = ANY (members)
            ) AS hash
            FROM unnest(relations) AS each (oid)
        )
        SELECT r.* FROM hashed, LATERAL (
            SELECT r.*, true AS is_by_index FROM pgguard.journal_rows AS r WHERE r.relation = hashed.oid AND row_key = hash
            UNION ALL
            SELECT r.*, false FROM pgguard.journal_rows AS r WHERE r.relation = hashed.oid AND row_key IS NULL AND hash IS NOT NULL
            UNION ALL
            SELECT r.*, false FROM pgguard.journal_rows AS r WHERE r.relation = hashed.oid AND hash IS NULL
            OFFSET 0
        ) AS r
        WHERE began <= until AND (is_by_index OR NOT EXISTS (
            SELECT FROM unnest(fields) AS field
            WHERE strpos(concat(',', substr(left(r.before, -1), 2), ',', substr(left(r.after, -1), 2), ','), field) = 0))
        ORDER BY changed_at DESC;
    END IF;
    WHILE given < most LOOP
        FETCH candidates INTO candidate;
        EXIT WHEN NOT FOUND;
        IF (work.began, work.xid) IS DISTINCT FROM (candidate.began, candidate.xid) THEN
            SELECT * INTO work FROM pgguard.journal_transactions AS t
            WHERE t.holder = candidate.xid::text || '@' || extract(epoch FROM candidate.began)::text;
            layouts := NULL;
            IF NOT work.pruned AND work.recorded_at BETWEEN since AND until AND work.login = coalesce(role, work.login) THEN
                layouts := pgguard.journal_readable(work);
            END IF;
        END IF;
        layout := layouts -> candidate.relation::text;
        CONTINUE WHEN ((layout ->> 'relation')::oid = ANY (members) OR layout ->> 'name' = ANY (names)) IS NOT TRUE;
        CONTINUE WHEN key IS NOT NULL AND (
            pgguard.journal_has_values(candidate.before, layout, key)
            OR pgguard.journal_has_values(candidate.after, layout, key)
            -- The hash tells even where no field can be named.
            OR candidate.is_by_index AND (layout -> 'altered')::boolean AND pgguard.journal_hidden(
                (layout ->> 'relation')::oid, ARRAY(SELECT jsonb_object_keys(key))) = '{}'
        ) IS NOT TRUE;
        given := given + 1;
        RETURN QUERY
        SELECT work.holder, candidate.relation, pair.*
        FROM pgguard.journal_pair(candidate.before, candidate.after, layout, longest) AS pair;
    END LOOP;
    CLOSE candidates;
END $$;

-- The holder of the oldest record after a time, for pgguard.journal_find()'s `older_than`.
CREATE OR REPLACE FUNCTION pgguard.journal_first_after(until timestamptz) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    RETURN (SELECT holder FROM pgguard.journal_transactions WHERE recorded_at > until ORDER BY recorded_at, holder LIMIT 1);
END $$;
