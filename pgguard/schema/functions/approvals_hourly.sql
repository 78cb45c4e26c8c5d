-- The hourly count of rows that each role commits without approval. See migrations/3_approvals.sql.

-- False if the mark is taken. If its taker has not committed yet, this waits for it.
-- Under SERIALIZABLE, ON CONFLICT would count as a read of the mark, and abort later commits.
CREATE OR REPLACE FUNCTION pgguard.take_mark(mark bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pgguard.approval_marks VALUES (session_user, mark);
    RETURN true;
EXCEPTION WHEN unique_violation THEN
    RETURN false;
END $$;

-- Counts rows towards the hour unless they pass the limit. Returns the rows counted before them.
CREATE OR REPLACE FUNCTION pgguard.tally(more numeric, most bigint) RETURNS numeric
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    this_minute constant timestamptz := date_trunc('minute', clock_timestamp(), 'UTC');
    since constant timestamptz := this_minute - interval '1 hour';
    serial constant boolean := current_setting('transaction_isolation') = 'serializable';
    rows_per_mark constant numeric := ceil(most / 1000.0);
    -- Rounded up or down by chance, so that many small commits take their fair share.
    marks constant int := floor(least(more, most) / rows_per_mark + random());
    counted numeric;
    mark bigint;
    lane numeric;
BEGIN
    SELECT coalesce(sum(changed) FILTER (WHERE minute >= since), 0), coalesce(max(last_mark), 0)
    INTO counted, mark
    FROM (
        TABLE pgguard.approval_tally UNION ALL SELECT * FROM pgguard.approval_tally_unsettled WHERE NOT serial
    ) AS t
    WHERE login = session_user::text;

    -- Each mark that is taken beyond those in sight stands for rows that are not in sight either.
    WHILE marks > 0 AND counted + more <= most LOOP
        mark := mark + 1;
        EXIT WHEN pgguard.take_mark(mark);
        counted := counted + rows_per_mark;
    END LOOP;
    IF counted + more > most THEN
        RETURN counted;
    ELSIF marks > 1 THEN
        INSERT INTO pgguard.approval_marks SELECT session_user, generate_series(mark + 1, mark + marks - 1)
        ON CONFLICT DO NOTHING;
        mark := mark + marks - 1;
    END IF;

    IF serial THEN
        -- A second round happens if this backend's row is settled just as we reach it.
        FOR round IN 1..2 LOOP
            BEGIN
                INSERT INTO pgguard.approval_tally_unsettled AS t
                VALUES (session_user, this_minute, pg_backend_pid(), more, mark)
                ON CONFLICT (login, minute, backend)
                DO UPDATE SET changed = t.changed + more, last_mark = greatest(t.last_mark, mark);
                EXIT;
            EXCEPTION WHEN serialization_failure THEN
                IF round = 2 THEN
                    RAISE;
                END IF;
            END;
        END LOOP;
    ELSE
        INSERT INTO pgguard.approval_tally AS t VALUES (session_user, this_minute, pg_backend_pid(), more, mark)
        ON CONFLICT (login, minute, backend)
        DO UPDATE SET changed = t.changed + more, last_mark = greatest(t.last_mark, mark)
        RETURNING t.changed INTO lane;
        IF lane = more THEN  -- the table has grown by a row
            PERFORM pgguard.forget_tally();
        END IF;
    END IF;
    RETURN counted;
END $$;

-- Call it only once a newer row holds the last mark.
CREATE OR REPLACE FUNCTION pgguard.forget_tally() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    WITH forgotten AS (
        DELETE FROM pgguard.approval_tally WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM pgguard.approval_tally
            WHERE login = session_user::text AND minute < now() - interval '61 minutes'
            LIMIT 100 FOR UPDATE SKIP LOCKED
        ))
        RETURNING last_mark
    )
    DELETE FROM pgguard.approval_marks WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.approval_marks
        WHERE login = session_user::text AND mark <= (SELECT max(last_mark) FROM forgotten)
        FOR UPDATE SKIP LOCKED
    ));
EXCEPTION WHEN serialization_failure THEN  -- another transaction has just done it
END $$;

CREATE OR REPLACE FUNCTION pgguard.settle_tally() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_read_committed();
    WITH moved AS (
        DELETE FROM pgguard.approval_tally_unsettled WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM pgguard.approval_tally_unsettled
            WHERE login = session_user::text FOR UPDATE SKIP LOCKED
        ))
        RETURNING minute, changed, last_mark
    )
    INSERT INTO pgguard.approval_tally AS t
    SELECT session_user, minute, pg_backend_pid(), sum(changed), max(last_mark) FROM moved GROUP BY minute
    ON CONFLICT (login, minute, backend)
    DO UPDATE SET changed = t.changed + excluded.changed, last_mark = greatest(t.last_mark, excluded.last_mark);
    IF FOUND THEN
        PERFORM pgguard.forget_tally();
    END IF;
END $$;
