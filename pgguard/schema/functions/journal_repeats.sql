-- Whether this transaction compounds an earlier run of the same text: takes that run's rows further,
-- or inserts its values again beside rows that are still there.
--
-- Anyone can call this and roll back, so the answer must not tell whether a guess at a hidden value
-- was right. Hidden columns are left out, and a table that has any is not netted.

-- Some of an image's fields. A null place gives null.
CREATE OR REPLACE FUNCTION pgguard.journal_pick(image text, places int[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    fields constant text[] := pgguard.journal_fields(image);
    picked text[] := '{}';
BEGIN
    FOR number IN 1 .. cardinality(places) LOOP
        picked[number] := fields[places[number]];
    END LOOP;
    RETURN picked;
END $$;

-- A transaction's changes to one table, a row each. Netting cuts an update of the key, or in a table
-- with none, into a delete and an insert. Each `half`, 'old' or 'new', gets its other image back.
CREATE OR REPLACE FUNCTION pgguard.journal_changes(
    began timestamptz, xid xid8, relation oid, key jsonb, netted boolean
) RETURNS TABLE (before text, after text, half text) LANGUAGE sql STABLE AS $$
    WITH recorded AS (
        SELECT before, after, row_key FROM pgguard.journal_rows_of($1, $2) AS r WHERE r.relation = $3
    ), moves AS (
        SELECT v.half, v.key, min(v.other) AS other
        FROM recorded, pgguard.journal_key(before, $4) AS old_key, pgguard.journal_key(after, $4) AS new_key,
            LATERAL (VALUES ('old', old_key, after), ('new', new_key, before)) AS v (half, key, other)
        WHERE row_key IS NULL AND before <> after AND old_key <> new_key
        GROUP BY 1, 2
    )
    SELECT before, after, NULL FROM recorded WHERE NOT netted
    UNION ALL
    SELECT coalesce(before, other), coalesce(after, other), half
    FROM pgguard.journal_net($1, $2, jsonb_build_object($3, jsonb_build_object('key', $4))) AS n
    LEFT JOIN moves ON half = CASE WHEN after IS NULL THEN 'old' WHEN before IS NULL THEN 'new' END
        AND moves.key = pgguard.journal_key(coalesce(before, after), $4)
    CROSS JOIN generate_series(1, times)
    WHERE netted AND n.relation = $3
$$;

-- The seconds between an earlier run and this one, to within a minute.
CREATE OR REPLACE FUNCTION pgguard.journal_time_since(began timestamptz, ended timestamptz) RETURNS numrange
LANGUAGE plpgsql AS $$
DECLARE
    between_starts constant numeric := extract(epoch FROM transaction_timestamp() - began);
    between_ends constant numeric := extract(epoch FROM clock_timestamp() - ended);
BEGIN
    RETURN numrange(least(between_starts, between_ends) - 60, greatest(between_starts, between_ends) + 60, '[]');
END $$;

-- Whether a time differs from the earlier run's by the time between the runs.
CREATE OR REPLACE FUNCTION pgguard.journal_is_stamp(was text, became text, earlier pgguard.journal_transactions)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        extract(epoch FROM pgguard.journal_value(became)::timestamptz)
            - extract(epoch FROM pgguard.journal_value(was)::timestamptz)
        <@ pgguard.journal_time_since(earlier.began, earlier.recorded_at)
    ) IS TRUE;
EXCEPTION WHEN data_exception THEN
    RETURN false;  -- the column has been retyped in this transaction
END $$;

-- Whether an update takes a row further. `given` has the values that the earlier run gave to its
-- columns, and null for the others.
CREATE OR REPLACE FUNCTION pgguard.journal_goes_further(
    given text[], was text[], became text[], is_time boolean[], earlier pgguard.journal_transactions
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    further boolean := false;
BEGIN
    FOR place IN 1 .. cardinality(was) LOOP
        CONTINUE WHEN was[place] = became[place];
        IF became[place] = given[place] THEN
            RETURN false;  -- someone had changed it back
        END IF;
        further := further OR NOT is_time[place]
            OR coalesce(given[place], '') <> '' AND NOT pgguard.journal_is_stamp(given[place], became[place], earlier);
    END LOOP;
    RETURN further;
END $$;

-- Whether this login has changed a row by other work since the earlier run, or anyone's journaled
-- work has deleted it. `key` is from pgguard.journal_key(). It looks at the row's last 1,000 changes.
CREATE OR REPLACE FUNCTION pgguard.journal_is_superseded(
    target oid, key text, earlier pgguard.journal_transactions, netted boolean
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT * FROM pgguard.journal_rows
            WHERE relation = target AND row_key = hashtextextended('(' || left(key, -1) || ')' COLLATE "C", 0)
                AND began > earlier.began - interval '10 minutes'
            ORDER BY began DESC LIMIT 1000
        ) AS r
        WHERE r.changed_at > earlier.recorded_at AND (r.before IS DISTINCT FROM r.after OR NOT netted)
            AND r.xid IS DISTINCT FROM pg_current_xact_id_if_assigned()
            AND (
                SELECT t.undone_by IS NULL AND (t.login = earlier.login AND t.undoes IS NULL OR r.after IS NULL)
                FROM pgguard.journal_transactions AS t
                WHERE t.holder = r.xid::text || '@' || extract(epoch FROM r.began)::text
            )
    );
END $$;

-- A table and the partitioned tables above it, nearest first.
CREATE OR REPLACE FUNCTION pgguard.journal_ancestry(relation oid) RETURNS oid[]
LANGUAGE sql STABLE
RETURN relation || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(relation) WHERE relid <> relation);

