-- Keys: claiming one, and asking what became of it.

-- What sets the caller apart from the login's default: its search_path, its role, and those of the
-- named custom settings that have a value. Values are hashed.
CREATE OR REPLACE FUNCTION pgguard.scope_of(names json, path text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    scope jsonb := jsonb_strip_nulls(jsonb_build_object(
        'search_path', nullif(replace(translate(path, '" ', ''), ',pg_temp', ''), '$user,public'),
        'role', nullif(pgguard.journal_caller(), session_user)));
BEGIN
    IF names IS NOT NULL THEN
        scope := scope || (
            SELECT coalesce(jsonb_object_agg(name, pgguard.journal_hash(setting)), '{}')
            FROM json_array_elements_text(names) AS name, current_setting(name, true) AS setting
            WHERE strpos(name, '.') > 0 AND setting <> '');
    END IF;
    RETURN scope;
END $$;

-- Gives the transaction's id, or fails if the key is used. calls.py has the errors.
CREATE OR REPLACE FUNCTION pgguard.claim_key(key text, fingerprint text, names json, path text, scope jsonb)
RETURNS xid8 LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
    marker pgguard.markers;
BEGIN
    PERFORM pgguard.check_size('key', key, 1024), pgguard.check_size('fingerprint', fingerprint, 1024),
        pg_advisory_xact_lock(pgguard.lock_of(key));
    scope := coalesce(scope, pgguard.scope_of(names, path));

    -- A second round happens only if the marker is pruned between the two statements.
    LOOP
        IF pgguard.reads_committed() THEN
            INSERT INTO pgguard.markers
            VALUES (pgguard.owner(), key, fingerprint, me, clock_timestamp(), NULL, scope) ON CONFLICT DO NOTHING;
        ELSE
            BEGIN
                INSERT INTO pgguard.markers
                VALUES (pgguard.owner(), key, fingerprint, me, clock_timestamp(), NULL, scope) ON CONFLICT DO NOTHING;
            EXCEPTION WHEN serialization_failure THEN
                RAISE serialization_failure USING MESSAGE = SQLERRM, DETAIL = scope;
            END;
        END IF;
        IF FOUND THEN
            RETURN pg_current_xact_id();
        END IF;
        SELECT * INTO marker FROM pgguard.markers AS m WHERE m.login = pgguard.owner() AND m.key = claim_key.key;
        EXIT WHEN FOUND;
    END LOOP;

    IF marker.holder = me THEN
        RETURN pg_current_xact_id();
    ELSIF marker.scope <> scope THEN
        RAISE SQLSTATE 'PGG05' USING MESSAGE = 'pgguard: the key was used in another scope', DETAIL = (
            SELECT string_agg(name, ', ') FROM jsonb_object_keys(marker.scope || scope) AS name
            WHERE marker.scope -> name IS DISTINCT FROM scope -> name);
    END IF;
    RAISE USING MESSAGE = 'pgguard: the key is used', DETAIL = coalesce(marker.receipt, 'null'),
        ERRCODE = CASE marker.fingerprint WHEN fingerprint THEN 'PGG03' ELSE 'PGG04' END;
END $$;

-- Where there is no marker to update, the INSERT leaves a probe, which the error takes back.
CREATE OR REPLACE FUNCTION pgguard.seal_key(key text, me text, receipt jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    probe constant timestamptz := '-infinity';
    held boolean;
BEGIN
    IF octet_length(key) <= 1024 AND pg_try_advisory_xact_lock(pgguard.lock_of(key)) THEN
        INSERT INTO pgguard.markers AS m VALUES (pgguard.owner(), key, '', me, probe)
        ON CONFLICT ON CONSTRAINT markers_pkey DO UPDATE SET receipt = seal_key.receipt WHERE m.holder = me
        RETURNING m.recorded_at <> probe INTO held;
    END IF;
    IF held IS NOT TRUE THEN
        RAISE SQLSTATE 'PGG06' USING MESSAGE = 'pgguard: this transaction does not hold the key';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgguard.outcome_under(key text, path text)
RETURNS TABLE (status text, receipt jsonb)
LANGUAGE plpgsql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unlocked boolean;
    marker pgguard.markers;
    scope jsonb;
BEGIN
    PERFORM pgguard.check_size('key', key, 1024);
    IF pg_is_in_recovery() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pgguard.outcome() cannot answer on a standby: ask the primary';
    END IF;
    IF NOT pgguard.reads_committed() THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'pgguard.outcome() needs a fresh snapshot: call it at READ COMMITTED';
    END IF;

    -- Shared, so that two callers do not see each other. Leaving the block by an exception frees
    -- the lock at once, so that a caller who stays in its transaction holds up no retry.
    BEGIN
        unlocked := pg_try_advisory_xact_lock_shared(pgguard.lock_of(key));
        RAISE SQLSTATE 'PGG00';
    EXCEPTION WHEN SQLSTATE 'PGG00' THEN
    END;

    -- A commit is visible before its locks are freed, so this read cannot miss an earlier holder.
    SELECT * INTO marker
    FROM pgguard.markers AS m
    WHERE m.login = pgguard.owner() AND m.key = outcome_under.key;

    IF NOT FOUND THEN
        status := CASE WHEN unlocked THEN 'not_found' ELSE 'in_progress' END;
    ELSIF marker.holder = pgguard.holder(pg_current_xact_id_if_assigned()) THEN
        status := 'in_progress';
    ELSE
        -- A caller who has just reconnected has no scope yet, and must still learn the status.
        scope := pgguard.scope_of(to_json(ARRAY(SELECT jsonb_object_keys(marker.scope))), path);
        IF EXISTS (SELECT FROM jsonb_each(scope) AS s WHERE marker.scope -> s.key <> s.value) THEN
            status := 'key_reused';
        ELSE
            status := 'committed';
            receipt := CASE WHEN (scope @> (marker.scope - 'search_path' - 'role')) IS NOT FALSE
                THEN marker.receipt END;
        END IF;
    END IF;
    RETURN NEXT;
END $$;

CREATE OR REPLACE FUNCTION pgguard.outcome(key text) RETURNS TABLE (status text, receipt jsonb)
LANGUAGE sql ROWS 1
BEGIN ATOMIC
    SELECT * FROM pgguard.outcome_under(key, current_setting('search_path'));
END;
