-- Whether the login role may decide requests, undo work and stop agents.
CREATE OR REPLACE FUNCTION pgguard.is_approver() RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT pgguard.is_restoring() AND (EXISTS (SELECT FROM pg_roles WHERE rolname = session_user AND rolsuper) OR EXISTS (
        SELECT FROM pgguard.approvers AS a JOIN pg_roles AS r ON r.rolname = a.name
        WHERE pg_has_role(session_user, r.oid, 'USAGE')
    ))
$$;

CREATE OR REPLACE FUNCTION pgguard.require_approver() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pgguard.is_approver() THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('the role "%s" is not an approver', session_user),
            HINT = format('The ledger''s owner can run: pgguard approvers add %s', session_user);
    END IF;
END $$;

-- For whatever writes a table that clients' transactions read: see migrations/2_approvals.sql.
CREATE OR REPLACE FUNCTION pgguard.require_read_committed() RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pgguard.reads_committed() THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'pgguard: this needs a fresh snapshot: call it at READ COMMITTED';
    END IF;
END $$;

-- `used_by` is the request that used up this one's ticket, if any.
CREATE OR REPLACE FUNCTION pgguard.approval_status(r pgguard.approval_requests, used_by text)
RETURNS text LANGUAGE sql
RETURN CASE
    WHEN used_by = r.id OR (used_by IS NOT NULL AND r.replaced_by IS NULL) THEN 'applied'
    WHEN NOT r.approved THEN 'denied'
    WHEN (SELECT withdrawn_at FROM pgguard.approval_progress WHERE request = r.id) IS NOT NULL THEN 'withdrawn'
    WHEN (SELECT failed_at FROM pgguard.approval_progress WHERE request = r.id) IS NOT NULL THEN 'failed'
    -- The try that is under way may have replaced it, and will say so.
    WHEN (SELECT is_due AND claimed_until > clock_timestamp() FROM pgguard.approval_progress WHERE request = r.id)
        THEN 'approved'
    WHEN r.replaced_by IS NOT NULL OR r.expires_at <= clock_timestamp() THEN 'expired'
    WHEN r.approved THEN 'approved'
    ELSE 'pending'
END;

-- `changes` is {"public.orders": {"update": 2500, ...}, ...}.
CREATE OR REPLACE FUNCTION pgguard.rows_by_action(changes jsonb)
RETURNS TABLE (name text, action text, changed numeric) LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT t.key, a.key, a.value::numeric FROM jsonb_each(changes) AS t, jsonb_each(t.value) AS a;
END;

-- In words, the first way in which work goes beyond a request. NULL if it stays within.
CREATE OR REPLACE FUNCTION pgguard.approval_excess(
    r pgguard.approval_requests, changes jsonb, destroyed jsonb
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('it %ss %s rows in %s, and the approval is for %s', action, sent.changed, name, most)
    FROM pgguard.rows_by_action(changes) AS sent
    LEFT JOIN pgguard.rows_by_action(r.changes) AS shown USING (name, action),
    coalesce(CASE WHEN shown.changed > 0 THEN coalesce(r.up_to, r.batches_up_to, shown.changed) END, 0) AS most
    WHERE sent.changed > most
    UNION ALL
    SELECT format('the approval does not cover this: %s', what)
    FROM jsonb_array_elements_text(destroyed) AS what
    WHERE NOT r.destroyed ? what
    LIMIT 1
$$;

CREATE OR REPLACE FUNCTION pgguard.check_texts(what text, texts jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(texts) IS DISTINCT FROM 'array'
        OR texts @? 'strict $[*] ? (@.type() != "string")'
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('pgguard: %s must be a JSON list of strings', what);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgguard.check_changes(changes jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(changes) IS DISTINCT FROM 'object'
        OR changes @? 'strict $.* ? (@.type() != "object")'
        OR changes @? 'strict $.*.* ? (@.type() != "number" || @ < 0 || @ > 1e18 || @ != @.floor())'
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: changes must be a JSON object of row counts, by table and action';
    END IF;
END $$;

-- An approver's list of requests must open, whatever an agent has stored.
CREATE OR REPLACE FUNCTION pgguard.checked_binding(binding jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(binding -> 'tables') <> 'object' OR binding @? 'strict $.tables.* ? (@.type() != "object")' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgguard: a binding must come from pgguard.bind_rows()';
    END IF;
    RETURN binding;
END $$;
