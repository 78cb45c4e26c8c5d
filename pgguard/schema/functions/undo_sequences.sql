-- Moves sequences past the values that an undo restores, which they would otherwise give again.

CREATE OR REPLACE FUNCTION pgguard.undo_note_sequences(of_part int) RETURNS void
LANGUAGE plpgsql AS $function$
DECLARE
    p record;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    -- A sequence feeds a column as its default, or by being owned by it here or in a partition's
    -- parent. One that cycles is meant to give values again.
    WITH feeds (name, sequence) AS (
        SELECT attname, refobjid
        FROM pg_attrdef AS d
        JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
        JOIN pg_depend ON (classid, objid, refclassid) = (d.tableoid, d.oid, 'pg_class'::regclass)
        WHERE adrelid = p.relation AND pg_get_expr(adbin, adrelid) ~ '^\(*nextval\(.*::regclass\)(\)::\w+)?$'
        UNION
        SELECT attname, objid
        FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i')
            AND refobjid = ANY (p.relation || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(p.relation)))
            AND NOT atthasdef
    )
    INSERT INTO pg_temp.pgguard_undo_sequences AS s
    SELECT seqrelid, p.actor, max(reached)
    FROM feeds JOIN pg_sequence ON seqrelid = feeds.sequence AND NOT seqcycle
    JOIN pg_temp.pgguard_undo_columns AS c ON c.part = of_part AND c.name = feeds.name::text, LATERAL (
        SELECT max(value * sign(seqincrement::numeric)) AS reached
        FROM pg_temp.pgguard_undo_rows AS r,
            LATERAL (SELECT CASE WHEN before[c.place] ~ '^-?[0-9]{1,19}$' THEN before[c.place]::numeric END) AS v (value)
        WHERE r.part = of_part AND fate IS NULL AND (write IN ('insert', 'replace') OR c.place = ANY (sets))
            -- To pass a value at its very end would use the sequence up.
            AND value BETWEEN seqmin AND seqmax AND value + seqincrement BETWEEN seqmin AND seqmax
    ) AS restored
    WHERE reached IS NOT NULL GROUP BY seqrelid
    ON CONFLICT (sequence) DO UPDATE SET furthest = greatest(s.furthest, excluded.furthest);
END $function$;

-- Gives the conflicts. No rollback takes a move back, so a plan only checks, and an undo `moves` last of all.
CREATE OR REPLACE FUNCTION pgguard.undo_pass_sequences(moves boolean) RETURNS SETOF jsonb
LANGUAGE plpgsql AS $$
DECLARE
    -- setval() would rewind a sequence that others had just taken further. They cannot take it this
    -- far in the moment since it was read, and up to here it is moved by nextval().
    most_steps constant int := 100000;
    s record;
    upcoming numeric;
    steps numeric;
    problem text;
BEGIN
    FOR s IN
        SELECT sequence::regclass AS name, furthest * sign(seqincrement::numeric) AS value, seqincrement AS increment,
            CASE WHEN pgguard.undo_can_become(current_user, relowner) THEN pgguard.undo_actor(sequence) ELSE actor END AS actor,
            relnamespace
        FROM pg_temp.pgguard_undo_sequences JOIN pg_sequence ON seqrelid = sequence JOIN pg_class AS c ON c.oid = sequence
    LOOP
        upcoming := NULL;
        IF has_sequence_privilege(s.name, 'SELECT') AND has_schema_privilege(s.relnamespace, 'USAGE') THEN
            EXECUTE format('SELECT last_value + $1::numeric * is_called::int FROM %s', s.name) INTO upcoming USING s.increment;
        ELSIF has_sequence_privilege(s.actor, s.name, 'SELECT') AND has_schema_privilege(s.actor, s.relnamespace, 'USAGE') THEN
            SELECT number + s.increment::numeric * value::int INTO upcoming FROM pgguard.undo_as(s.actor, format(
                'SELECT last_value, NULL::tid, NULL::xid, is_called::int::text FROM %s', s.name));
        ELSIF has_sequence_privilege(s.actor, s.name, 'USAGE') THEN
            SELECT number + s.increment::numeric INTO upcoming FROM pgguard.undo_as(s.actor, format(
                'SELECT pg_sequence_last_value(%s), NULL::tid, NULL::xid, NULL::text', s.name::oid));
        END IF;
        steps := floor((s.value - upcoming) / s.increment) + 1;
        CONTINUE WHEN steps <= 0;
        problem := CASE
            WHEN steps IS NULL THEN 'checking that it is past the restored values needs SELECT on it'
            WHEN NOT has_sequence_privilege(s.actor, s.name, CASE WHEN steps > most_steps THEN 'UPDATE' ELSE 'UPDATE, USAGE' END)
            THEN 'it is behind a restored value, and moving it needs UPDATE on it'
        END;
        IF problem IS NOT NULL THEN
            RETURN NEXT jsonb_build_object('kind', 'sequence', 'table', s.name::text, 'problem', problem, 'role', s.actor::regrole::text);
        ELSIF moves THEN
            -- Without DISCARD, nextval() would give cached values.
            PERFORM pgguard.undo_as(s.actor, 'DISCARD SEQUENCES; ' || CASE WHEN steps > most_steps
                THEN format('SELECT setval(%s, %L)', s.name::oid, s.value)
                ELSE format('SELECT count(nextval(%s)) FROM generate_series(1, %s)', s.name::oid, steps)
            END, false);
        END IF;
    END LOOP;
END $$;
