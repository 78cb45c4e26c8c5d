-- What `pgguard restore` calls. It changes the application's tables with their owners' rights.

-- A restore runs code of the tables' owners, such as checks, while the login is still an approver's.
-- So from its start to the end of its transaction, that login counts as no approver.
CREATE OR REPLACE FUNCTION pgguard.is_restoring() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pgguard.restores WHERE restored_in = pgguard.holder(pg_current_xact_id_if_assigned()));
END $$;

-- Whether some work has copies, and who has restored it.
CREATE OR REPLACE FUNCTION pgguard.restore_status(
    work text, OUT has_copies boolean, OUT restored_by text, OUT restored_at timestamptz
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    has_copies := EXISTS (
        SELECT FROM pgguard.kept_steps JOIN pgguard.journal_transactions USING (holder)
        WHERE holder = work AND state = 'sealed' AND NOT pruned);
    SELECT r.restored_by, r.recorded_at INTO restored_by, restored_at FROM pgguard.restores AS r WHERE holder = work;
END $$;

-- Holds some work against pruning and another restore.
CREATE OR REPLACE FUNCTION pgguard.restore_hold(work text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    PERFORM FROM pgguard.journal_transactions WHERE holder = work FOR UPDATE;
END $$;

-- Marks the work as restored by this transaction, and gives its steps, the last first.
CREATE OR REPLACE FUNCTION pgguard.restore_begin(work text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.journal_admit();
    INSERT INTO pgguard.restores VALUES (work, pgguard.holder(pg_current_xact_id()), pgguard.actor(), clock_timestamp());
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_object(
            'number', step, 'has_same_oids', origin = pgguard.journal_origin(), 'search_path', search_path,
            'copies', copies, 'objects', objects)
        FROM pgguard.kept_steps WHERE holder = work AND state = 'sealed' ORDER BY step DESC));
END $$;

-- A copy's rows, for the restore that is running, in the role of the table's owner then or now.
CREATE OR REPLACE FUNCTION pgguard.restore_rows(of_step int, of_table oid, as_left boolean)
RETURNS TABLE (place bigint, image text) LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 10000
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    work text;
BEGIN
    SELECT holder INTO work FROM pgguard.restores JOIN pgguard.kept_steps USING (holder), jsonb_array_elements(copies) AS copy
    WHERE restored_in = pgguard.holder(pg_current_xact_id_if_assigned()) AND step = of_step AND state = 'sealed'
        AND (copy ->> 'relation')::oid = of_table AND pgguard.journal_caller() IN (copy ->> 'owner', (
            SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = of_table AND origin = pgguard.journal_origin()));
    IF work IS NULL THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: only a restore reads a copy, as the owner of its table';
    END IF;
    RETURN QUERY
    SELECT first + each.place - 1, each.image FROM pgguard.kept_rows, unnest(images) WITH ORDINALITY AS each (image, place)
    WHERE (holder, step, relation, is_after) = (work, of_step, of_table, as_left) ORDER BY first;
END $$;

-- `definition` is that of the journal's trigger, up to the name of its function.
CREATE OR REPLACE FUNCTION pgguard.restore_recorder(relation regclass, recorder text, definition text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF to_regproc(recorder) IS NULL THEN
        recorder := format('pgguard.%I', pgguard.journal_make_recorder(relation));
    END IF;
    EXECUTE format('%s %s()', definition, recorder);
END $$;