-- A table's columns, each with its place in today's images and in those of the earlier run, whose
-- entry of pgguard.journal_today() is `layout`. `is_generated` if an insert does not choose its
-- value, for which `parents` are the tables whose new rows it may refer to.
CREATE OR REPLACE FUNCTION pgguard.journal_columns(relation oid, layout jsonb, inserted_into oid[])
RETURNS TABLE (
    name text, place int, old_place int, type text, is_key boolean, is_time boolean, is_derived boolean,
    is_generated boolean, is_insertable boolean, parents oid[], has_generator boolean, is_reference boolean
) LANGUAGE sql STABLE AS $$
    WITH columns AS (
        SELECT a.*, row_number() OVER (ORDER BY attnum)::int AS place, base, attname = ANY (key) AS is_key,
            base IN ('timestamp'::regtype, 'timestamptz'::regtype) AS is_time, ancestry
        FROM pg_attribute AS a, pgguard.journal_base_type(atttypid) AS base,
            pgguard.journal_key_names(relation) AS key, pgguard.journal_ancestry(relation) AS ancestry
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
    )
    SELECT attname::text, place,
        (
            SELECT number::int FROM jsonb_array_elements_text(layout -> 'now') WITH ORDINALITY AS o (name, number)
            WHERE o.name = attname AND layout -> 'types' ->> (number::int - 1) = format_type(atttypid, atttypmod)
        ),
        format_type(base, -1), is_key, is_time, attgenerated <> '',
        attgenerated <> '' OR refers.parents <> '{}' OR own.has_generator
            OR is_key AND base = 'uuid'::regtype AND NOT refers.at_all
                AND (SELECT count(*) = 1 FROM columns WHERE is_key AND NOT is_time),
        -- A trigger could put a secret where the caller's value was.
        own.is_insertable AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgtype & 7 = 7),
        refers.parents, own.has_generator, refers.at_all
    FROM columns AS c, LATERAL (
        SELECT bool_or(has_column_privilege(pgguard.journal_caller(), a.attrelid, a.attnum, 'INSERT')),
            bool_or(a.attidentity <> '' OR strpos(expression, '{SQLVALUEFUNCTION') > 0 OR EXISTS (
                -- A call, not a cast. A setting is the client's own choice.
                SELECT FROM regexp_matches(
                    expression, ':funcid ([0-9]+)(?: [^ ]+){6} :funcformat [03]', 'g') AS id
                WHERE (SELECT provolatile <> 'i' AND proname <> 'current_setting' FROM pg_proc WHERE oid = id[1]::oid)
            ))
        FROM pg_attribute AS a, concat(coalesce(
            (SELECT adbin FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum)),
            (SELECT typdefaultbin FROM pg_type WHERE oid = a.atttypid)
        )) AS expression
        WHERE a.attrelid = ANY (ancestry) AND a.attname = c.attname
    ) AS own (is_insertable, has_generator), LATERAL (
        SELECT count(*) > 0, coalesce(array_agg(confrelid) FILTER (
            WHERE confrelid = ANY (inserted_into) AND confrelid <> ALL (ancestry)
        ), '{}')
        FROM pg_constraint WHERE conrelid = relation AND contype = 'f' AND c.attnum = ANY (conkey)
    ) AS refers (at_all, parents)
