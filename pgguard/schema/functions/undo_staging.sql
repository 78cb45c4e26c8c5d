-- Puts a work's net changes into temporary tables, where the rest of the undo works on them. They
-- spill to disk, so size is no limit. A `part` is one table of one piece of work, and a `place` is
-- a column's position in its images. Columns that were added since follow the recorded ones.

CREATE OR REPLACE FUNCTION pgguard.undo_create_stage() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    CREATE TEMP TABLE pgguard_undo_actors (role oid, path text);
    CREATE TEMP TABLE pgguard_undo_switches (actor oid, switch_on text, label text);
    CREATE TEMP TABLE pgguard_undo_sequences (sequence oid PRIMARY KEY, actor oid, furthest numeric);
    CREATE TEMP TABLE pgguard_undo_hooks AS SELECT 0::oid AS relation, * FROM pgguard.undo_hooks(0);
    CREATE TEMP TABLE pgguard_undo_parts (
        part int PRIMARY KEY, step int, recorded oid, relation oid, name text, actor oid,
        key int[], keep int[], hidden int[], is_chosen boolean,
        writer text,  -- a trigger or rule of its own that writes elsewhere
        conflict jsonb  -- one that concerns all its rows
    );
    CREATE INDEX ON pg_temp.pgguard_undo_parts (step);
    CREATE TEMP TABLE pgguard_undo_columns (
        part int, place int, number int, name text, quoted text, type oid,
        cast_type text,  -- with no length: a cast would cut a value silently where an assignment refuses
        base_type text, is_added boolean, is_generated boolean, is_identity boolean,
        loss text,  -- what has become of it, if it can no longer be written
        PRIMARY KEY (part, place)
    );
    CREATE TEMP TABLE pgguard_undo_rows (
        part int, number bigint, actor oid, changed_at timestamptz,
        unit bigint,  -- rows with the same are undone together or not at all
        action text,  -- restore, revert or remove
        before text[], after text[], now text[],  -- fields, as pgguard.journal_fields() gives them
        places int[], kept int[],  -- the columns to revert, and those to leave
        address tid, version xid,  -- of the row that has its key now
        write text, sets int[],  -- insert, update, delete or replace, with the values of `before`
        fate text,  -- null if it is undone. Else why it is not: conflict, linked, keep, table, or idle if it needs nothing
        conflict jsonb
    );
    CREATE INDEX ON pg_temp.pgguard_undo_rows (part, unit);
    CREATE TEMP TABLE pgguard_undo_moves (  -- see undo_versions.sql
        part int, row_key bigint, made_by xid, replaced xid, began timestamptz, xid xid8, changed_at timestamptz,
        before text COLLATE "C", after text COLLATE "C"
    );
    CREATE INDEX ON pg_temp.pgguard_undo_moves (part, row_key);
    PERFORM pgguard.undo_make_private('TABLE ' || oid::regclass, relacl, relowner) FROM pg_class
    WHERE relacl IS NOT NULL AND oid IN (SELECT to_regclass(name) FROM unnest(pgguard.undo_stage_tables()) AS name);
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_stage_tables() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(
    SELECT 'pg_temp.pgguard_undo_' || name
    FROM unnest('{actors,switches,sequences,hooks,parts,columns,rows,moves}'::text[]) AS name
);

