-- The only way into the ledger for roles that do not own it.
--
-- A transaction that goes on to commit reaches the tables by INSERT ... ON CONFLICT alone. Under
-- SERIALIZABLE, a SELECT or UPDATE would leave a predicate lock on a whole index page, and
-- transactions with different keys would then abort one another.

-- Identifies the top-level transaction. The id alone could recur after a restore elsewhere.
CREATE OR REPLACE FUNCTION pgguard.holder(id xid8) RETURNS text
LANGUAGE sql STABLE
RETURN id::text || '@' || extract(epoch FROM transaction_timestamp())::text;

CREATE OR REPLACE FUNCTION pgguard.lock_of(key text) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(key COLLATE "C", hashtextextended('pgguard ' || session_user, 0));

CREATE OR REPLACE FUNCTION pgguard.reads_committed() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') IN ('read committed', 'read uncommitted');

CREATE OR REPLACE FUNCTION pgguard.check_size(what text, value text, most int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(octet_length(value), 0) NOT BETWEEN 1 AND most THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('pgguard: a %s must be 1 to %s bytes long', what, most);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgguard.claim(key text, fingerprint text)
RETURNS TABLE (status text, receipt jsonb)
LANGUAGE plpgsql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
BEGIN
    PERFORM pgguard.check_size('key', key, 1024), pgguard.check_size('fingerprint', fingerprint, 1024);
    PERFORM pg_advisory_xact_lock(pgguard.lock_of(key));

    -- A second round happens only if the marker is pruned between the two statements.
    LOOP
        INSERT INTO pgguard.markers
        VALUES (session_user, key, fingerprint, me, clock_timestamp())
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN QUERY VALUES ('claimed', NULL::jsonb);
            RETURN;
        END IF;

        RETURN QUERY
        SELECT CASE
                WHEN m.holder = me THEN 'claimed'
                WHEN m.fingerprint = claim.fingerprint THEN 'already_applied'
                ELSE 'key_reused'
            END,
            m.receipt
        FROM pgguard.markers AS m
        WHERE m.login = session_user::text AND m.key = claim.key;
        EXIT WHEN FOUND;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgguard.claim_duplicate(
    digest text, window_seconds float8, override boolean
) RETURNS TABLE (status text, receipt jsonb)
LANGUAGE plpgsql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
    seen text;
    claimed boolean;
BEGIN
    PERFORM pgguard.check_size('digest', digest, 1024);
    IF (window_seconds BETWEEN 0 AND 1e10 AND override IS NOT NULL) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: a window must be 0 to 1e10 seconds, and override true or false';
    END IF;

    -- Whoever commits the digest while we wait is a duplicate, however short the window. Above
    -- READ COMMITTED, Postgres notices that by itself.
    IF pgguard.reads_committed() AND NOT override THEN
        SELECT coalesce(min(d.holder), '') INTO seen
        FROM pgguard.latest_digests AS d
        WHERE d.login = session_user::text AND d.digest = claim_duplicate.digest;
    END IF;

    BEGIN
        INSERT INTO pgguard.latest_digests AS d
        VALUES (session_user, digest, me, clock_timestamp())
        ON CONFLICT ON CONSTRAINT latest_digests_pkey DO UPDATE
        SET holder = me, recorded_at = clock_timestamp()
        WHERE override OR d.holder = me OR (
            d.holder = coalesce(seen, d.holder)
            AND d.recorded_at <= excluded.recorded_at - make_interval(secs => window_seconds)
        );
        claimed := FOUND;
    EXCEPTION WHEN serialization_failure THEN
        IF NOT override THEN
            RAISE;
        END IF;
        claimed := true;  -- a concurrent transaction has just started the window afresh
    END;

    IF claimed THEN
        INSERT INTO pgguard.digest_markers
        VALUES (session_user, digest, me, clock_timestamp())
        ON CONFLICT DO NOTHING;
        RETURN QUERY VALUES ('claimed', NULL::jsonb);
    ELSE
        RETURN QUERY VALUES ('already_applied', (
            SELECT m.receipt
            FROM pgguard.latest_digests AS d
            JOIN pgguard.digest_markers AS m
                ON (m.login, m.digest, m.holder) = (d.login, d.digest, d.holder)
            WHERE d.login = session_user::text AND d.digest = claim_duplicate.digest
        ));
    END IF;
END $$;

-- Where there is no marker to update, each INSERT leaves a probe, which is removed again.
CREATE OR REPLACE FUNCTION pgguard.seal(key text, digest text, receipt jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
    probe constant timestamptz := '-infinity';
    held boolean;
BEGIN
    PERFORM pgguard.check_size('receipt', receipt::text, 4 * 1024 * 1024);

    IF key IS NOT NULL THEN
        PERFORM pgguard.check_size('key', key, 1024);
        IF NOT pg_try_advisory_xact_lock(pgguard.lock_of(key)) THEN
            RETURN false;
        END IF;
        INSERT INTO pgguard.markers AS m
        VALUES (session_user, key, '', me, probe)
        ON CONFLICT ON CONSTRAINT markers_pkey DO UPDATE
        SET receipt = seal.receipt WHERE m.holder = me
        RETURNING m.recorded_at <> probe INTO held;
        IF held IS NOT TRUE THEN
            DELETE FROM pgguard.markers AS m
            WHERE (m.login, m.key, m.holder) = (session_user::text, seal.key, me);
            RETURN false;
        END IF;
    END IF;

    IF digest IS NOT NULL THEN
        PERFORM pgguard.check_size('digest', digest, 1024);
        INSERT INTO pgguard.digest_markers AS m
        VALUES (session_user, digest, me, probe)
        ON CONFLICT ON CONSTRAINT digest_markers_pkey DO UPDATE
        SET receipt = seal.receipt
        RETURNING m.recorded_at <> probe INTO held;
        IF NOT held THEN
            DELETE FROM pgguard.digest_markers AS m
            WHERE (m.login, m.digest, m.holder) = (session_user::text, seal.digest, me);
            RETURN false;
        END IF;
    END IF;

    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION pgguard.outcome(key text)
RETURNS TABLE (status text, receipt jsonb)
LANGUAGE plpgsql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unlocked boolean;
    marker pgguard.markers;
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
    WHERE m.login = session_user::text AND m.key = outcome.key;

    IF NOT FOUND THEN
        status := CASE WHEN unlocked THEN 'not_found' ELSE 'in_progress' END;
    ELSIF marker.holder = pgguard.holder(pg_current_xact_id_if_assigned()) THEN
        status := 'in_progress';
    ELSE
        status := 'committed';
        receipt := marker.receipt;
    END IF;
    RETURN NEXT;
END $$;