$$;

-- Of up to 200 of this transaction's updates and deletes in a table, the share that compounds.
CREATE OR REPLACE FUNCTION pgguard.journal_compare_updates(
    relation oid, earlier pgguard.journal_transactions, old_relation oid, layout jsonb, hidden int[],
    OUT changed bigint, OUT share numeric
) LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    netted constant boolean := hidden = '{}';
    key constant jsonb := (pgguard.journal_layout(relation)).key;
    old_key constant jsonb := to_jsonb(ARRAY(SELECT jsonb_array_elements(layout -> 'key') ORDER BY 1));
    c record;
BEGIN
    SELECT coalesce(array_agg(place ORDER BY place), '{}') AS places,
        coalesce(array_agg(old_place ORDER BY place), '{}') AS old_places,
        array_agg(is_time ORDER BY place) AS is_time, array_agg(is_key ORDER BY place) AS is_key
    INTO c FROM pgguard.journal_columns(relation, layout, '{}') WHERE place <> ALL (hidden) AND NOT is_derived;

    SET LOCAL enable_nestloop = off;  -- the planner takes any transaction for a small one
    -- With no key, a row is known by its values.
    WITH present AS MATERIALIZED (
        SELECT before, after, count(*) OVER () AS total,
            CASE key WHEN '[]' THEN pgguard.journal_pick(before, c.places)::text
                ELSE pgguard.journal_key(before, key) END COLLATE "C" AS id
        FROM pgguard.journal_changes(transaction_timestamp(), pg_current_xact_id_if_assigned(), relation, key, netted)
        WHERE before IS NOT NULL AND half IS DISTINCT FROM 'new'
    ), sample AS MATERIALIZED (
        SELECT * FROM present ORDER BY hashtext(id) LIMIT 200
    ), past AS MATERIALIZED (
        SELECT before, after,
            CASE key WHEN '[]' THEN pgguard.journal_pick(after, c.old_places)::text
                ELSE pgguard.journal_key(after, old_key) END COLLATE "C" AS id
        FROM pgguard.journal_changes(earlier.began, earlier.xid, old_relation, old_key, netted)
        WHERE after IS NOT NULL AND half IS DISTINCT FROM 'old'
    ), gifts AS (
        SELECT id, array_agg(value ORDER BY number) AS given, bool_or(value IS NOT NULL AND NOT c.is_key[number]) AS is_seen
        FROM (
            SELECT id, number, max(became) FILTER (WHERE was IS DISTINCT FROM became) AS value
            FROM past LEFT JOIN LATERAL unnest(
                pgguard.journal_pick(before, c.old_places), pgguard.journal_pick(after, c.old_places)
            ) WITH ORDINALITY AS f (was, became, number) ON true
            WHERE id IN (SELECT id FROM sample) GROUP BY id, number
        ) AS fields
        GROUP BY id
    )
    SELECT coalesce(max(total), 0), coalesce(avg(CASE
        WHEN gifts.id IS NULL THEN false
        -- Where all that the earlier run wrote is hidden, to touch the row again must count.
        WHEN after IS NOT NULL AND (netted OR is_seen) AND NOT pgguard.journal_goes_further(
            given, pgguard.journal_pick(before, c.places), pgguard.journal_pick(after, c.places), c.is_time, earlier
        ) THEN false
        ELSE key = '[]' OR NOT pgguard.journal_is_superseded(relation, sample.id, earlier, netted)
    END::int), 0) INTO changed, share
    FROM sample LEFT JOIN gifts ON gifts.id = sample.id;
