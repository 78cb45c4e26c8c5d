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

CREATE OR REPLACE FUNCTION pgguard.ask_approval(
    digest text, changes jsonb, destroyed jsonb, wanted boolean, hourly_limit bigint,
    changed bigint, is_new boolean, receipt_id text,
    OUT answer text, OUT id text, OUT detail text, OUT holder text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    taken boolean;
    counted numeric;
BEGIN
    IF (changed >= 0 AND num_nulls(wanted, is_new, receipt_id) = 0) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: the rows must be 0 or more, and only the work and the limit may be null';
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
        ELSIF NOT is_new THEN
            answer := 'applied';
            detail := (SELECT u.receipt_id FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket);
            SELECT CASE WHEN t.undone_by IS NULL THEN t.holder ELSE 'undone' END INTO holder
            FROM pgguard.journal_transactions AS t WHERE t.receipt_id = detail AND t.login = session_user::text;
            RETURN;
        END IF;
        id := NULL;
        detail := NULL;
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