CREATE OR REPLACE FUNCTION pgguard.undo_drop_stage() RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    runner text;
BEGIN
    FOR runner IN
        SELECT pgguard.undo_runner(role) FROM pg_temp.pgguard_undo_actors WHERE pgguard.undo_can_become(current_user, role)
    LOOP
        EXECUTE format('DROP FUNCTION %s(text, boolean, text)', runner);
    END LOOP;
    EXECUTE format('DROP TABLE %s CASCADE', array_to_string(pgguard.undo_stage_tables(), ', '));
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_pick(fields text[], places int[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    picked text[] := '{}';
    place int;
BEGIN
    FOREACH place IN ARRAY places LOOP
        picked := picked || fields[place];
    END LOOP;
    RETURN picked;
END $$;

-- The `row_key` that a recorder gives a row.
CREATE OR REPLACE FUNCTION pgguard.undo_row_key(fields text[], key int[]) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN hashtextextended(
    '(' || array_to_string(pgguard.undo_pick(fields, ARRAY(SELECT unnest(key) ORDER BY 1)), ',') || ')' COLLATE "C", 0);

-- Those of the places at which two rows differ.
CREATE OR REPLACE FUNCTION pgguard.undo_differing(one text[], other text[], places int[]) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    differing int[] := '{}';
    place int;
BEGIN
    FOREACH place IN ARRAY places LOOP
        IF one[place] <> other[place] THEN
            differing := differing || place;
        END IF;
    END LOOP;
    RETURN differing;
END $$;

-- The places of a part's columns that can be written: the recorded ones, or the added ones too.
CREATE OR REPLACE FUNCTION pgguard.undo_writable(of_part int, with_added boolean) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT place FROM pg_temp.pgguard_undo_columns
        WHERE part = of_part AND loss IS NULL AND NOT is_generated AND (with_added OR NOT is_added) ORDER BY place);
END $$;

-- The places in a part of a constraint's columns, which are numbered as in `host`.
CREATE OR REPLACE FUNCTION pgguard.undo_places(of_part int, host oid, numbers int2[]) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT c.place FROM unnest(numbers) WITH ORDINALITY AS k (number, position)
        JOIN pg_attribute ON (attrelid, attnum) = (host, k.number)
        JOIN pg_temp.pgguard_undo_columns AS c ON c.part = of_part AND c.name = attname::text AND c.loss IS NULL
        ORDER BY position);
END $$;