END $$;

-- A query that counts how many of the rows in $1 a table still has, or null if the caller cannot read
-- them. $1 is a JSON array, with each row's fields in `names`, and last how many times it must be
-- there. A table with no key is read whole, so only up to 32 MiB.
CREATE OR REPLACE FUNCTION pgguard.journal_presence_query(relation oid, names text[], types text[], has_key boolean)
RETURNS text LANGUAGE plpgsql STABLE AS $function$
DECLARE
    caller constant name := pgguard.journal_caller();
    source text;
BEGIN
    SELECT concat(CASE relkind WHEN 'r' THEN 'ONLY ' END, c.oid::regclass) INTO source
    FROM unnest(pgguard.journal_ancestry(relation)) WITH ORDINALITY AS a (id, distance),
        LATERAL (SELECT oid, relkind, relnamespace FROM pg_class WHERE oid = id OFFSET 0) AS c
    WHERE has_schema_privilege(caller, relnamespace, 'USAGE') AND pgguard.journal_sees_all_rows(c.oid)
        AND (SELECT bool_and(has_column_privilege(caller, c.oid, name, 'SELECT')) FROM unnest(names) AS name)
        AND (has_key OR 32 * 1024 * 1024 >= coalesce(
            (SELECT sum(pg_relation_size(relid)) FROM pg_partition_tree(c.oid)), pg_relation_size(c.oid)))
    ORDER BY distance LIMIT 1;
    IF source IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT CASE WHEN has_key THEN format(
            'SELECT count(*) FROM jsonb_array_elements($1) AS x WHERE (SELECT true FROM %s AS t WHERE %s LIMIT 1)',
            source, string_agg(format('t.%I = (x ->> %s)::%s', name, number - 1, type), ' AND ')
        ) ELSE format(
            'SELECT count(*) FROM jsonb_array_elements($1) AS x JOIN ('
            ' SELECT concat(ROW(%2$s)) COLLATE "C", count(*) FROM %1$s AS t WHERE concat(ROW(%2$s)) COLLATE "C"'
            ' IN (SELECT concat(ROW(%3$s)) FROM jsonb_array_elements($1) AS x) GROUP BY 1'
            ') AS found (image, times) ON image = concat(ROW(%3$s)) AND times >= (x ->> -1)::bigint',
            source, string_agg(format('t.%I', name), ', '), string_agg(format('x ->> %s', number - 1), ', ')
        ) END
        FROM unnest(names, types) WITH ORDINALITY AS c (name, type, number)
    );
END $function$;

-- Of this transaction's inserts into a table, `sampled` are looked at, and `repeated` of those have
-- a twin in the earlier run. If there is a `query`, it tells how many of the `twins` are still there.
CREATE OR REPLACE FUNCTION pgguard.journal_compare_inserts(
    relation oid, earlier pgguard.journal_transactions, old_relation oid, layout jsonb, hidden int[],
    inserted_into oid[], OUT inserted bigint, OUT sampled bigint, OUT repeated bigint, OUT query text,
    OUT twins jsonb, OUT parents oid[]
) LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    netted constant boolean := hidden = '{}';
    key constant jsonb := (pgguard.journal_layout(relation)).key;
    old_key constant jsonb := to_jsonb(ARRAY(SELECT jsonb_array_elements(layout -> 'key') ORDER BY 1));
    c record;
