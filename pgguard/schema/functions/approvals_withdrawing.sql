-- Taking a request back.

-- Whether the request is not withdrawn. From here until this transaction ends, it cannot be.
CREATE OR REPLACE FUNCTION pgguard.hold_request(id text) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (
        SELECT withdrawn_at FROM pgguard.approval_progress WHERE request = id FOR KEY SHARE
    ) IS NULL
$$;

-- Null unless the caller made it. An approver can see others' requests, but owns none of them.
CREATE OR REPLACE FUNCTION pgguard.own_request(id text) RETURNS pgguard.approval_requests
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT r FROM pgguard.approval_requests AS r
    WHERE r.id = own_request.id AND r.login = session_user::text AND pgguard.is_own(r.principal)
        AND EXISTS (SELECT FROM pgguard.approval(own_request.id))
$$;

CREATE OR REPLACE FUNCTION pgguard.withdraw(id text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r constant pgguard.approval_requests := pgguard.own_request(id);
    status text;
BEGIN
    IF r.id IS NULL THEN
        RAISE no_data_found USING MESSAGE = format('you have no request %s in this database', left(id, 100));
    END IF;
    PERFORM FROM pgguard.approval_progress WHERE request = id FOR UPDATE;  -- waits for a commit of it
    status := (SELECT a.status FROM pgguard.approval(id) AS a);
    IF NOT pgguard.reads_committed() THEN
        BEGIN  -- the ticket's index sees past our snapshot
            status := CASE WHEN pgguard.take_ticket(r, '') THEN status ELSE 'applied' END;
            RAISE SQLSTATE 'PGG00';  -- puts the ticket back
        EXCEPTION WHEN SQLSTATE 'PGG00' THEN
        END;
    END IF;
    IF status NOT IN ('pending', 'approved', 'failed', 'withdrawn') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the request %s is %s, so it cannot be withdrawn', id, status);
    END IF;
    UPDATE pgguard.approval_progress SET withdrawn_at = clock_timestamp(), is_due = false
    WHERE request = id AND withdrawn_at IS NULL;
    RETURN 'withdrawn';
END $$;
