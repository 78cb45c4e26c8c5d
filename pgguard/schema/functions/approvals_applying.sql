-- Applying approved work. The proxy calls these as the agent's role, and never as an approver.

-- 'pgguard' or 'agent', for whoever can ask pgguard.approval() about the request.
CREATE OR REPLACE FUNCTION pgguard.applier(id text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT r.applier FROM pgguard.approval_requests AS r
        WHERE r.id = applier.id AND EXISTS (SELECT FROM pgguard.approval(applier.id))
    );
END $$;

-- Those that no replica is working on. One that the agent has resent is still to be announced.
CREATE OR REPLACE FUNCTION pgguard.due_requests() RETURNS TABLE (id text, login text, decided_at timestamptz)
LANGUAGE sql AS $$
    SELECT r.id, r.login, r.decided_at
    FROM pgguard.approval_progress AS p JOIN pgguard.approval_requests AS r ON r.id = p.request
    WHERE p.is_due AND r.approved AND coalesce(p.claimed_until <= clock_timestamp(), true)
$$;

-- So that one connection can look on behalf of all of a database's agents.
CREATE OR REPLACE FUNCTION pgguard.roles_with_due_requests(roles jsonb) RETURNS SETOF text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT login FROM pgguard.due_requests() WHERE roles ? login
$$;

CREATE OR REPLACE FUNCTION pgguard.claim_hash(secret text) RETURNS text LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(secret, 'UTF8')), 'hex');

-- A claim opens the work of any of the role's tenants. So this runs only as a statement of its own,
-- which the proxy sends over its own connection and refuses from every client.
CREATE OR REPLACE FUNCTION pgguard.claim_request(secret text, seconds float8)
RETURNS TABLE (id text, claims int)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_query() IS DISTINCT FROM 'SELECT * FROM pgguard.claim_request($1, $2)' THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: only the proxy claims requests';
    END IF;
    PERFORM pgguard.require_read_committed();
    RETURN QUERY
    UPDATE pgguard.approval_progress AS p
    SET claim = pgguard.claim_hash(secret), claims = p.claims + 1,
        claimed_until = clock_timestamp() + make_interval(secs => least(seconds, 60))
    WHERE p.request = (
        SELECT q.request FROM pgguard.due_requests() AS due
        JOIN pgguard.approval_progress AS q ON q.request = due.id
        WHERE due.login = session_user::text
            -- Again, since only these are checked anew if another replica has just claimed the row.
            AND q.is_due AND coalesce(q.claimed_until <= clock_timestamp(), true)
        ORDER BY due.decided_at LIMIT 1 FOR NO KEY UPDATE OF q SKIP LOCKED
    )
    RETURNING p.request::text COLLATE "default", p.claims;
END $$;

CREATE OR REPLACE FUNCTION pgguard.renew_claim(id text, secret text, seconds float8) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE pgguard.approval_progress
    SET claimed_until = clock_timestamp() + make_interval(secs => least(seconds, 60))
    WHERE request = id AND claim = pgguard.claim_hash(secret)
$$;

-- Null unless the secret is that of the claim on it or, with no secret, the caller made it.
CREATE OR REPLACE FUNCTION pgguard.request_to_apply(id text, secret text) RETURNS pgguard.approval_requests
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF secret = '' THEN
        RETURN pgguard.own_request(id);
    END IF;
    RETURN (
        SELECT r FROM pgguard.approval_requests AS r JOIN pgguard.approval_progress AS p ON p.request = r.id
        WHERE r.id = request_to_apply.id AND r.login = session_user::text AND p.claim = pgguard.claim_hash(secret)
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.approved_work(id text, secret text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r constant pgguard.approval_requests := pgguard.request_to_apply(id, secret);
    used pgguard.approval_uses;
BEGIN
    IF r.id IS NULL THEN
        RETURN NULL;
    END IF;
    SELECT * INTO used FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket;
    RETURN json_build_object(
        'status', pgguard.approval_status(r, used.request), 'receipt_id', used.receipt_id,
        'is_open', r.replaced_by IS NULL AND r.expires_at > clock_timestamp(),
        'batch_receipt_id', (SELECT b.receipt_id FROM pgguard.approval_batches AS b WHERE (b.request, b.number) = (r.id, 1)),
        'why_not_replayable', r.why_not_replayable, 'principal', r.principal, 'application', r.application,
        'reason', r.reason, 'circumstances', r.circumstances,
        'changes', r.changes, 'destroyed', r.destroyed,
        'work', r.work, 'ignored', r.ignored
    );
END $$;

-- A try is over. `failure` is empty if there was none. Returns the status that results.
CREATE OR REPLACE FUNCTION pgguard.finish_applying(id text, secret text, failure text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r constant pgguard.approval_requests := pgguard.request_to_apply(id, secret);
    used_by constant text := (SELECT u.request FROM pgguard.approval_uses AS u WHERE u.ticket = r.ticket);
BEGIN
    IF r.approved IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    UPDATE pgguard.approval_progress AS p
    SET is_due = false, failure = nullif(left(finish_applying.failure, 2000), ''),
        failed_at = CASE WHEN finish_applying.failure <> '' THEN clock_timestamp() END
    WHERE p.request = id AND (finish_applying.failure <> '' OR pgguard.approval_status(r, used_by) <> 'failed');
    RETURN pgguard.approval_status(r, used_by);
END $$;

-- For approvers: makes a failed request an approved one again.
CREATE OR REPLACE FUNCTION pgguard.retry_approval(id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    status text;
BEGIN
    PERFORM pgguard.require_approver(), pgguard.require_read_committed();
    PERFORM FROM pgguard.approval_progress WHERE request = id FOR NO KEY UPDATE;
    SELECT * INTO r FROM pgguard.approval_requests AS q WHERE q.id = retry_approval.id;
    status := (SELECT a.status FROM pgguard.approval(id) AS a);
    IF r.id IS NULL THEN
        RAISE no_data_found USING MESSAGE = format('there is no request %s in this database', id);
    ELSIF status <> 'failed' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('this request is %s, and only one that has failed can be tried again', status);
    ELSIF r.replaced_by IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the request %s has replaced this one: decide that', r.replaced_by);
    ELSIF r.expires_at <= clock_timestamp() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this approval has expired: the agent must send the work again';
    END IF;
    UPDATE pgguard.approval_progress
    SET failed_at = NULL, failure = NULL, is_due = r.applier = 'pgguard', claim = NULL,
        claimed_until = NULL, claims = 0
    WHERE request = id;
END $$;

-- For a transaction that has just used an approval: whether no batch came before it.
CREATE OR REPLACE FUNCTION pgguard.is_first_use(id text) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (
        SELECT FROM pgguard.approval_batches AS b JOIN pgguard.approval_requests AS r ON r.id = b.request
        WHERE b.request = is_first_use.id AND b.number = 2 AND r.login = session_user::text
    )
$$;
