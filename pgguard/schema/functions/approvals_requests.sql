-- Storing a request, and asking after it. Any role may call these, for its own requests.

-- Only a person's decision makes a request stay: those that nobody decided have a quota.
CREATE OR REPLACE FUNCTION pgguard.make_room_for_request(size int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (
        SELECT count(*) FILTER (WHERE own) >= 100 OR sum(bytes) FILTER (WHERE own) + size > 64 * 1024 * 1024
            OR count(*) >= 2000 OR sum(bytes) + size > 1024 * 1024 * 1024
        FROM pgguard.approval_requests JOIN pgguard.approval_progress ON request = id,
            pgguard.is_own(principal) AS own
        WHERE login = session_user::text AND approved IS NULL AND withdrawn_at IS NULL
            AND replaced_by IS NULL AND expires_at > clock_timestamp()
    ) THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'the role "%s" already has as many requests waiting as it may (100, or 64 MB%s)',
            session_user,
            CASE WHEN NOT pgguard.is_own(NULL) THEN ', for one principal; 2,000, or 1 GB, for all' END
        );
    END IF;

    DELETE FROM pgguard.approval_requests WHERE id IN (
        SELECT id FROM (
            SELECT id, count(*) OVER newest AS place, sum(bytes) OVER newest AS total
            FROM pgguard.approval_requests JOIN pgguard.approval_progress ON request = id
            WHERE login = session_user::text AND approved IS NULL AND least(expires_at, withdrawn_at) <= now()
            WINDOW newest AS (ORDER BY least(expires_at, withdrawn_at) DESC, id)
        ) AS ended
        WHERE place > 1000 OR total > 64 * 1024 * 1024
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.request_approval(
    work text, ignored text, reasons jsonb, changes jsonb, destroyed jsonb, sample jsonb,
    seconds float8, fresh_key boolean, losses jsonb, effect jsonb, cells bytea,
    reason text, applier text, circumstances jsonb,
    OUT id text, OUT status text, OUT is_new boolean, OUT note text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    hash text;
    ticket text;
    size int;
BEGIN
    PERFORM pgguard.require_read_committed(),
        pgguard.check_size('request''s work', work || ignored, 16 * 1024 * 1024),
        pgguard.check_size('request''s summary', concat(reasons, changes, destroyed, losses, effect), 1024 * 1024),
        pgguard.check_size('request''s reason', coalesce(reason, '-'), 8 * 1024),
        pgguard.check_size('request''s settings', coalesce(circumstances, '{}')::text, 1024 * 1024),
        pgguard.check_texts('reasons', reasons), pgguard.check_texts('destroyed', destroyed),
        pgguard.check_changes(changes), pgguard.check_losses(losses);
    IF (seconds BETWEEN 0.001 AND 365 * 86400 AND fresh_key IS NOT NULL) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: a request must last 1 ms to 365 days, and fresh_key be true or false';
    END IF;
    IF octet_length(sample::text) > 4 * 1024 * 1024 THEN
        sample := NULL;  -- the request can be decided without it
    END IF;
    hash := encode(sha256(convert_to(work, 'UTF8')), 'hex');

    INSERT INTO pgguard.approval_requesters VALUES (session_user) ON CONFLICT DO NOTHING;
    PERFORM FROM pgguard.approval_requesters WHERE login = session_user::text FOR UPDATE;

    SELECT * INTO r FROM pgguard.approval_requests AS q
    WHERE q.login = session_user::text AND q.digest = hash
        AND q.replaced_by IS NULL AND pgguard.is_own(q.principal);
    IF r.expires_at > clock_timestamp() THEN
        status := pgguard.approval_status(
            r, (SELECT u.request FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket)
        );
        status := CASE status WHEN 'failed' THEN 'approved' WHEN 'withdrawn' THEN 'expired' ELSE status END;
        IF status <> 'expired' AND NOT (status = 'applied' AND fresh_key)
            AND (status = 'approved' AND r.id = effect ->> 'replaces') IS NOT TRUE
        THEN
            SELECT r.id, false, r.note INTO id, is_new, note;
            RETURN;
        END IF;
    END IF;

    size := octet_length(concat(work, ignored, reasons, changes, destroyed, sample, losses, effect, reason, circumstances))
        + coalesce(octet_length(cells), 0);
    PERFORM pgguard.make_room_for_request(size);
    id := 'apr_' || left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 16);
    UPDATE pgguard.approval_requests AS q SET replaced_by = request_approval.id WHERE q.id = r.id;
    UPDATE pgguard.approval_requests AS q SET replaced_by = request_approval.id
    WHERE q.id = effect ->> 'replaces' AND q.login = session_user::text AND pgguard.is_own(q.principal) AND q.approved
        AND coalesce(q.replaced_by, request_approval.id) = request_approval.id
    RETURNING q.ticket INTO ticket;
    INSERT INTO pgguard.approval_requests (
        shape, binding, cells, replayable, why_not_replayable, follows, differences,
        id, login, principal, application, digest, ticket, created_at, expires_at, bytes,
        reasons, changes, destroyed, work, ignored, sample, losses, reason, applier, circumstances
    ) VALUES (
        pgguard.approval_shape(work), pgguard.checked_binding(effect -> 'binding'), cells,
        effect ->> 'why_not_replayable' IS NULL, effect ->> 'why_not_replayable', effect ->> 'follows', effect -> 'differences',
        id, session_user, pgguard.principal_on_record(pgguard.principal()), current_setting('application_name'), hash, coalesce(ticket, id),
        clock_timestamp(), clock_timestamp() + make_interval(secs => seconds), size,
        reasons, changes, destroyed, work, ignored, sample, losses, reason, applier, circumstances
    );
    INSERT INTO pgguard.approval_progress (request) VALUES (id);
    SELECT 'pending', true INTO status, is_new;
END $$;

-- No row for an id that is unknown, or that is another principal's and the caller is no approver.
CREATE OR REPLACE FUNCTION pgguard.approval(id text) RETURNS TABLE (status text, note text)
LANGUAGE sql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.status, CASE s.status WHEN 'failed' THEN p.failure ELSE r.note END
    FROM pgguard.approval_requests AS r LEFT JOIN pgguard.approval_uses AS u USING (ticket)
    LEFT JOIN pgguard.approval_progress AS p ON p.request = r.id,
    pgguard.approval_status(r, u.request) AS s (status)
    WHERE r.id = approval.id AND (r.login = session_user::text AND pgguard.is_own(r.principal) OR pgguard.is_approver())
$$;