BEGIN
    WITH columns AS (
        SELECT *, NOT is_generated AND (place <> ALL (hidden) OR is_insertable) AS is_compared,
            is_key OR key = '[]' AS identifies
        FROM pgguard.journal_columns(relation, layout, inserted_into) WHERE old_place IS NOT NULL ORDER BY place
    )
    SELECT ARRAY(SELECT place FROM columns WHERE is_compared AND NOT is_time) AS places,
        ARRAY(SELECT old_place FROM columns WHERE is_compared AND NOT is_time) AS old_places,
        ARRAY(SELECT place FROM columns WHERE is_compared AND is_time) AS times,
        ARRAY(SELECT old_place FROM columns WHERE is_compared AND is_time) AS old_times,
        ARRAY(SELECT place FROM columns WHERE identifies AND (is_key OR NOT is_derived)) AS ids,
        ARRAY(SELECT old_place FROM columns WHERE identifies AND (is_key OR NOT is_derived)) AS old_ids,
        ARRAY(SELECT name FROM columns WHERE identifies AND (is_key OR NOT is_derived)) AS names,
        ARRAY(SELECT type FROM columns WHERE identifies AND (is_key OR NOT is_derived)) AS types,
        ARRAY(SELECT DISTINCT unnest(columns.parents) FROM columns) AS parents
    INTO c;
    parents := c.parents;
    query := pgguard.journal_presence_query(relation, c.names, c.types, key <> '[]');

    SET LOCAL enable_nestloop = off;
    -- Rows with equal values pair off in the order of their times.
    WITH present AS MATERIALIZED (
        SELECT fields, times, id, row_number() OVER (PARTITION BY fields ORDER BY times) AS number,
            count(*) OVER () AS total
        FROM pgguard.journal_changes(transaction_timestamp(), pg_current_xact_id_if_assigned(), relation, key, netted),
            pgguard.journal_pick(after, c.places) AS fields, pgguard.journal_pick(after, c.times) AS times,
            pgguard.journal_pick(after, c.ids) AS id
        WHERE before IS NULL
    ), sample AS MATERIALIZED (
        SELECT * FROM present ORDER BY hashtextextended(fields::text, number) LIMIT 200
    ), past AS MATERIALIZED (
        SELECT fields, times, after, row_number() OVER (PARTITION BY fields ORDER BY times) AS number
        FROM pgguard.journal_changes(earlier.began, earlier.xid, old_relation, old_key, netted),
            pgguard.journal_pick(after, c.old_places) AS fields, pgguard.journal_pick(after, c.old_times) AS times
        WHERE before IS NULL AND EXISTS (SELECT FROM sample)
    ), pairs AS MATERIALIZED (
        SELECT pgguard.journal_pick(after, c.old_ids) AS id, after, sample.times, past.times AS old_times
        FROM sample JOIN past USING (fields, number)
    ), found AS (
        SELECT id, coalesce(own.times, 0) + row_number() OVER (PARTITION BY id) AS needed
        FROM pairs LEFT JOIN (SELECT id, count(*) AS times FROM present GROUP BY id) AS own USING (id)
        WHERE NOT EXISTS (
            SELECT FROM unnest(old_times, pairs.times) AS t (was, became)
            WHERE was <> became AND NOT pgguard.journal_is_stamp(was, became, earlier)
        ) AND (
            -- If this transaction could take the twin's key, the twin is gone.
            key = '[]' OR own.times IS NULL
                AND NOT pgguard.journal_is_superseded(relation, pgguard.journal_key(after, old_key), earlier, netted)
        )
    )
    SELECT (SELECT coalesce(max(total), 0) FROM sample), (SELECT count(*) FROM sample), count(*),
        jsonb_agg(
            to_jsonb(ARRAY(SELECT pgguard.journal_value(unnest(id)))) || to_jsonb(needed)
        ) FILTER (WHERE query IS NOT NULL)
    INTO inserted, sampled, repeated, twins FROM found;
END $$;