-- `layout` is an entry of pgguard.journal_today(), and `keep` holds names of columns.
CREATE OR REPLACE FUNCTION pgguard.undo_stage_table(
    step int, recorded oid, layout jsonb, keep jsonb, is_chosen boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new_part constant int := (SELECT coalesce(max(part), 0) + 1 FROM pg_temp.pgguard_undo_parts);
    today constant oid := layout ->> 'relation';
    key constant int[] := ARRAY(SELECT jsonb_array_elements(layout -> 'key')::int);
BEGIN
    INSERT INTO pg_temp.pgguard_undo_columns
    SELECT new_part, row_number() OVER (ORDER BY was.place, attnum), attnum, coalesce(attname, was.name),
        quote_ident(attname), atttypid, format_type(atttypid, -1),
        format_type(CASE WHEN atttypid < 16384 THEN atttypid ELSE pgguard.journal_base_type(atttypid) END, -1),
        was.place IS NULL, attgenerated IS NOT NULL AND attgenerated <> '', attidentity = 'a',
        CASE
            WHEN attname IS NULL THEN 'dropped'
            WHEN format_type(atttypid, atttypmod) <> was.type
            THEN format('retyped from %s to %s', was.type, format_type(atttypid, atttypmod))
        END
    FROM ROWS FROM (
        jsonb_array_elements_text(layout -> 'columns'), jsonb_array_elements_text(layout -> 'types'),
        jsonb_array_elements_text(layout -> 'now')
    ) WITH ORDINALITY AS was (name, type, now, place)
    FULL JOIN (
        SELECT attname::text COLLATE "default", attnum, atttypid, atttypmod, attgenerated, attidentity
        FROM pg_attribute WHERE attrelid = today AND attnum > 0 AND NOT attisdropped
    ) AS a ON attname = was.now;

    INSERT INTO pg_temp.pgguard_undo_parts
    SELECT new_part, step, recorded, today, coalesce(today::regclass::text, layout ->> 'name'),
        CASE WHEN is_chosen AND today IS NOT NULL THEN pgguard.undo_actor(today) END, key,
        coalesce(array_agg(place) FILTER (
            WHERE (keep ? name OR keep ? (layout -> 'columns' ->> place - 1)) AND place <> ALL (key)), '{}'),
        pgguard.journal_hidden(today, coalesce(array_agg(name ORDER BY place), '{}')), is_chosen,
        (SELECT min(h.name) FROM pg_temp.pgguard_undo_hooks AS h WHERE h.relation = today AND targets <> '{}')
    FROM pg_temp.pgguard_undo_columns WHERE part = new_part;
END $$;

-- Stages the changes that no earlier undo has taken back. Gives the cells of the whole work.
CREATE OR REPLACE FUNCTION pgguard.undo_stage(of_step int, work pgguard.journal_transactions, tables jsonb)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    cells bigint;
    staged bigint;
BEGIN
    -- A cursor WITH HOLD, for one, can write between the seal and the commit.
    IF (
        SELECT (count(*) FILTER (WHERE tables ? relation::text), count(*) FILTER (
            WHERE tables ? relation::text OR (SELECT relpersistence <> 't' FROM pg_class WHERE oid = relation)
        )) <> (work.row_count, work.row_count)
        FROM pgguard.journal_rows_of(work.began, work.xid)
    ) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            'the journal does not hold exactly the rows that %s was sealed with', work.receipt_id);
    END IF;

    WITH parts AS MATERIALIZED (
        SELECT p.*, ARRAY(
            SELECT place FROM pg_temp.pgguard_undo_columns AS c
            WHERE c.part = p.part AND NOT is_added AND NOT is_generated AND place <> ALL (keep) ORDER BY place
        ) AS revertible
        FROM pg_temp.pgguard_undo_parts AS p WHERE step = of_step
    ), added AS (
        INSERT INTO pg_temp.pgguard_undo_rows (part, number, actor, changed_at, unit, action, before, after, places, kept, fate)
        -- Units are tried in their order: removals first, and later tables, which tend to be children, first among those.
        SELECT part, number, actor, changed_at, CASE WHEN before IS NULL THEN -number ELSE number END,
            CASE WHEN before IS NULL THEN 'remove' WHEN after IS NULL THEN 'restore' ELSE 'revert' END,
            before, after, pgguard.undo_differing(before, after, revertible),
            CASE WHEN keep <> '{}' THEN pgguard.undo_differing(before, after, keep) END,
            CASE WHEN NOT is_chosen THEN 'table' END
        FROM (
            SELECT relation AS recorded, number, changed_at,
                pgguard.journal_fields(before) AS before, pgguard.journal_fields(after) AS after
            FROM (
                -- The latest first, which is the order in which rows can give back unique values.
                SELECT *, row_number() OVER (ORDER BY relation, changed_at DESC, before, after) AS number
                FROM pgguard.journal_net_with_times(work.began, work.xid, tables), generate_series(1, times)
            ) AS numbered
            OFFSET 0
        ) AS changes
        JOIN parts USING (recorded)
        RETURNING coalesce(cardinality(places || kept), 1) AS cells
    )
    SELECT coalesce(sum(added.cells), 0), count(*) INTO cells, staged FROM added;

    IF staged > 1000 THEN
        ANALYZE pg_temp.pgguard_undo_rows (part, unit, number, action, fate);
    END IF;
    IF EXISTS (SELECT FROM pgguard.journal_undone_parts AS u WHERE u.work = undo_stage.work.holder) THEN
        PERFORM pgguard.undo_drop_undone(of_step, work.holder);
    END IF;
    UPDATE pg_temp.pgguard_undo_rows SET fate = CASE WHEN kept <> '{}' THEN coalesce(fate, 'keep') ELSE 'idle' END
    WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND places = '{}';
    RETURN cells;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_parts_of(of_step int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT part FROM pg_temp.pgguard_undo_parts WHERE step = of_step);
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_drop_undone(of_step int, of_work text) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    UPDATE pg_temp.pgguard_undo_rows AS r
    SET places = ARRAY(SELECT unnest(r.places) EXCEPT SELECT unnest(done.places) ORDER BY 1),
        kept = ARRAY(SELECT unnest(r.kept) EXCEPT SELECT unnest(done.places) ORDER BY 1)
    FROM (
        SELECT number, array_agg(place) AS places
        FROM pgguard.journal_parts_in_force(of_work) AS u, generate_series(first, last) AS number,
            unnest(coalesce(u.places, '{0}')) AS place
        GROUP BY number
    ) AS done
    WHERE r.part = ANY (pgguard.undo_parts_of(of_step)) AND r.number = done.number;
END $$;
