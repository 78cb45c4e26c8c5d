-- When only some rows are undone: which of them go together.

-- Makes one unit of each pair. Units that are in several pairs all become one.
CREATE OR REPLACE FUNCTION pgguard.undo_join_units(parts int[], ones bigint[], others bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    WITH ends AS (
        SELECT one, other, unit, count(*) OVER (PARTITION BY unit) > 1 AS is_shared
        FROM (SELECT DISTINCT one, other, unnest(ARRAY[one, other]) AS unit FROM unnest(ones, others) AS p (one, other)) AS e
        WHERE one <> other
    ), judged AS (
        SELECT *, bool_or(is_shared) OVER (PARTITION BY one, other) AS is_tangled FROM ends
    ), renamed AS (
        SELECT DISTINCT unit, CASE WHEN is_tangled THEN min(unit) OVER (PARTITION BY is_tangled) ELSE one END AS joined
        FROM judged
    )
    UPDATE pg_temp.pgguard_undo_rows AS r SET unit = joined FROM renamed
    WHERE r.part = ANY (parts) AND r.unit = renamed.unit AND joined <> r.unit;
END $$;

-- An update of the key, in a table with none, or across partitions has left two changes or more.
-- To undo only one would double or lose the row.
CREATE OR REPLACE FUNCTION pgguard.undo_link_moves(of_step int, work pgguard.journal_transactions) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    ones bigint[];
    others bigint[];
BEGIN
    WITH parts AS MATERIALIZED (
        SELECT part, recorded, key, to_jsonb(key) AS json_key, pg_partition_root(relation) AS root
        FROM pg_temp.pgguard_undo_parts WHERE step = of_step
    ), recorded AS (
        SELECT part, root, row_key, before, after, changed_at, json_key
        FROM pgguard.journal_rows_of(work.began, work.xid) JOIN parts ON relation = recorded
        WHERE root IS NOT NULL OR row_key IS NULL AND before <> after
    ), keyed AS (
        SELECT part, root, changed_at,
            part || ':' || CASE WHEN before IS NOT NULL THEN pgguard.journal_key(before, json_key) END AS old_key,
            part || ':' || CASE WHEN after IS NOT NULL THEN pgguard.journal_key(after, json_key) END AS new_key
        FROM recorded
    ), moves AS (
        SELECT old_key, new_key FROM keyed WHERE old_key <> new_key
        UNION
        SELECT old_key, next_key FROM (
            SELECT *, lead(part) OVER w AS next_part, lead(CASE WHEN old_key IS NULL THEN new_key END) OVER w AS next_key
            FROM keyed WHERE root IS NOT NULL WINDOW w AS (PARTITION BY root ORDER BY changed_at)
        ) AS each WHERE new_key IS NULL AND next_part <> part AND next_key IS NOT NULL
    ), staged AS (
        SELECT unit, part || ':' || CASE key
            WHEN '{}' THEN '(' || array_to_string(coalesce(before, after[:cardinality(pgguard.undo_recorded(part))]), ',') || ')'
            ELSE array_to_string(pgguard.undo_pick(coalesce(after, before), key), ',') || ','
        END COLLATE "C" AS key
        FROM pg_temp.pgguard_undo_rows JOIN parts USING (part)
        WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND EXISTS (SELECT FROM moves)
    ), ends AS (
        -- A key that the row only passed through has no unit. 0 stands for all of those.
        SELECT key, min(coalesce(unit, 0)) AS unit, array_agg(unit) AS units
        FROM (SELECT old_key FROM moves UNION SELECT new_key FROM moves) AS k (key) LEFT JOIN staged USING (key) GROUP BY key
    )
    SELECT array_agg(one), array_agg(other) INTO ones, others FROM (
        SELECT origin.unit, goal.unit FROM moves
        JOIN ends AS origin ON origin.key = old_key JOIN ends AS goal ON goal.key = new_key
        UNION ALL
        SELECT unit, unnest(units) FROM ends
    ) AS pairs (one, other);
    PERFORM pgguard.undo_join_units(pgguard.undo_parts_of(of_step), ones, others);
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_recorded(of_part int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT place FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND NOT is_added);
END $$;

-- The parts that a trigger ties together: its own table, and those of the work that it may have written.
CREATE OR REPLACE FUNCTION pgguard.undo_derivations(of_step int)
RETURNS TABLE (source int, target int, hook text, code text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT s.part, t.part, h.name, h.code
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
    derived int[];
    units bigint[];
BEGIN
    PERFORM pgguard.undo_link_moves(of_step, work);
    -- The journal does not say from which row a trigger derived which.
    derived := ARRAY(SELECT unnest(ARRAY[source, target]) FROM pgguard.undo_derivations(of_step) WHERE target IS NOT NULL);
    units := ARRAY(SELECT DISTINCT unit FROM pg_temp.pgguard_undo_rows WHERE part = ANY (derived));
    IF cardinality(units) > 1 THEN
        PERFORM pgguard.undo_join_units(parts, array_fill(units[1], ARRAY[cardinality(units)]), units);
    END IF;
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
