-- Who is asking. The proxy names the principal in a setting, and proves it by a portal that no SQL
-- can make: see session/transaction/principal.py. Parallel workers do not see the leader's portals.

CREATE OR REPLACE FUNCTION pgguard.proven_principal() RETURNS jsonb
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    claim constant text := current_setting('pgguard.principal');
    proof constant text := 'pgguard.principal.' || left(encode(sha256(convert_to(claim, 'UTF8')), 'hex'), 44);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_cursors WHERE name = proof AND statement = 'RESET pgguard.principal') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'pgguard: the proxy has not proven this transaction''s principal',
            HINT = 'Something changed the setting pgguard.principal, or closed all cursors.';
    END IF;
    RETURN claim;
END $$;

-- {"id": a digest, "subject": ..., "settings": {...}, "audit_settings": [names]}. With no token and
-- no pinned setting the id is empty, or the whole is null, at the cost of reading one setting.
CREATE OR REPLACE FUNCTION pgguard.principal() RETURNS jsonb
LANGUAGE sql STABLE PARALLEL RESTRICTED
RETURN CASE WHEN current_setting('pgguard.principal', true) <> '' THEN pgguard.proven_principal() END;

CREATE OR REPLACE FUNCTION pgguard.setting(name text) RETURNS text
LANGUAGE sql STABLE PARALLEL RESTRICTED
RETURN pgguard.principal() -> 'settings' ->> lower(name COLLATE "C");

-- Whose keys and repeats these are: the `login` of a marker. A bare role's is its name, as it always
-- was. With a digest it is longer than any role's name can be, so that none can pass for it.
CREATE OR REPLACE FUNCTION pgguard.owner() RETURNS text
LANGUAGE sql STABLE PARALLEL RESTRICTED
RETURN session_user::text || coalesce('/' || nullif(pgguard.principal() ->> 'id', ''), '');

-- What is stored with work: "id", "subject", "pinned", and as "settings" those with the values that
-- audit_settings have now.
CREATE OR REPLACE FUNCTION pgguard.principal_on_record(principal jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN principal - 'audit_settings' || jsonb_build_object('pinned', principal -> 'settings', 'settings', (
        SELECT coalesce(jsonb_object_agg(name, setting), '{}')
        FROM jsonb_array_elements_text(principal -> 'audit_settings') AS name,
            left(current_setting(name, true), 1000) AS setting
        WHERE setting <> ''
    ) || (principal -> 'settings'));
END $$;

-- Whether a stored principal of the caller's role is the caller's own.
CREATE OR REPLACE FUNCTION pgguard.is_own(principal jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN coalesce(principal ->> 'id', '') = coalesce(pgguard.principal() ->> 'id', '');
