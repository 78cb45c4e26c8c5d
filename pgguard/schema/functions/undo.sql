-- An undo from start to end. It is one call, so that its caller can choose which of the journal's rows
-- are taken back, and nothing else: not a value, and no moment to commit with a trigger switched off.
--
-- The steps are in undo_staging.sql, undo_checking.sql, undo_linking.sql and undo_writing.sql.

CREATE OR REPLACE FUNCTION pgguard.undo_progress(stage text, step int, steps int, work pgguard.journal_transactions)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE SQLSTATE 'PGG11' USING MESSAGE = json_build_array(stage, step, steps, work.row_count);
END $$;

-- Notes which of the work's changes this undo has taken back, unless that is all of them.
CREATE OR REPLACE FUNCTION pgguard.undo_note_parts(of_step int, of_work text, cells bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pgguard.journal_parts_in_force(of_work)) OR EXISTS (
        SELECT FROM pg_temp.pgguard_undo_rows
        WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND (fate <> 'idle' OR kept <> '{}')
    ) THEN
        INSERT INTO pgguard.journal_undone_parts
        SELECT of_work, pgguard.holder(pg_current_xact_id()), min(number), max(number), places, cells FROM (
            SELECT number, places, number - row_number() OVER (PARTITION BY places ORDER BY number) AS run
            FROM pg_temp.pgguard_undo_rows WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND fate IS NULL
        ) AS undone GROUP BY places, run;
    END IF;
END $$;

