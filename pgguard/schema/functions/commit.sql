-- What the proxy calls as a transaction begins and ends. calls.py gives the arguments and the answers.
--
-- What Postgres spends here goes on starting each expression and plan node, so there are few.

-- As probes.BEGIN, but with a plan that the server keeps. The install fills in the counters.
CREATE OR REPLACE FUNCTION pgguard.begin_recording() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    recording pg_catalog.text := pg_catalog.set_config('pgguard.journal', 'on', true);
BEGIN
    RETURN pg_catalog.set_config('pgguard.catalog', (:catalog_counters), true);
END $$;

-- `account` is the answer of evidence/sql/account.sql, which the install puts in its place here.
CREATE OR REPLACE FUNCTION pgguard.gather(
    journals boolean, asks boolean, names_columns boolean, OUT account json, OUT recorded json,
    OUT is_recording boolean, OUT has_requests boolean, OUT is_owner boolean
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET enable_hashagg = off SET jit = off SET quote_all_identifiers = off AS $$
BEGIN
    account := (:account);
    IF journals AND pg_current_xact_id_if_assigned() IS NOT NULL THEN
        is_recording := pgguard.journal_is_on();
        IF pgguard.journal_is_chained() THEN
            is_recording := is_recording AND pgguard.journal_chain_is_whole();
        END IF;
        recorded := pgguard.journal_recorded(account -> 4, names_columns);
    END IF;
    IF asks THEN
        is_owner := pg_has_role(session_user, current_user, 'MEMBER');
        has_requests := EXISTS (
            SELECT FROM pgguard.approval_requests
            WHERE login = session_user::text AND replaced_by IS NULL AND expires_at > statement_timestamp()
                AND pgguard.is_own(principal));
    END IF;
END $$;

-- Transactions with one digest take turns from here to their commit.
CREATE OR REPLACE FUNCTION pgguard.earlier_run(digest text, window_seconds float8, OUT holder text, OUT receipt jsonb)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    since timestamptz;
    latest record;
BEGIN
    IF (octet_length(digest) BETWEEN 1 AND 1024 AND window_seconds BETWEEN 0 AND 1e10) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: a digest must be 1 to 1024 bytes long, and a window 0 to 1e10 seconds';
    END IF;
    since := clock_timestamp() - make_interval(secs => window_seconds);
    IF NOT pg_try_advisory_xact_lock(pgguard.lock_of('digest ' || digest)) THEN
        -- Whoever commits the digest while we wait is within the window, however short that is.
        IF pgguard.reads_committed() THEN
            since := least(since, coalesce((
                SELECT d.recorded_at FROM pgguard.latest_digests AS d
                WHERE d.login = session_user::text AND d.digest = earlier_run.digest), '-infinity'));
        END IF;
        PERFORM pg_advisory_xact_lock(pgguard.lock_of('digest ' || digest));
    END IF;
    IF pgguard.reads_committed() OR current_setting('transaction_read_only') = 'on' THEN
        SELECT d.holder, d.recorded_at INTO latest FROM pgguard.latest_digests AS d
        WHERE d.login = pgguard.owner() AND d.digest = earlier_run.digest;
    ELSE
        -- Only a write can meet a row that the snapshot hides. It is taken back at once.
        BEGIN
            INSERT INTO pgguard.latest_digests AS d VALUES (pgguard.owner(), digest, '', '-infinity')
            ON CONFLICT ON CONSTRAINT latest_digests_pkey DO UPDATE SET holder = d.holder
            RETURNING d.holder, d.recorded_at INTO latest;
            RAISE SQLSTATE 'PGG00';
        EXCEPTION WHEN SQLSTATE 'PGG00' THEN
        WHEN serialization_failure THEN
            holder := 'unseen';
            RETURN;
        END;
    END IF;
    IF latest.recorded_at > since THEN
        holder := latest.holder;
        SELECT m.receipt INTO receipt FROM pgguard.digest_markers AS m
        WHERE (m.login, m.digest, m.holder) = (pgguard.owner(), earlier_run.digest, latest.holder);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgguard.fail_to_serialize() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE serialization_failure USING MESSAGE =
        'could not serialize access: the same statements have committed since this transaction began';
END $$;

CREATE OR REPLACE FUNCTION pgguard.seal(
    key text, digest text, receipt jsonb, counts jsonb, row_count bigint, statements jsonb DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off SET quote_all_identifiers = off AS $$
DECLARE
    me constant text := pgguard.holder(pg_current_xact_id());
BEGIN
    IF (pg_column_size(receipt) <= 4 * 1024 * 1024 AND coalesce(octet_length(digest), 1) BETWEEN 1 AND 1024) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: a receipt must be at most 4 MiB, and a digest 1 to 1024 bytes long';
    END IF;
    IF key IS NOT NULL THEN
        PERFORM pgguard.seal_key(key, me, receipt);
    END IF;
    IF digest IS NOT NULL THEN
        INSERT INTO pgguard.digest_markers VALUES (pgguard.owner(), digest, me, clock_timestamp(), receipt)
        ON CONFLICT DO NOTHING;
        IF pgguard.reads_committed() THEN
            INSERT INTO pgguard.latest_digests VALUES (pgguard.owner(), digest, me, clock_timestamp())
            ON CONFLICT ON CONSTRAINT latest_digests_pkey DO UPDATE SET holder = me, recorded_at = clock_timestamp();
        ELSE
            BEGIN
                INSERT INTO pgguard.latest_digests VALUES (pgguard.owner(), digest, me, clock_timestamp())
                ON CONFLICT ON CONSTRAINT latest_digests_pkey DO UPDATE SET holder = me, recorded_at = clock_timestamp();
            EXCEPTION WHEN serialization_failure THEN  -- a twin has just started the window afresh
            END;
        END IF;
    END IF;
    IF counts IS NOT NULL THEN
        PERFORM pgguard.journal_store(me, receipt, counts, row_count, statements);
    END IF;
END $$;
