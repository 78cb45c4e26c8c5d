-- Recording rows, and finding them again.

CREATE OR REPLACE FUNCTION pgguard.journal_start() RETURNS text
LANGUAGE sql
RETURN set_config('pgguard.journal', 'on', true);

CREATE OR REPLACE FUNCTION pgguard.journal_is_on() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('pgguard.journal', true) IS NOT DISTINCT FROM 'on';

CREATE OR REPLACE FUNCTION pgguard.journal_is_chained() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') = 'serializable';

-- The first half of the advisory lock that says "a row of this table went unrecorded". Unlike a
-- setting, the lock cannot be taken back, except by rolling back that row too.
CREATE OR REPLACE FUNCTION pgguard.journal_gap() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN x'70676a6c'::int;

-- Under SERIALIZABLE, a search of the index would leave a predicate lock on the page into which
-- every other journaled transaction inserts. So there each row points at the one before it, a
-- setting points at the last, and they are fetched by address, which locks nothing.
CREATE OR REPLACE FUNCTION pgguard.journal_at(address tid) RETURNS pgguard.journal_rows
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_tidscan = on AS $$
DECLARE
    found_row pgguard.journal_rows;
BEGIN
    SELECT * INTO found_row FROM pgguard.journal_rows WHERE ctid = address;
    IF (found_row.began, found_row.xid) = (transaction_timestamp(), pg_current_xact_id_if_assigned()) THEN
        RETURN found_row;
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_head() RETURNS tid
LANGUAGE sql STABLE
RETURN nullif(current_setting('pgguard.journal_head', true), '')::tid;

-- Adds a row after the head, and gives its address. A client can move the head, but then the next
-- number is taken, and the answer is null.
CREATE OR REPLACE FUNCTION pgguard.journal_link(relation oid, before text, after text) RETURNS tid
LANGUAGE plpgsql AS $$
DECLARE
    head constant tid := pgguard.journal_head();
    last_link constant int := (pgguard.journal_at(head)).link;
    address tid;
BEGIN
    INSERT INTO pgguard.journal_rows VALUES (
        transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), relation, before, after,
        coalesce(last_link, 0) + 1, CASE WHEN last_link IS NOT NULL THEN head END
    ) ON CONFLICT DO NOTHING RETURNING ctid INTO address;
    RETURN address;
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_chain() RETURNS SETOF pgguard.journal_rows
LANGUAGE plpgsql STABLE ROWS 10 AS $$
DECLARE
    each_row pgguard.journal_rows := pgguard.journal_at(pgguard.journal_head());
BEGIN
    WHILE each_row.link IS NOT NULL LOOP
        RETURN NEXT each_row;
        each_row := pgguard.journal_at(each_row.previous);
    END LOOP;
END $$;

-- Whether the head really is the last row. Only a write can tell, so a probe is added and removed.
CREATE OR REPLACE FUNCTION pgguard.journal_chain_is_whole() RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_tidscan = on AS $$
DECLARE
    probe tid;
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RETURN NOT EXISTS (
            SELECT FROM pg_locks
            WHERE (pid, relation, mode)
                = (pg_backend_pid(), 'pgguard.journal_rows'::regclass, 'RowExclusiveLock')
        );
    END IF;
    probe := pgguard.journal_link(0, NULL, NULL);
    DELETE FROM pgguard.journal_rows WHERE ctid = probe;
    RETURN probe IS NOT NULL;
END $$;

-- The trigger. Its WHEN clause skips it on a connection that has never heard of the setting. Once
-- set, a setting can be emptied but not removed, so no row gets past unnoticed.
CREATE OR REPLACE FUNCTION pgguard.journal_record() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off AS $$
DECLARE
    address tid;
