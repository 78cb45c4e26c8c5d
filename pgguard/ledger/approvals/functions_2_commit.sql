-- What the proxy asks at COMMIT. calls.py says what each parameter and answer means.

-- Counts rows towards the hour unless they pass the limit. Returns the rows counted before them.
CREATE OR REPLACE FUNCTION pgguard.tally(more numeric, most bigint) RETURNS numeric
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    this_minute constant timestamptz := date_trunc('minute', clock_timestamp(), 'UTC');
    since constant timestamptz := this_minute - interval '1 hour';
    serial constant boolean := current_setting('transaction_isolation') = 'serializable';
    counted numeric;
    lane numeric;
BEGIN
    IF serial THEN
        SELECT coalesce(sum(t.changed), 0) INTO counted
        FROM pgguard.approval_tally AS t
        WHERE t.login = session_user::text AND t.minute >= since;
    ELSE
        SELECT coalesce(sum(t.changed), 0) INTO counted
        FROM (TABLE pgguard.approval_tally UNION ALL TABLE pgguard.approval_tally_unsettled) AS t
        WHERE t.login = session_user::text AND t.minute >= since;
    END IF;

    IF counted + more > most THEN
        RETURN counted;
    ELSIF serial THEN
        -- A second round happens if this backend's row is settled just as we reach it.
        FOR round IN 1..2 LOOP
            BEGIN
                INSERT INTO pgguard.approval_tally_unsettled AS t
                VALUES (session_user, this_minute, pg_backend_pid(), more)
                ON CONFLICT (login, minute, backend)
                DO UPDATE SET changed = t.changed + excluded.changed;
                EXIT;
            EXCEPTION WHEN serialization_failure THEN
                IF round = 2 THEN
                    RAISE;
                END IF;
            END;
        END LOOP;
    ELSE
        INSERT INTO pgguard.approval_tally AS t
        VALUES (session_user, this_minute, pg_backend_pid(), more)
        ON CONFLICT (login, minute, backend) DO UPDATE SET changed = t.changed + excluded.changed
        RETURNING t.changed INTO lane;
        IF lane = more THEN  -- the table has grown by a row
            PERFORM pgguard.forget_tally();
        END IF;
    END IF;
    RETURN counted;
END $$;

CREATE OR REPLACE FUNCTION pgguard.forget_tally() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM pgguard.approval_tally WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.approval_tally
        WHERE login = session_user::text AND minute < now() - interval '61 minutes'
        LIMIT 100 FOR UPDATE SKIP LOCKED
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
        RETURNING minute, changed
    )
    INSERT INTO pgguard.approval_tally AS t
    SELECT session_user, minute, pg_backend_pid(), sum(changed) FROM moved GROUP BY minute
    ON CONFLICT (login, minute, backend) DO UPDATE SET changed = t.changed + excluded.changed;
    PERFORM pgguard.forget_tally();
END $$;

-- Uses up an approval. False if a transaction that committed has done so, seen by us or not.
CREATE OR REPLACE FUNCTION pgguard.take_ticket(r pgguard.approval_requests, receipt_id text)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    hint text;
BEGIN
    INSERT INTO pgguard.approval_uses VALUES (r.ticket, r.id, receipt_id, clock_timestamp())
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
EXCEPTION WHEN serialization_failure THEN
    -- Only a failure among the client's own reads and writes has a hint. That one proves nothing.
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    IF hint <> '' THEN
        RAISE;
    END IF;
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION pgguard.ask_approval(
    digest text, changes jsonb, destroyed jsonb, wanted boolean, hourly_limit bigint,
    fresh_key boolean, receipt_id text,
    OUT answer text, OUT id text, OUT detail text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    taken boolean;
    changed numeric;
    counted numeric;
BEGIN
    IF num_nulls(digest, changes, destroyed, wanted, fresh_key, receipt_id) > 0 THEN
        RAISE null_value_not_allowed USING MESSAGE = 'pgguard: only the hourly limit may be null';
    END IF;

    SELECT * INTO r FROM pgguard.approval_requests AS q
    WHERE q.login = session_user::text AND q.digest = ask_approval.digest
        AND q.replaced_by IS NULL AND q.expires_at > clock_timestamp();
    IF FOUND THEN
        id := r.id;
        IF r.approved IS NULL THEN
            answer := 'pending';
            RETURN;
        ELSIF NOT r.approved THEN
            answer := 'denied';
            detail := r.note;
            RETURN;
        END IF;

        PERFORM pgguard.check_size('receipt id', receipt_id, 200),
            pgguard.check_changes(changes), pgguard.check_texts('destroyed', destroyed);
        BEGIN
            taken := pgguard.take_ticket(r, receipt_id);
            detail := pgguard.approval_excess(r, changes, destroyed);
            IF taken AND detail IS NOT NULL THEN
                RAISE SQLSTATE 'PGG00';  -- puts the ticket back
            END IF;
        EXCEPTION WHEN SQLSTATE 'PGG00' THEN
            answer := 'exceeded';
            RETURN;
        END;
        IF taken THEN
            answer := 'approved';
            RETURN;
        ELSIF NOT fresh_key THEN
            answer := 'applied';
            detail := (SELECT u.receipt_id FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket);
            RETURN;
        END IF;
        id := NULL;
        detail := NULL;
    END IF;

    answer := CASE WHEN wanted THEN 'wanted' ELSE 'free' END;
    IF hourly_limit IS NOT NULL AND NOT wanted THEN
        PERFORM pgguard.check_changes(changes);
        changed := (SELECT sum(t.changed) FROM pgguard.rows_by_table(changes) AS t);
        IF changed > 0 THEN
            counted := pgguard.tally(changed, hourly_limit);
            IF counted + changed > hourly_limit THEN
                answer := 'hourly';
                detail := counted;
            ELSIF current_setting('transaction_isolation') = 'serializable' THEN
                answer := 'free_then_settle';
            END IF;
        END IF;
    END IF;
END $$;
