-- Later work on other rows can make a trigger's result depend on a row of the work, although it did
-- not then: the row has become the largest, or its invoice has been sent. The journal has nothing to
-- take back there. So the undo is rehearsed with such triggers on, to see what they would change.

-- Words for a value that this transaction has updated `since`, in a row that is newer than the work,
-- and that the undo would not revert. Times are left out, since a trigger stamps them anyway.
CREATE OR REPLACE FUNCTION pgguard.undo_unplanned_change(
    of_step int, work pgguard.journal_transactions, targets oid[], since timestamptz
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    touched record;
    unplanned text;
BEGIN
    FOR touched IN
        SELECT relation, row_key, pgguard.journal_merge(array_agg(image), array_agg(gain), '[]') AS pair
        FROM pgguard.journal_rows_of(transaction_timestamp(), pg_current_xact_id()),
            LATERAL (VALUES (before, -1::bigint), (after, 1)) AS v (image, gain)
        WHERE changed_at > since AND relation = ANY (targets) AND row_key IS NOT NULL AND before <> after
        GROUP BY relation, row_key
        HAVING bool_or(pgguard.undo_is_newer(replaced, work.xid)
            AND replaced NOT IN (SELECT xmin FROM pgguard.journal_rows WHERE (began, xid) = (work.began, work.xid)))
            AND (relation, row_key) NOT IN (
                SELECT p.relation, pgguard.undo_row_key(coalesce(after, before), p.key)
                FROM pg_temp.pgguard_undo_parts AS p JOIN pg_temp.pgguard_undo_rows AS r USING (part)
                WHERE step = of_step AND p.relation = ANY (targets) AND p.key <> '{}' AND action <> 'revert')
    LOOP
        SELECT format('%I of %s', attname, touched.relation::regclass) INTO unplanned
        FROM (
            SELECT *, row_number() OVER (ORDER BY attnum) AS position FROM pg_attribute
            WHERE attrelid = touched.relation AND attnum > 0 AND NOT attisdropped
        ) AS a JOIN pg_type AS t ON t.oid = atttypid
        WHERE position = ANY (pgguard.journal_differences(touched.pair[1], touched.pair[2]))
            AND typcategory <> 'D' AND attgenerated = '' AND NOT EXISTS (
                SELECT FROM pg_temp.pgguard_undo_parts AS p JOIN pg_temp.pgguard_undo_columns AS c USING (part)
                JOIN pg_temp.pgguard_undo_rows AS r USING (part)
                WHERE step = of_step AND p.relation = touched.relation AND c.number = attnum
                    AND r.unit = touched.row_key AND fate = 'aside' AND c.place = ANY (places));
        EXIT WHEN FOUND;
    END LOOP;
    RETURN unplanned;
END $$;

-- Gives whether it found a conflict.
CREATE OR REPLACE FUNCTION pgguard.undo_rehearse(of_step int, work pgguard.journal_transactions) RETURNS boolean
LANGUAGE plpgsql AS $function$
DECLARE
    endless constant bigint := 1::bigint << 62;
    started timestamptz;
    hook record;
    written oid[] := '{}';
    sources int[] := '{}';
    first_hook text;
    unplanned text;
BEGIN
    IF work.origin <> pgguard.journal_origin() OR NOT EXISTS (
        SELECT FROM pg_temp.pgguard_undo_parts WHERE step = of_step AND writer IS NOT NULL
    ) THEN
        RETURN false;
    END IF;
    BEGIN
        -- One whose source cannot be read might do what no rollback takes back.
        FOR hook IN
            SELECT p.part, p.actor, h.* FROM pg_temp.pgguard_undo_parts AS p JOIN pg_temp.pgguard_undo_hooks AS h USING (relation)
            WHERE step = of_step AND is_chosen AND host = relation AND kind = 'trigger' AND purpose = 'other'
                AND h.targets <> '{}' AND array_position(h.targets, NULL) IS NULL AND code ~* $$\m(update|conflict|merge)\M$$
                AND EXISTS (SELECT FROM pg_temp.pgguard_undo_rows AS r WHERE r.part = p.part AND fate IS NULL)
        LOOP
            PERFORM pgguard.undo_as(hook.actor, format('ALTER TABLE ONLY %s ENABLE TRIGGER %I', hook.host::regclass, hook.name), false);
            written := written || array_remove(hook.targets, hook.relation);
            sources := sources || hook.part;
            first_hook := coalesce(first_hook, hook.name);
        END LOOP;
        IF written <> '{}' THEN
            written := written || ARRAY(SELECT relid::oid FROM unnest(written) AS root, pg_partition_tree(root));
            -- The triggers are to do these. Their unit serves to find them by key.
            UPDATE pg_temp.pgguard_undo_rows AS r SET fate = 'aside', unit = pgguard.undo_row_key(after, p.key)
            FROM pg_temp.pgguard_undo_parts AS p
            WHERE step = of_step AND p.relation = ANY (written) AND r.part = p.part AND fate IS NULL AND action = 'revert';
            started := clock_timestamp();
            PERFORM pgguard.undo_write(of_step, -endless, endless, NULL);
            unplanned := pgguard.undo_unplanned_change(of_step, work, written, started);
        END IF;
        RAISE SQLSTATE 'PGG00';
    EXCEPTION
        WHEN lock_not_available OR transaction_rollback OR insufficient_resources OR operator_intervention THEN
            RAISE;
        WHEN OTHERS OR assert_failure THEN  -- a rehearsal that fails shows nothing
    END;
    IF unplanned IS NOT NULL THEN
        UPDATE pg_temp.pgguard_undo_parts SET conflict = pgguard.undo_conflict('trigger', format(
            'later work has made %s depend on these rows, by the trigger %s', unplanned, first_hook), NULL, first_hook)
        WHERE part = sources[1];
        UPDATE pg_temp.pgguard_undo_rows SET fate = 'conflict' WHERE part = ANY (sources) AND fate IS NULL;
    END IF;
    RETURN unplanned IS NOT NULL;
END $function$;
