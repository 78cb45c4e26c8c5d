-- People with no role of their own. The console works for them under its role, and names them in a
-- setting. Any role can make that setting, so it never grants anything, and the role is recorded too.

-- {"subject": ..., "email": ..., "groups": [...]}, or null.
CREATE OR REPLACE FUNCTION pgguard.person() RETURNS jsonb
LANGUAGE sql STABLE
RETURN nullif(current_setting('pgguard.person', true), '')::jsonb;

-- Who is deciding, undoing or pausing, as it is recorded.
CREATE OR REPLACE FUNCTION pgguard.actor() RETURNS text
LANGUAGE sql STABLE
RETURN coalesce(
    left(coalesce(pgguard.person() ->> 'email', pgguard.person() ->> 'subject'), 320)
        || ' (as ' || session_user || ')',
    session_user::text
);

CREATE OR REPLACE FUNCTION pgguard.list_approver_people() RETURNS SETOF pgguard.approver_people
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM pgguard.list_approvers();  -- which admits the same callers
    RETURN QUERY SELECT * FROM pgguard.approver_people ORDER BY kind, name;
END $$;

-- Only ASCII is folded: other rules would make some different addresses equal.
CREATE OR REPLACE FUNCTION pgguard.person_is_approver() RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (
        SELECT FROM pgguard.list_approver_people()
        WHERE CASE kind
            WHEN 'email' THEN name = lower((pgguard.person() ->> 'email') COLLATE "C")
            ELSE pgguard.person() -> 'groups' ? name
        END
    )
$$;

-- Whether a token's subject is whoever is deciding, by any name that they are known by here.
CREATE OR REPLACE FUNCTION pgguard.is_actor(subject text) RETURNS boolean
LANGUAGE sql STABLE
RETURN (
    subject IN (session_user::text, pgguard.person() ->> 'subject', pgguard.principal() ->> 'subject')
    OR lower(subject COLLATE "C") = lower((pgguard.person() ->> 'email') COLLATE "C")
) IS TRUE;
