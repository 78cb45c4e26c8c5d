-- Where a trigger writes elsewhere, any later change to a row may have derived data from the values
-- that an undo would take away. But the journal holds only an update's changed columns.
--
-- A journal row has the xmin of the version that it records, which freezing and VACUUM FULL keep. So
-- a row is as some work left it if every version since is in the journal, and they come to nothing.

CREATE OR REPLACE FUNCTION pgguard.undo_is_as_left(
    of_part int, work pgguard.journal_transactions, of_relation oid, of_key bigint, left_at timestamptz, version xid
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH versions AS (
            SELECT *, (began, xid) = (work.began, work.xid) AS is_own FROM (
                SELECT xmin AS made_by, replaced, began, xid, changed_at, before, after FROM pgguard.journal_rows
                WHERE relation = of_relation AND row_key = of_key
                UNION ALL
                SELECT made_by, replaced, began, xid, changed_at, before, after FROM pg_temp.pgguard_undo_moves
                WHERE part = of_part AND row_key = of_key
            ) AS r
            WHERE changed_at > left_at OR (began, xid) = (work.began, work.xid)
        )
        SELECT version IN (SELECT made_by FROM versions) AND NOT EXISTS (
            SELECT FROM versions
            WHERE NOT is_own AND before IS NOT NULL AND (replaced IN (SELECT made_by FROM versions)) IS NOT TRUE
        ) AND (
            SELECT count(*) = 0 OR pgguard.journal_merge(array_agg(image), array_agg(gain), '[]') = '{NULL,NULL}'
            FROM versions, LATERAL (VALUES (before, -1::bigint), (after, 1)) AS v (image, gain)
            WHERE NOT is_own AND image IS NOT NULL AND NOT EXISTS (
                SELECT FROM pgguard.journal_undone_parts AS u
                WHERE u.work = undo_is_as_left.work.holder AND u.undo = concat(xid, '@', extract(epoch FROM began)))
        )
    );
END $$;

-- Changes that have no `row_key`, as of the key itself, are in no index. This finds those of the work
-- and since, each as a delete and an insert. Gives whether there are any.
CREATE OR REPLACE FUNCTION pgguard.undo_stage_moves(of_part int, work pgguard.journal_transactions, of_relation oid, key int[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pg_temp.pgguard_undo_moves
    SELECT of_part, pgguard.undo_row_key(pgguard.journal_fields(coalesce(v.before, v.after)), key),
        r.xmin, replaced, began, xid, changed_at, v.before, v.after
    FROM (
        SELECT began, xid FROM pgguard.journal_transactions
        WHERE recorded_at >= work.recorded_at AND strpos(tables, format('"%s":', of_relation)) > 0
        UNION SELECT transaction_timestamp(), pg_current_xact_id()
    ) AS later
    JOIN pgguard.journal_rows AS r USING (began, xid), LATERAL (VALUES (r.before, NULL), (NULL, r.after)) AS v (before, after)
    WHERE relation = of_relation AND row_key IS NULL AND coalesce(v.before, v.after) IS NOT NULL;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_check_versions(of_part int, work pgguard.journal_transactions, compared int[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p record;
    is_whole boolean;
    is_restored constant boolean := work.origin <> pgguard.journal_origin();
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    is_whole := NOT EXISTS (
        SELECT FROM pgguard.journal_rows_of(work.began, work.xid) WHERE relation = p.recorded AND row_key IS NOT NULL);
    UPDATE pg_temp.pgguard_undo_rows SET fate = 'conflict', conflict = pgguard.undo_conflict('trigger', format(
        'the row %s since, and %s may have derived other data from it',
        CASE WHEN is_restored AND NOT is_whole THEN 'has been copied, and may have changed,' ELSE 'has been written' END, p.writer
    ), NULL, p.writer)
    WHERE part = of_part AND fate IS NULL AND action = 'revert' AND CASE
        WHEN is_whole THEN pgguard.undo_differing(now, after, compared) <> '{}'
        WHEN is_restored THEN true
        ELSE NOT pgguard.undo_is_as_left(of_part, work, p.relation, pgguard.undo_row_key(after, p.key), changed_at, version)
    END;
    IF FOUND AND NOT (is_whole OR is_restored) THEN
        IF pgguard.undo_stage_moves(of_part, work, p.relation, p.key) THEN
            UPDATE pg_temp.pgguard_undo_rows SET fate = NULL, conflict = NULL
            WHERE part = of_part AND CASE WHEN conflict ->> 'problem' LIKE 'the row has been written%' THEN
                pgguard.undo_is_as_left(of_part, work, p.relation, pgguard.undo_row_key(after, p.key), changed_at, version)
            END;
        END IF;
    END IF;
END $$;