BEGIN
    IF NOT pgguard.journal_is_on() THEN
        IF pg_try_advisory_xact_lock_shared(pgguard.journal_gap(), TG_RELID::int) THEN
            RETURN NULL;
        END IF;
    END IF;

    -- concat() calls the output function. A cast could be the table owner's code.
    IF NOT pgguard.journal_is_chained() THEN
        INSERT INTO pgguard.journal_rows VALUES (
            transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), TG_RELID,
            nullif(concat(OLD), ''), nullif(concat(NEW), ''));
        RETURN NULL;
    END IF;

    address := pgguard.journal_link(TG_RELID, nullif(concat(OLD), ''), nullif(concat(NEW), ''));
    IF address IS NULL THEN
        PERFORM pg_advisory_xact_lock_shared(pgguard.journal_gap(), TG_RELID::int);
    ELSE
        PERFORM set_config('pgguard.journal_head', address::text, true);
    END IF;
    RETURN NULL;
END $$;

-- A transaction's rows. This and the other set-returning SQL functions are inlined into their callers.
CREATE OR REPLACE FUNCTION pgguard.journal_rows_of(began timestamptz, xid xid8)
RETURNS SETOF pgguard.journal_rows LANGUAGE sql STABLE AS $$
    SELECT * FROM pgguard.journal_rows AS r
    WHERE r.began = $1 AND r.xid = $2
        AND NOT (pgguard.journal_is_chained() AND $1 = transaction_timestamp())
    UNION ALL
    SELECT * FROM pgguard.journal_chain()
    WHERE pgguard.journal_is_chained() AND $1 = transaction_timestamp()
$$;

-- The net changes: equal images cancel, and the rest pair by key. `tables` gives each oid's key.
CREATE OR REPLACE FUNCTION pgguard.journal_net(began timestamptz, xid xid8, tables jsonb)
RETURNS TABLE (relation oid, before text, after text, times bigint) LANGUAGE sql STABLE AS $$
    SELECT relation, min(image) FILTER (WHERE gain < 0), min(image) FILTER (WHERE gain > 0), max(abs(gain))
    FROM (
        SELECT relation, image, sum(sign) AS gain
        FROM pgguard.journal_rows_of($1, $2), LATERAL (VALUES (before, -1), (after, 1)) AS v (image, sign)
        WHERE image IS NOT NULL
        GROUP BY relation, image HAVING sum(sign) <> 0
    ) AS remaining
    GROUP BY relation, pgguard.journal_key(image, tables #> ARRAY[relation::text, 'key'])
$$;

-- Up to `most` changed rows of each table. Where columns are hidden, rows are not netted: which of
-- them cancel would tell whether a guess at a hidden value was right.
CREATE OR REPLACE FUNCTION pgguard.journal_sample_of(began timestamptz, xid xid8, tables jsonb, most int)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH changes AS (
            SELECT relation, before, after, NULL::timestamptz AS changed_at
            FROM pgguard.journal_net(began, xid, tables), generate_series(1, least(times, most))
            WHERE tables #> ARRAY[relation::text, 'hidden'] = '[]'
            UNION ALL
            SELECT relation, before, after, changed_at FROM pgguard.journal_rows_of(began, xid)
            WHERE tables #> ARRAY[relation::text, 'hidden'] <> '[]'
        ), numbered AS (
            SELECT *, row_number() OVER (
                PARTITION BY relation
                ORDER BY changed_at, CASE WHEN changed_at IS NULL THEN coalesce(before, after) END
            ) AS number
            FROM changes
        ), samples AS (
            SELECT t ->> 'name' AS name, t -> 'columns' AS columns, t -> 'key' AS key,
                t -> 'hidden' AS hidden, jsonb_agg(jsonb_build_object(
                    'action', CASE
                        WHEN before IS NULL THEN 'insert' WHEN after IS NULL THEN 'delete' ELSE 'update'
                    END,
                    'before', pgguard.journal_shown(before, t -> 'columns', t -> 'hidden'),
                    'after', pgguard.journal_shown(after, t -> 'columns', t -> 'hidden')
                ) ORDER BY number) AS rows
            FROM numbered, jsonb_extract_path(tables, relation::text) AS t
            WHERE number <= most GROUP BY t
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
