-- When only some rows are undone: which of them go together.

-- Makes one unit of all that these pairs connect. Each round joins every unit to its least neighbour.
-- The last joins all that still are apart, which only long chains are.
CREATE OR REPLACE FUNCTION pgguard.undo_join_units(parts int[], ones bigint[], others bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    rounds constant int := 6;
BEGIN
    FOR round IN 1 .. rounds LOOP
        EXIT WHEN ones IS NULL;
        WITH pairs AS (
            SELECT * FROM unnest(ones, others) AS p (one, other) WHERE one <> other
        ), renamed AS (
            SELECT unit, CASE round WHEN rounds THEN min(unit) OVER () ELSE min(least(one, other)) END AS joined
            FROM (SELECT *, unnest(ARRAY[one, other]) AS unit FROM pairs) AS ends GROUP BY unit
        ), applied AS (
            UPDATE pg_temp.pgguard_undo_rows AS r SET unit = joined FROM renamed
            WHERE r.part = ANY (parts) AND r.unit = renamed.unit AND joined <> r.unit
        )
        SELECT array_agg(a.joined), array_agg(b.joined) INTO ones, others
        FROM pairs JOIN renamed AS a ON a.unit = one JOIN renamed AS b ON b.unit = other WHERE a.joined <> b.joined;
    END LOOP;
END $$;

-- Joins the units that the journal's own rows connect, which it knows by part and key.
--
-- An update of the key, in a table with none, or across partitions has left two changes or more. To
-- undo only one would double or lose the row.
--
-- What a row's trigger wrote to one of the `targets` was recorded right before that row if the trigger
-- `is_early`, and else right after it. Gives the targets to which some row of the `source` wrote nothing:
-- a trigger that recounts may have found its work done already.
CREATE OR REPLACE FUNCTION pgguard.undo_link_rows(
    of_step int, work pgguard.journal_transactions, source int, targets int[], is_early boolean
) RETURNS int[] LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    ones bigint[];
    others bigint[];
    unexplained int[];
BEGIN
    WITH parts AS MATERIALIZED (
        SELECT part, recorded, key, to_jsonb(key) AS json_key, pg_partition_root(relation) AS root,
            cardinality(pgguard.undo_recorded(part)) AS width
        FROM pg_temp.pgguard_undo_parts WHERE step = of_step
    ), keyed AS (
        SELECT part, root, changed_at,
            part || ':' || CASE WHEN before IS NOT NULL THEN pgguard.journal_key(before, json_key) END AS old_key,
            part || ':' || CASE WHEN after IS NOT NULL THEN pgguard.journal_key(after, json_key) END AS new_key
        FROM pgguard.journal_rows_of(work.began, work.xid) JOIN parts ON relation = recorded
        WHERE CASE WHEN source IS NULL THEN root IS NOT NULL OR row_key IS NULL AND before <> after
            ELSE part = ANY (source || targets) END
    ), firings AS (
        SELECT part, coalesce(new_key, old_key) AS key, count(*) FILTER (WHERE part = source)
            OVER (ORDER BY extract(epoch FROM changed_at) * CASE WHEN is_early THEN -1 ELSE 1 END) AS firing
        FROM keyed WHERE source IS NOT NULL
    ), links (one_key, other_key) AS (
        SELECT old_key, new_key FROM keyed WHERE source IS NULL AND old_key <> new_key
        UNION
        SELECT old_key, next_key FROM (
            SELECT *, lead(part) OVER w AS next_part, lead(CASE WHEN old_key IS NULL THEN new_key END) OVER w AS next_key
            FROM keyed WHERE source IS NULL AND root IS NOT NULL WINDOW w AS (PARTITION BY root ORDER BY changed_at)
        ) AS each WHERE new_key IS NULL AND next_part <> part AND next_key IS NOT NULL
        UNION
        SELECT key, min(key) OVER (PARTITION BY firing) FROM firings WHERE firing > 0
    ), staged AS (
        SELECT unit, part || ':' || CASE key
            WHEN '{}' THEN '(' || array_to_string(coalesce(before, after[:width]), ',') || ')'
            ELSE array_to_string(pgguard.undo_pick(coalesce(after, before), key), ',') || ','
        END COLLATE "C" AS key
        FROM pg_temp.pgguard_undo_rows JOIN parts USING (part)
        WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND EXISTS (SELECT FROM links)
    ), ends AS (
        -- A key whose changes come to nothing has no unit, and gets a number that none has.
        SELECT key, coalesce(min(unit), (1::bigint << 60) + row_number() OVER ()) AS unit, array_agg(unit) AS units
        FROM (SELECT one_key FROM links UNION SELECT other_key FROM links) AS k (key) LEFT JOIN staged USING (key)
        GROUP BY key
    )
    SELECT array_agg(one), array_agg(other), ARRAY(
        SELECT unnest(targets)
        EXCEPT
        SELECT part FROM firings WHERE firing > 0 GROUP BY part
        HAVING count(DISTINCT firing) = (SELECT count(*) FROM firings WHERE part = source)
    ) INTO ones, others, unexplained
    FROM (
        SELECT origin.unit, goal.unit FROM links
        JOIN ends AS origin ON origin.key = one_key JOIN ends AS goal ON goal.key = other_key
        UNION ALL
        SELECT unit, unnest(units) FROM ends
    ) AS pairs (one, other) WHERE one <> other;
    PERFORM pgguard.undo_join_units(pgguard.undo_parts_of(of_step), ones, others);
    RETURN unexplained;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_recorded(of_part int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT place FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND NOT is_added);
END $$;

-- The parts that a trigger ties together: its own table, and those of the work that it may have written.
-- Only a plain AFTER ROW trigger has an `is_early`: triggers fire in the order of their names.
CREATE OR REPLACE FUNCTION pgguard.undo_derivations(of_step int)
RETURNS TABLE (source int, target int, hook text, code text, is_early boolean) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT s.part, t.part, h.name, h.code, (
        SELECT bool_and(t.tgname < recorder.tgname) FROM pg_trigger AS t JOIN pg_trigger AS recorder USING (tgrelid)
        WHERE h.kind = 'trigger' AND (t.tgrelid, t.tgname) = (h.host, h.name::name) AND t.tgtype & 3 = 1 AND t.tgconstraint = 0
            AND starts_with(recorder.tgfoid::regproc::text, 'pgguard.journal_record')
        HAVING count(*) = 1
    )
    FROM pg_temp.pgguard_undo_parts AS s
    JOIN pg_temp.pgguard_undo_hooks AS h ON h.relation = s.relation AND h.targets <> '{}'
    LEFT JOIN pg_temp.pgguard_undo_parts AS t ON t.step = of_step
        AND (array_position(h.targets, NULL) IS NOT NULL OR h.targets && pgguard.undo_lineage(t.relation))
    WHERE s.step = of_step;
END $$;

-- Whether a column may be the source or the result of a trigger, so that it cannot be left alone.
CREATE OR REPLACE FUNCTION pgguard.undo_deriver(of_step int, of_part int, of_places int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $function$
BEGIN
    RETURN (
        SELECT min(hook) FROM pgguard.undo_derivations(of_step), pg_temp.pgguard_undo_columns AS c
        WHERE of_part IN (source, target) AND c.part = of_part AND c.place = ANY (of_places) AND (
            code ~* ('(^|\W)' || regexp_replace(c.name, '\W', '.', 'g') || '($|\W)')
            OR code ~* $$\mexecute\M|(?<!\mreturn\s+)\m(new|old)\M(?!\s*\.\s*[\w"])|\mselect\s+\*$$)
    );
END $function$;

CREATE OR REPLACE FUNCTION pgguard.undo_link(of_step int, work pgguard.journal_transactions) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    parts constant int[] := pgguard.undo_parts_of(of_step);
    tied record;
    units bigint[];
BEGIN
    PERFORM pgguard.undo_link_rows(of_step, work, NULL, '{}', NULL);
    FOR tied IN
        SELECT source, is_early, array_agg(DISTINCT target) AS targets,
            bool_or(target IN (SELECT source FROM pgguard.undo_derivations(of_step))) AS is_chain
        FROM pgguard.undo_derivations(of_step) WHERE target IS NOT NULL GROUP BY source, is_early
    LOOP
        IF tied.is_early IS NOT NULL AND NOT tied.is_chain THEN
            CONTINUE WHEN pgguard.undo_link_rows(of_step, work, tied.source, tied.targets, tied.is_early) = '{}';
        END IF;
        -- It is not known from which row the trigger derived which.
        units := ARRAY(SELECT DISTINCT unit FROM pg_temp.pgguard_undo_rows WHERE part = ANY (tied.source || tied.targets) ORDER BY 1);
        IF cardinality(units) > 1 THEN
            PERFORM pgguard.undo_join_units(parts, array_fill(units[1], ARRAY[cardinality(units)]), units);
        END IF;
    END LOOP;
END $$;

-- Leaves the rows that go with one that is left. So it does with those that would refer to a parent
-- which is not restored, since another row may have its key by now.
CREATE OR REPLACE FUNCTION pgguard.undo_leave_linked(of_step int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    reference record;
    is_growing boolean := true;
BEGIN
    WHILE is_growing LOOP
        PERFORM pgguard.undo_leave_units(pgguard.undo_parts_of(of_step));
        is_growing := false;
        FOR reference IN
            SELECT child.part AS child, pgguard.undo_places(child.part, conrelid, conkey) AS referring,
                parent.part AS parent, pgguard.undo_places(parent.part, confrelid, confkey) AS referred
            FROM pg_temp.pgguard_undo_parts AS child
            JOIN pg_constraint ON conrelid = ANY (pgguard.undo_lineage(child.relation)) AND contype = 'f'
            JOIN pg_temp.pgguard_undo_parts AS parent ON parent.step = of_step AND parent.relation = confrelid
            WHERE child.step = of_step
        LOOP
            is_growing := pgguard.undo_leave_orphans(reference.child, reference.referring, reference.parent, reference.referred)
                OR is_growing;
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_leave_units(parts int[]) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    UPDATE pg_temp.pgguard_undo_rows SET fate = 'linked'
    WHERE part = ANY (parts) AND fate IS NULL AND unit IN (
        SELECT unit FROM pg_temp.pgguard_undo_rows WHERE part = ANY (parts) AND fate IN ('conflict', 'linked', 'table'));
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_leave_orphans(child int, referring int[], parent int, referred int[])
RETURNS boolean LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    UPDATE pg_temp.pgguard_undo_rows SET fate = 'linked'
    WHERE part = child AND fate IS NULL AND (places && referring) IS NOT FALSE
        AND ('' = ANY (pgguard.undo_pick(before, referring))) IS FALSE AND pgguard.undo_pick(before, referring) IN (
            SELECT pgguard.undo_pick(before, referred) FROM pg_temp.pgguard_undo_rows
            WHERE part = parent AND action = 'restore' AND fate IN ('conflict', 'linked', 'table'));
    RETURN FOUND;
END $$;
