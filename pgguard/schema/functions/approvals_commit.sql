-- What the proxy asks at COMMIT. approval_calls.py says what each parameter and answer means.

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

-- Counts a batch against its approval, and gives the rows of all so far. The ticket goes with the
-- last row. A batch that has the same number waits here for this one's end.
CREATE OR REPLACE FUNCTION pgguard.take_batch(r pgguard.approval_requests, more numeric, receipt_id text)
RETURNS numeric LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    latest pgguard.approval_batches;
    so_far numeric;
BEGIN
    LOOP
        SELECT * INTO latest FROM pgguard.approval_batches WHERE request = r.id ORDER BY number DESC LIMIT 1;
        so_far := coalesce(latest.total, 0) + more;
        INSERT INTO pgguard.approval_batches
        VALUES (r.id, coalesce(latest.number, 0) + 1, so_far, receipt_id, clock_timestamp())
        ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    IF so_far = r.batches_up_to THEN
        PERFORM pgguard.take_ticket(r, receipt_id);
    END IF;
    RETURN so_far;
END $$;

-- Uses an approval if the work stays within it. `answer` is 'approved', 'applied' if the approval was
-- used before, or 'exceeded'. `work` is as for pgguard.approval_compare().
CREATE OR REPLACE FUNCTION pgguard.use_approval(
    r pgguard.approval_requests, work text, relations oid[], changes jsonb, destroyed jsonb, receipt_id text,
    OUT answer text, OUT differences jsonb, OUT is_same_job boolean
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Work that counts no row, such as DDL, must not go on for ever.
    more constant numeric := (SELECT greatest(sum(changed), 1) FROM pgguard.rows_by_action(changes));
    so_far numeric;
BEGIN
    IF r.batches_up_to IS NULL THEN
        IF NOT pgguard.take_ticket(r, receipt_id) THEN
            answer := 'applied';
            RETURN;
        END IF;
    ELSIF EXISTS (SELECT FROM pgguard.approval_uses WHERE ticket = r.ticket) THEN
        answer := 'applied';
        RETURN;
    END IF;

    SELECT * INTO differences, is_same_job FROM pgguard.approval_compare(r, work, relations, changes, destroyed);
    IF differences = '[]' AND r.batches_up_to IS NOT NULL THEN
        so_far := pgguard.take_batch(r, more, receipt_id);
        IF so_far > r.batches_up_to THEN
            differences := jsonb_build_array(jsonb_build_object('kind', 'work', 'words', format(
                'its batches would come to %s, and the approval is for %s',
                pgguard.approval_rows(so_far::bigint), pgguard.approval_rows(r.batches_up_to))));
        END IF;
    END IF;
    IF differences <> '[]' THEN
        RAISE SQLSTATE 'PGG00';  -- puts back what was taken
    END IF;
    answer := 'approved';
EXCEPTION WHEN SQLSTATE 'PGG00' THEN
    answer := 'exceeded';
END $$;

-- Where work stands under one request. `answer` is null if that request has no bearing on it.
CREATE OR REPLACE FUNCTION pgguard.standing_under(
    r pgguard.approval_requests, work text, relations oid[], changes jsonb, destroyed jsonb, is_new boolean,
    receipt_id text, OUT answer text, OUT detail text, OUT holder text
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    used record;
BEGIN
    PERFORM pgguard.check_size('receipt id', receipt_id, 200),
        pgguard.check_changes(changes), pgguard.check_texts('destroyed', destroyed);
    IF r.approved IS NOT FALSE AND NOT pgguard.hold_request(r.id) THEN
        RETURN;  -- withdrawn
    ELSIF r.approved IS NULL THEN
        answer := 'pending';
        detail := r.why_not_replayable;
    ELSIF NOT r.approved THEN
        answer := 'denied';
        detail := r.note;
    ELSE
        used := pgguard.use_approval(r, work, relations, changes, destroyed, receipt_id);
        answer := used.answer;
        IF answer = 'exceeded' THEN
            answer := CASE
                WHEN NOT used.is_same_job THEN 'similar'
                WHEN work IS NULL AND r.binding @> '{"reads_back": true}' AND used.differences @> '[{"kind": "reference"}]'
                THEN 'stale'
                ELSE answer
            END;
            detail := used.differences;
        END IF;
        IF answer <> 'applied' THEN
            RETURN;
        ELSIF is_new THEN
            answer := NULL;
            RETURN;
        END IF;
        detail := (SELECT u.receipt_id FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket);
        SELECT CASE WHEN t.undone_by IS NULL THEN t.holder ELSE 'undone' END INTO holder
        FROM pgguard.journal_transactions AS t WHERE t.receipt_id = detail AND t.login = session_user::text;
        r.up_to := NULL;
        r.any_values := false;
        r.batches_up_to := NULL;
    END IF;
    IF work IS NOT NULL AND (pgguard.approval_compare(r, work, relations, changes, destroyed)).differences <> '[]' THEN
        answer := NULL;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgguard.ask_approval(
    digest text, changes jsonb, destroyed jsonb, wanted boolean, hourly_limit bigint,
    changed bigint, is_new boolean, receipt_id text, relations oid[], work text,
    OUT answer text, OUT id text, OUT detail text, OUT holder text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    other text;
    standing record;
    counted numeric;
BEGIN
    IF (changed >= 0 AND num_nulls(wanted, is_new, receipt_id) = 0) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: the rows must be 0 or more, and only the work and the limit may be null';
    END IF;

    IF digest IS NOT NULL THEN
        SELECT * INTO r FROM pgguard.approval_requests AS q
        WHERE q.login = session_user::text AND q.digest = ask_approval.digest AND pgguard.is_own(q.principal)
            AND q.replaced_by IS NULL AND q.expires_at > clock_timestamp();
    END IF;
    IF FOUND THEN
        standing := pgguard.standing_under(r, NULL, relations, changes, destroyed, is_new, receipt_id);
        IF standing.answer IS NOT NULL THEN
            SELECT standing.answer, r.id, standing.detail, standing.holder INTO answer, id, detail, holder;
            RETURN;
        END IF;
    END IF;

    IF work IS NOT NULL THEN
        PERFORM pgguard.check_size('request''s work', work, 16 * 1024 * 1024);
        FOR other IN SELECT pgguard.similar_requests(work, digest) LOOP
            SELECT * INTO r FROM pgguard.approval_requests AS q WHERE q.id = other;
            CONTINUE WHEN NOT FOUND;
            standing := pgguard.standing_under(r, work, relations, changes, destroyed, is_new, receipt_id);
            -- An approval that it goes beyond is the answer only if no other request fits.
            CONTINUE WHEN standing.answer IS NULL OR standing.answer = 'similar' AND answer IS NOT NULL;
            SELECT standing.answer, r.id, standing.detail, standing.holder INTO answer, id, detail, holder;
            EXIT WHEN answer NOT IN ('similar', 'exceeded');
        END LOOP;
        IF answer IS NOT NULL THEN
            RETURN;
        END IF;
    END IF;

    answer := CASE WHEN wanted THEN 'wanted' ELSE 'free' END;
    IF hourly_limit IS NOT NULL AND changed > 0 AND NOT wanted THEN
        counted := pgguard.tally(changed, hourly_limit);
        IF counted + changed > hourly_limit THEN
            answer := 'hourly';
            detail := counted;
        ELSIF current_setting('transaction_isolation') = 'serializable' THEN
            answer := 'free_then_settle';
        END IF;
    END IF;
END $$;
