-- Recording rows, and finding them again.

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
CREATE OR REPLACE FUNCTION pgguard.journal_link(relation oid, before text, after text, row_key bigint, replaced xid)
RETURNS tid LANGUAGE plpgsql AS $$
DECLARE
    head constant tid := pgguard.journal_head();
    last_link constant int := (pgguard.journal_at(head)).link;
    address tid;
BEGIN
    INSERT INTO pgguard.journal_rows VALUES (
        transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), relation, before, after,
        coalesce(last_link, 0) + 1, CASE WHEN last_link IS NOT NULL THEN head END, row_key, replaced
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
    probe := pgguard.journal_link(0, NULL, NULL, NULL, NULL);
    DELETE FROM pgguard.journal_rows WHERE ctid = probe;
    RETURN probe IS NOT NULL;
END $$;

-- What a recorder calls under SERIALIZABLE.
CREATE OR REPLACE FUNCTION pgguard.journal_extend_chain(
    relation oid, before text, after text, row_key bigint, replaced xid DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    address constant tid := pgguard.journal_link(relation, before, after, row_key, replaced);
BEGIN
    IF address IS NULL THEN
        PERFORM pg_advisory_xact_lock_shared(pgguard.journal_gap(), relation::int);
    ELSE
        PERFORM set_config('pgguard.journal_head', address::text, true);
    END IF;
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