-- All that the journal can tell, as a JSON array with an object for each table. `twins` holds only
-- values of columns that the caller can read in every row.
CREATE OR REPLACE FUNCTION pgguard.journal_compare(earlier_holder text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET TimeZone = 'UTC'
SET enable_seqscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    earlier pgguard.journal_transactions;
    layouts jsonb;
    changed oid[];
    updated oid[];  -- or deleted from
    inserted_into oid[];
    t record;
    hidden int[];
    entry jsonb;
    tables jsonb := '[]';
BEGIN
    SELECT * INTO earlier FROM pgguard.journal_transactions WHERE holder = earlier_holder;
    IF earlier.login <> session_user::text OR FOUND AND NOT pgguard.is_own(earlier.principal) THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: that run is another role''s, or another principal''s';
    ELSIF NOT FOUND OR earlier.pruned AND earlier.undone_by IS NULL
        OR earlier.holder = pgguard.holder(pg_current_xact_id_if_assigned())
    THEN
        RETURN NULL;
    END IF;
    layouts := CASE WHEN earlier.undone_by IS NULL THEN pgguard.journal_today(earlier) END;

    SELECT array_agg(DISTINCT relation), array_agg(relation) FILTER (WHERE updates),
        array_agg(ancestor) FILTER (WHERE inserts)
    INTO changed, updated, inserted_into
    FROM (
        SELECT relation, bool_or(before IS NULL) AS inserts, bool_or(before IS NOT NULL) AS updates
        FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id_if_assigned()) GROUP BY relation
    ) AS r, unnest(pgguard.journal_ancestry(relation)) AS ancestor;

    FOR t IN
        SELECT relation, l.key::oid AS old_relation, l.value AS layout
        FROM unnest(changed) AS relation
        LEFT JOIN jsonb_each(layouts) AS l ON (l.value ->> 'relation')::oid = relation
        -- Images from before and after a change of columns cannot be told apart.
        WHERE (l.value -> 'altered')::boolean IS NOT TRUE
    LOOP
        entry := jsonb_build_object(
            'relation', t.relation, 'ancestry', pgguard.journal_ancestry(t.relation), 'changed', 0, 'share', 0,
            'inserted', ((t.relation = ANY (inserted_into)) IS TRUE)::int);
        IF t.layout IS NOT NULL THEN
            hidden := pgguard.journal_unreadable(t.relation, (pgguard.journal_layout(t.relation)).columns, true);
            IF t.relation = ANY (updated) THEN
                entry := entry || to_jsonb(
                    pgguard.journal_compare_updates(t.relation, earlier, t.old_relation, t.layout, hidden));
            END IF;
            IF t.relation = ANY (inserted_into) THEN
                entry := entry || to_jsonb(pgguard.journal_compare_inserts(
                    t.relation, earlier, t.old_relation, t.layout, hidden, inserted_into));
            END IF;
        END IF;
        tables := tables || entry;
    END LOOP;
    RETURN tables;
END $$;

-- By oid, the share of this transaction's changed rows that compound the run with this holder. Null
-- if the journal does not have that run. It is no SECURITY DEFINER, since it reads the application's
-- tables, and it prints their values as the recorders do.
CREATE OR REPLACE FUNCTION pgguard.compare_runs(earlier_holder text) RETURNS json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off SET array_nulls = on AS $$
DECLARE
    compared constant jsonb := pgguard.journal_compare(earlier_holder);
    t jsonb;
    still_there bigint;
    tables jsonb := '[]';
BEGIN
    IF compared IS NULL THEN
        RETURN NULL;
    END IF;
    FOR t IN SELECT jsonb_array_elements(compared) LOOP
        still_there := t ->> 'repeated';
        IF t ->> 'twins' IS NOT NULL THEN
            BEGIN
                EXECUTE t ->> 'query' INTO still_there USING t -> 'twins';
            EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
                -- The key's type or operator is out of the caller's reach.
            END;
        END IF;
        tables := tables || (t - 'twins' || jsonb_build_object(
            'again', coalesce(still_there / nullif((t ->> 'sampled')::numeric, 0), 0)));
    END LOOP;

    -- The lines of an order repeat the earlier run's only as far as the order does.
    RETURN (
        WITH RECURSIVE each AS (
            SELECT * FROM jsonb_to_recordset(tables) AS (
                relation oid, ancestry oid[], parents oid[], changed bigint, share numeric, inserted bigint,
                again numeric)
        ), above (relation, parent) AS (
            SELECT relation, unnest(parents) FROM each
            UNION
            SELECT above.relation, unnest(parents) FROM above JOIN each ON parent = ANY (ancestry)
        )
        SELECT coalesce(json_object_agg(relation, round(coalesce(
            (changed * share + inserted * least(again, (
                SELECT min((SELECT sum(p.inserted * p.again) / nullif(sum(p.inserted), 0) FROM each AS p
                    WHERE parent = ANY (p.ancestry)))
                FROM above WHERE above.relation = each.relation
            ))) / nullif(changed + inserted, 0), 0), 2)), '{}')
        FROM each
    );
END $$;