-- Whether there is no conflict, or it is skipped. Rows that go with one that is left are then left too.
CREATE OR REPLACE FUNCTION pgguard.undo_goes_on(of_step int, work pgguard.journal_transactions, skips boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    fates constant text[] := ARRAY(
        SELECT DISTINCT fate FROM pg_temp.pgguard_undo_rows WHERE part = ANY (pgguard.undo_parts_of(of_step)));
BEGIN
    IF fates @> '{conflict}' AND NOT skips THEN
        RETURN false;
    ELSIF fates && '{conflict,table}' THEN
        PERFORM pgguard.undo_link(of_step, work);
        PERFORM pgguard.undo_leave_linked(of_step);
    END IF;
    RETURN true;
END $$;

-- Undoes one transaction as far as `choice` and conflicts allow. Gives its `tally` and its `conflicts`.
CREATE OR REPLACE FUNCTION pgguard.undo_step(
    of_step int, steps int, work pgguard.journal_transactions, choice jsonb, skips boolean, despite text[], most int
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    tables constant jsonb := pgguard.journal_today(work);
    parts int[];
    cells bigint;
    p record;
    refusals jsonb := '[]';
    goes_on boolean;
    tally jsonb;
BEGIN
    PERFORM pgguard.undo_progress('reading', of_step, steps, work);
    PERFORM pgguard.undo_stage_table(of_step, key::oid, value, coalesce(choice -> 'keep' -> key, '[]'), NOT choice -> 'others' ? key)
    FROM (SELECT * FROM jsonb_each(tables) ORDER BY value ->> 'name') AS t
    WHERE NOT pgguard.journal_is_ignored((value ->> 'relation')::oid);
    parts := pgguard.undo_parts_of(of_step);
    cells := pgguard.undo_stage(of_step, work, tables);

    PERFORM pgguard.undo_progress('checking', of_step, steps, work);
    FOR p IN SELECT * FROM pg_temp.pgguard_undo_parts WHERE step = of_step ORDER BY part LOOP
        IF p.keep <> '{}' THEN
            UPDATE pg_temp.pgguard_undo_rows AS r SET fate = 'conflict', conflict = pgguard.undo_conflict(
                'trigger', format('a kept column may be what %s derives data from, or what it derives', hook), NULL, hook)
            FROM unnest(p.keep) AS place, pgguard.undo_deriver(of_step, p.part, ARRAY[place]) AS hook
            WHERE r.part = p.part AND hook IS NOT NULL AND coalesce(fate, 'keep') = 'keep' AND action <> 'restore'
                AND (place = ANY (kept) OR action = 'remove');
        END IF;
        IF EXISTS (SELECT FROM pg_temp.pgguard_undo_rows WHERE part = p.part AND fate IS NULL) THEN
            PERFORM pgguard.undo_check(p.part, work, despite);
        END IF;
    END LOOP;

    goes_on := pgguard.undo_goes_on(of_step, work, skips);
    IF goes_on THEN
        IF pgguard.undo_rehearse(of_step, work) THEN
            goes_on := pgguard.undo_goes_on(of_step, work, skips);
        END IF;
    END IF;
    IF goes_on THEN
        PERFORM pgguard.undo_progress('writing', of_step, steps, work);
        refusals := to_jsonb(array_remove(ARRAY[pgguard.undo_write_step(of_step, work, skips)], NULL));
        PERFORM pgguard.undo_note_sequences(part) FROM unnest(parts) AS part;
        PERFORM pgguard.undo_note_parts(of_step, work.holder, cells);
    END IF;

    tally := pgguard.undo_tally(of_step);
    RETURN jsonb_build_object(
        'id', work.holder, 'tally', tally,
        'conflicts', refusals || to_jsonb(ARRAY(SELECT pgguard.undo_conflicts(of_step, work, most))),
        'conflict_count', jsonb_array_length(refusals)
            + (SELECT count(conflict) FROM pg_temp.pgguard_undo_parts WHERE step = of_step)
            + (SELECT coalesce(sum((each -> 'conflicts')::bigint), 0) FROM jsonb_array_elements(tally) AS each));
END $$;

-- `choices` has an entry for the holder of each transaction to undo: {"keep": {table: [column, ...]},
-- "others": [table, ...]}, with each table as its key in the record. `others` are left alone.
--
-- It gives {"steps", "triggers", "receipt"}, and no receipt if no row was changed. A conflict that is
-- not skipped raises PGG10 with the same in its DETAIL. Unless it `is_final`, no sequence is moved, and
-- the caller is to roll back. Values are printed and read as the recorders print them.
CREATE OR REPLACE FUNCTION pgguard.undo(choices jsonb, skips boolean, despite text[], is_final boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET work_mem = '8MB' SET row_security = off SET client_min_messages = notice
SET standard_conforming_strings = on SET quote_all_identifiers = off SET DateStyle = ISO SET IntervalStyle = postgres
SET TimeZone = 'UTC' SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C'
SET array_nulls = on SET xmloption = content AS $$
DECLARE
    most_conflicts int := 100;
    holders constant text[] := ARRAY(SELECT jsonb_object_keys(choices));
    work pgguard.journal_transactions;
    each_one record;
    opened oid[] := '{}';
    step jsonb;
    steps jsonb[] := '{}';
    undone text[] := '{}';
    refusals jsonb := '[]';
    is_stopped boolean := false;
    result jsonb;
BEGIN
    PERFORM pgguard.journal_admit(), pgguard.require_read_committed();
    IF skips IS NULL OR despite IS NULL OR array_position(despite, NULL) IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgguard: the arguments of an undo cannot be null';
    ELSIF NOT current_setting('track_counts')::boolean THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'an undo needs track_counts = on, to check what it changed';
    ELSIF NOT has_database_privilege(current_database(), 'TEMP') THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'an undo works in temporary tables, which needs: GRANT TEMPORARY ON DATABASE %I TO %I', current_database(), current_user);
    END IF;
    PERFORM set_config('pgguard.journal', 'on', true);
    SET CONSTRAINTS ALL IMMEDIATE;
    PERFORM pgguard.undo_create_stage();

    FOR each_one IN
        SELECT (t.value ->> 'relation')::oid AS relation, bool_or(NOT choices -> h.holder -> 'others' ? t.key) AS is_chosen
        FROM pgguard.journal_hold(holders) AS h, jsonb_each(h.tables) AS t
        WHERE t.value -> 'relation' <> 'null' GROUP BY 1 ORDER BY 1
    LOOP
        CONTINUE WHEN pgguard.journal_is_ignored(each_one.relation);
        IF each_one.is_chosen THEN
            PERFORM pgguard.undo_open_table(each_one.relation, despite);
            opened := opened || each_one.relation;
        ELSE
            PERFORM pgguard.undo_note_hooks(each_one.relation, despite);
        END IF;
    END LOOP;
    UPDATE pg_temp.pgguard_undo_actors SET path = pgguard.undo_search_path(role, opened);

    FOR work IN SELECT * FROM pgguard.journal_transactions WHERE holder = ANY (holders) ORDER BY recorded_at DESC LOOP
        IF work.undone_by IS NOT NULL OR pgguard.journal_bar(work) IS NOT NULL THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = format('%s cannot be undone because %s',
                work.receipt_id, coalesce(pgguard.journal_bar(work), 'it has been'));
        END IF;
        step := pgguard.undo_step(
            cardinality(steps) + 1, cardinality(holders), work, choices -> work.holder, skips, despite, most_conflicts);
        steps := steps || step;
        most_conflicts := greatest(0, most_conflicts - jsonb_array_length(step -> 'conflicts'));
        is_stopped := NOT skips AND step -> 'conflict_count' <> '0';
        EXIT WHEN is_stopped;
        IF step @? '$.tally[*] ? (@.fate == null)' THEN
            undone := undone || work.holder;
        END IF;
    END LOOP;

    IF NOT is_stopped THEN
        refusals := to_jsonb(ARRAY(SELECT pgguard.undo_pass_sequences(false)));
    END IF;
    result := jsonb_build_object('steps', steps, 'sequences', refusals, 'triggers', ARRAY(
        SELECT label FROM pg_temp.pgguard_undo_switches WHERE label IS NOT NULL ORDER BY ctid));
    IF is_stopped OR refusals <> '[]' THEN
        RAISE SQLSTATE 'PGG10' USING MESSAGE = 'the undo has conflicts', DETAIL = result;
    END IF;
    PERFORM pgguard.undo_as(actor, switch_on, false) FROM pg_temp.pgguard_undo_switches;
    IF undone <> '{}' THEN
        result := result || jsonb_build_object('receipt', pgguard.journal_seal_undo(undone, (
            SELECT min(name) || ' is not watched' FROM (
                SELECT DISTINCT name, relation FROM pg_temp.pgguard_undo_parts WHERE is_chosen AND relation IS NOT NULL
            ) AS written, pgguard.journal_trigger(relation) WHERE NOT working)));
        IF is_final THEN
            PERFORM pgguard.undo_pass_sequences(true);
        END IF;
    END IF;
    PERFORM pgguard.undo_drop_stage();
    RETURN result;
END $$;
