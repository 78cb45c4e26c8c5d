-- Writes one transaction's undo, and makes sure that nothing else happened.
--
-- It is one statement, since foreign keys are checked at a statement's end. So no order of tables is
-- needed, which cycles would not have. Unique indexes are checked row by row, so deletes come first,
-- then updates, then inserts.

-- An image as the recorders print it, which for a regclass depends on the search_path.
CREATE OR REPLACE FUNCTION pgguard.undo_image(fields record) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN concat(fields);
END $$;

-- SQL that sets these places from the fields `source`. A column that is not in `x.sets` keeps its
-- stored value, which is not even read.
CREATE OR REPLACE FUNCTION pgguard.undo_assignments(of_part int, places int[], source text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT string_agg(format(
            '%1$s = CASE WHEN %2$s = ANY (x.sets) THEN pgguard.journal_value(%3$s[%2$s])::%4$s ELSE t.%1$s END',
            quoted, place, source, cast_type), ', ')
        FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND place = ANY (places)
    );
END $$;

-- For each kind of write among some units: its SQL, which gives an image for each row, with the number
-- of rows and the sum of their images' hashes that it should come to.
CREATE OR REPLACE FUNCTION pgguard.undo_writes(of_step int, first bigint, last bigint)
RETURNS TABLE (actor oid, relation oid, phase int, statement text, expected_rows bigint, expected_sum numeric)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    w record;
    written int[];
    source text;
BEGIN
    FOR w IN
        SELECT p.*, kinds.* FROM pg_temp.pgguard_undo_parts AS p, LATERAL (
            SELECT write, count(*) AS rows FROM pg_temp.pgguard_undo_rows
            WHERE part = p.part AND unit BETWEEN first AND last AND fate IS NULL AND write IS NOT NULL GROUP BY write
        ) AS kinds WHERE step = of_step ORDER BY part
    LOOP
        SELECT w.actor, w.relation, w.rows INTO actor, relation, expected_rows;
        source := format(
            '(SELECT address, before, sets FROM pg_temp.pgguard_undo_rows_%s WHERE part = %s AND fate IS NULL'
            ' AND unit BETWEEN %L AND %L AND write = %L ORDER BY number) AS x', actor, w.part, first, last, w.write);
        IF w.write IN ('delete', 'replace') THEN
            SELECT 1, 0, format('DELETE FROM ONLY %s AS t USING %s WHERE t.ctid = x.address RETURNING NULL::pg_catalog.text', w.name, source)
            INTO phase, expected_sum, statement;
            RETURN NEXT;
        END IF;
        CONTINUE WHEN w.write = 'delete';
        IF w.write = 'update' THEN
            written := ARRAY(
                SELECT DISTINCT unnest(sets) FROM (
                    SELECT DISTINCT sets FROM pg_temp.pgguard_undo_rows
                    WHERE part = w.part AND unit BETWEEN first AND last AND fate IS NULL AND write = 'update'
                ) AS shapes ORDER BY 1);
            phase := 2;
            statement := format('UPDATE ONLY %s AS t SET %s FROM %s WHERE t.ctid = x.address RETURNING pgguard.undo_image(%s)',
                w.name, pgguard.undo_assignments(w.part, written, 'x.before'), source, pgguard.undo_row_sql(w.part, written, 'x.sets'));
        ELSE
            written := pgguard.undo_writable(w.part, w.write = 'replace');
            SELECT 3, format('INSERT INTO %s AS t %s OVERRIDING SYSTEM VALUE SELECT %s FROM %s RETURNING pgguard.undo_image(%s)',
                w.name, '(' || string_agg(quoted, ', ' ORDER BY place) || ')',
                string_agg(format('pgguard.journal_value(x.before[%s])::%s', place, cast_type), ', ' ORDER BY place),
                source, pgguard.undo_row_sql(w.part, written, NULL))
            INTO phase, statement FROM pg_temp.pgguard_undo_columns WHERE part = w.part AND place = ANY (written);
        END IF;
        SELECT sum(hashtextextended('(' || array_to_string(CASE WHEN write <> 'update' OR sets = written
            THEN pgguard.undo_pick(before, written)
            ELSE ARRAY(SELECT CASE WHEN place = ANY (sets) THEN before[place] ELSE '' END FROM unnest(written) AS place)
        END, ',') || ')' COLLATE "C", 0)) INTO expected_sum
        FROM pg_temp.pgguard_undo_rows WHERE part = w.part AND unit BETWEEN first AND last AND fate IS NULL AND write = w.write;
        RETURN NEXT;
    END LOOP;
END $$;

-- The server's counts of the rows deleted, updated and inserted, by table and phase.
CREATE OR REPLACE FUNCTION pgguard.undo_counters(relations oid[])
RETURNS TABLE (relation oid, phase int, rows bigint) LANGUAGE sql AS $$
    SELECT relation, phase, CASE phase
        WHEN 1 THEN pg_stat_get_xact_tuples_deleted(relation) WHEN 2 THEN pg_stat_get_xact_tuples_updated(relation)
        ELSE pg_stat_get_xact_tuples_inserted(relation)
    END FROM unnest(relations) AS relation, generate_series(1, 3) AS phase
$$;

-- Rows are fetched by address, in the order given.
CREATE OR REPLACE FUNCTION pgguard.undo_run(role oid, statement text, path text) RETURNS text[]
LANGUAGE plpgsql SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    RETURN ARRAY(SELECT value FROM pgguard.undo_as(role, statement, true, path) WHERE value IS NOT NULL);
END $$;

-- Writes some units, or raises an error. `reach` holds every table that a foreign key can act on. If
-- it is null, the outcome is not checked.
CREATE OR REPLACE FUNCTION pgguard.undo_write(of_step int, first bigint, last bigint, reach oid[]) RETURNS void
LANGUAGE plpgsql AS $function$
DECLARE
    writes constant jsonb := (
        SELECT jsonb_agg(to_jsonb(w) || jsonb_build_object('number', ordinality))
        FROM pgguard.undo_writes(of_step, first, last) WITH ORDINALITY AS w);
    earlier constant jsonb := (SELECT jsonb_agg(c) FROM pgguard.undo_counters(reach) AS c);
    owner record;
    running text;
    nested text[] := '{}';
    readings text[];
    extra record;
BEGIN
    IF writes IS NULL THEN
        RETURN;
    END IF;
    -- Reading each write in turn is what runs them in order. With several owners, each one's statement
    -- ends by running the next one's, so that all rows are written before any foreign key is checked.
    FOR owner IN
        SELECT actor, (SELECT path FROM pg_temp.pgguard_undo_actors WHERE role = actor),
            string_agg(format('w%s (image) AS (%s)', number, statement), ', ' ORDER BY phase, number) AS writes,
            string_agg(format(
                'SELECT pg_catalog.concat(%1$s, '' '', pg_catalog.count(*), '' '', coalesce(pg_catalog.sum('
                'pg_catalog.hashtextextended(image COLLATE pg_catalog."C", 0)), 0)) FROM w%1$s', number
            ), ' UNION ALL ' ORDER BY phase, number) AS readings
        FROM jsonb_to_recordset(writes) AS (number int, actor oid, phase int, statement text)
        GROUP BY actor
    LOOP
        IF running IS NOT NULL THEN
            nested := format('pg_temp.pgguard_undo_next_%s()', cardinality(nested)) || nested;
            EXECUTE format('CREATE FUNCTION %s RETURNS text[] LANGUAGE sql SECURITY DEFINER'
                ' SET search_path = pg_catalog, pg_temp AS %L', nested[1], running);
            PERFORM pgguard.undo_make_private('FUNCTION ' || nested[1], proacl, proowner)
            FROM pg_proc WHERE oid = nested[1]::regprocedure;
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', nested[1], owner.actor::regrole);
        END IF;
        running := format('SELECT pgguard.undo_run(%L, %L, %L)', owner.actor, format(
            'WITH %s SELECT NULL::pg_catalog.int8, NULL::pg_catalog.tid, NULL::pg_catalog.xid, * FROM (%s) AS readings',
            owner.writes, concat(owner.readings, ' UNION ALL SELECT pg_catalog.unnest(' || nested[1] || ')')
        ), owner.path);
    END LOOP;
    EXECUTE running INTO readings;
    IF nested <> '{}' THEN
        EXECUTE 'DROP FUNCTION ' || array_to_string(nested, ', ');
    END IF;
    IF reach IS NULL THEN
        RETURN;
    END IF;

    SELECT relation::regclass AS name, ('{delete,update,insert}'::text[])[phase] AS action, sum(rows) AS rows INTO extra
    FROM (
        SELECT * FROM pgguard.undo_counters(reach)
        UNION ALL SELECT relation, phase, -rows FROM jsonb_to_recordset(earlier) AS (relation oid, phase int, rows bigint)
        UNION ALL SELECT relation, phase, -expected_rows FROM jsonb_to_recordset(writes) AS (relation oid, phase int, expected_rows bigint)
    ) AS counts GROUP BY relation, phase HAVING sum(rows) > 0 ORDER BY 1, 2;
    IF FOUND THEN
        RAISE SQLSTATE 'PGG12' USING MESSAGE = format(
            'the undo would also %s %s dependent row%s in %s', extra.action, extra.rows, CASE WHEN extra.rows > 1 THEN 's' END, extra.name);
    END IF;
    -- The sums stay out of the statement, whose text an error would show.
    SELECT relation::regclass AS name INTO extra
    FROM jsonb_to_recordset(writes) AS (number int, relation oid, expected_rows bigint, expected_sum numeric)
    WHERE concat_ws(' ', number, expected_rows, expected_sum) <> ALL (readings);
    IF FOUND THEN
        RAISE SQLSTATE 'PGG13' USING MESSAGE = format('the rows of %s do not come out as they were recorded', extra.name);
    END IF;
END $function$;

-- Rows that swapped unique values cannot swap back in one update. They are deleted and inserted again.
-- Where that would cascade, the recorded updates are taken back one by one, through the values at which
-- rows stepped aside. No referenced column is set in that way, and whatever fails is left to the main write.
CREATE OR REPLACE FUNCTION pgguard.undo_untangle(of_part int, work pgguard.journal_transactions, first bigint, last bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p record;
    referenced int[];
    free int[];
    change record;
    moved tid;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts JOIN pg_temp.pgguard_undo_actors ON role = actor WHERE part = of_part;
    UPDATE pg_temp.pgguard_undo_rows SET write = 'tangled'
    WHERE part = of_part AND unit BETWEEN first AND last AND fate IS NULL AND write = 'update';
    PERFORM pgguard.undo_widen(of_part, 'tangled');
    IF NOT EXISTS (SELECT FROM pg_constraint WHERE confrelid = p.relation AND confdeltype <> 'a') THEN
        UPDATE pg_temp.pgguard_undo_rows SET write = 'replace' WHERE part = of_part AND write = 'tangled';
        RETURN;
    END IF;

    referenced := ARRAY(SELECT unnest(pgguard.undo_places(of_part, confrelid, confkey)) FROM pg_constraint WHERE confrelid = p.relation);
    free := ARRAY(
        SELECT place FROM pg_temp.pgguard_undo_columns
        WHERE part = of_part AND place = ANY (pgguard.undo_writable(of_part, false)) AND NOT is_identity
            AND place <> ALL (referenced || p.key) AND NOT EXISTS (
                SELECT FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND is_generated AND place = ANY (referenced)));
    FOR change IN SELECT * FROM pgguard.undo_updates_of(of_part, work, free) WHERE places <> '{}' LOOP
        BEGIN
            UPDATE pg_temp.pgguard_undo_rows SET now = change.before, sets = ARRAY(SELECT DISTINCT unnest(sets || change.places) ORDER BY 1)
            WHERE (part, unit, number) = (of_part, change.unit, change.number);
            SELECT address INTO moved FROM pgguard.undo_as(p.actor, format(
                'UPDATE ONLY %s AS t SET %s FROM pg_temp.pgguard_undo_rows_%s AS x'
                ' WHERE x.part = %s AND x.unit = %L AND x.number = %L AND t.ctid = x.address'
                ' RETURNING x.number, t.ctid, NULL::pg_catalog.xid, NULL::pg_catalog.text',
                p.name, pgguard.undo_assignments(of_part, change.places, 'x.now'), p.actor, of_part, change.unit, change.number
            ), true, p.path);
            UPDATE pg_temp.pgguard_undo_rows SET address = coalesce(moved, address)
            WHERE (part, unit, number) = (of_part, change.unit, change.number);
        EXCEPTION WHEN integrity_constraint_violation OR raise_exception THEN
        END;
    END LOOP;
    UPDATE pg_temp.pgguard_undo_rows SET write = 'update' WHERE part = of_part AND write = 'tangled';
END $$;

-- Every update of the tangled rows as it was recorded, not netted, the latest first.
CREATE OR REPLACE FUNCTION pgguard.undo_updates_of(of_part int, work pgguard.journal_transactions, free int[])
RETURNS TABLE (unit bigint, number bigint, before text[], places int[]) LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    p record;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    RETURN QUERY
    SELECT r.unit, r.number, pgguard.journal_fields(j.before) COLLATE "default",
        pgguard.undo_differing(pgguard.journal_fields(j.before), pgguard.journal_fields(j.after), free)
    FROM pgguard.journal_rows_of(work.began, work.xid) AS j
    JOIN pg_temp.pgguard_undo_rows AS r
        ON pgguard.undo_pick(r.now, p.key) = pgguard.undo_pick(pgguard.journal_fields(j.after), p.key)
    WHERE j.relation = p.recorded AND j.before IS NOT NULL AND r.part = of_part AND r.write = 'tangled' AND p.key <> '{}'
    ORDER BY j.changed_at DESC;
END $$;

-- Writes some units, or changes nothing and gives the conflict.
CREATE OR REPLACE FUNCTION pgguard.undo_try(
    of_step int, work pgguard.journal_transactions, first bigint, last bigint, reach oid[], tangled int[] DEFAULT '{}'
) RETURNS jsonb LANGUAGE plpgsql AS $function$
DECLARE
    detail text;
    broken text;
    context text;
    guard text;
BEGIN
    PERFORM pgguard.undo_untangle(part, work, first, last) FROM unnest(tangled) AS part;
    PERFORM pgguard.undo_write(of_step, first, last, reach);
    RETURN NULL;
EXCEPTION
    WHEN lock_not_available OR transaction_rollback OR insufficient_privilege OR insufficient_resources
        OR operator_intervention OR system_error OR internal_error THEN
        RAISE;
    WHEN OTHERS OR assert_failure THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, broken = CONSTRAINT_NAME, context = PG_EXCEPTION_CONTEXT;
        IF SQLSTATE IN ('23505', '23P01') AND tangled = '{}' THEN
            tangled := ARRAY(
                SELECT part FROM pg_temp.pgguard_undo_rows
                WHERE part = ANY (pgguard.undo_parts_of(of_step)) AND unit BETWEEN first AND last AND fate IS NULL AND write = 'update'
                GROUP BY part HAVING count(*) > 1);
            IF tangled <> '{}' THEN
                RETURN pgguard.undo_try(of_step, work, first, last, reach, tangled);
            END IF;
        END IF;
        SELECT min(h.name) INTO guard FROM pg_temp.pgguard_undo_hooks AS h
        JOIN pg_trigger ON (tgrelid, tgname) = (host, h.name::name) JOIN pg_proc AS f ON f.oid = tgfoid
        WHERE purpose = 'guard' AND strpos(context, proname) > 0;
        RETURN pgguard.undo_conflict(
            CASE
                WHEN SQLSTATE = '23505' THEN 'key_taken'
                WHEN SQLSTATE = '23503' AND SQLERRM LIKE 'insert or update%' THEN 'gone'
                WHEN SQLSTATE IN ('23503', '23001', 'PGG12') THEN 'dependants'
                WHEN SQLSTATE = 'PGG13' THEN 'side_effect'
                ELSE 'constraint'
            END,
            -- The error was made for the table's owner, and may hold values.
            CASE
                WHEN SQLSTATE LIKE 'PGG1_' OR NOT EXISTS (SELECT FROM pg_temp.pgguard_undo_parts WHERE step = of_step AND hidden <> '{}')
                THEN concat_ws('. ', SQLERRM, nullif(left(detail, 500), ''))
                ELSE coalesce('it breaks the constraint ' || nullif(broken, ''), 'the database refuses it with error ' || SQLSTATE)
            END, NULL, guard);
END $function$;

-- Writes all that can be written. If the whole fails, halves are tried until the units that fail are
-- found, and those again while others get through, since they may have needed them. Gives a conflict
-- that it could not pin on rows.
CREATE OR REPLACE FUNCTION pgguard.undo_write_step(of_step int, work pgguard.journal_transactions, skips boolean)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    parts constant int[] := pgguard.undo_parts_of(of_step);
    tries_left int := CASE WHEN skips THEN 20000 ELSE 1000 END;
    endless constant bigint := 1::bigint << 62;
    reach oid[];
    whole jsonb;
    failure jsonb;
    ranges int8range[];
    first bigint;
    last bigint;
    has_advanced boolean := true;
BEGIN
    WITH RECURSIVE reached (oid) AS (
        SELECT relation FROM pg_temp.pgguard_undo_parts WHERE step = of_step
        UNION
        SELECT conrelid FROM reached JOIN pg_constraint ON confrelid = ANY (pgguard.undo_lineage(reached.oid))
    )
    SELECT array_agg(oid) INTO reach FROM reached WHERE oid IS NOT NULL;

    whole := pgguard.undo_try(of_step, work, -endless, endless, reach);
    IF whole IS NOT NULL AND pgguard.undo_relax_guards(of_step, work) THEN
        whole := pgguard.undo_try(of_step, work, -endless, endless, reach);
    END IF;
    IF whole IS NULL THEN
        RETURN NULL;
    END IF;

    PERFORM pgguard.undo_link(of_step, work);
    WHILE has_advanced LOOP
        has_advanced := false;
        UPDATE pg_temp.pgguard_undo_rows SET fate = NULL, conflict = NULL WHERE part = ANY (parts) AND fate = 'failed';
        ranges := ARRAY[int8range(-endless, endless)];
        WHILE ranges <> '{}' LOOP
            SELECT min(unit), max(unit) INTO first, last FROM pg_temp.pgguard_undo_rows
            WHERE part = ANY (parts) AND fate IS NULL AND unit >= lower(ranges[1]) AND unit < upper(ranges[1]);
            ranges := ranges[2:];
            CONTINUE WHEN first IS NULL;
            tries_left := tries_left - 1;
            IF tries_left < 0 AND NOT skips THEN
                UPDATE pg_temp.pgguard_undo_rows SET fate = NULL, conflict = NULL WHERE part = ANY (parts) AND fate = 'failed';
                RETURN whole;
            END IF;
            failure := pgguard.undo_try(of_step, work, first, last, reach);
            IF failure IS NOT NULL AND first < last AND tries_left > 0 THEN
                ranges := ARRAY[int8range(first, (first + last) >> 1, '[]'), int8range((first + last) >> 1, last, '(]')] || ranges;
            ELSE
                -- An error among several rows is told once, and with no row's name.
                UPDATE pg_temp.pgguard_undo_rows AS r
                SET fate = CASE WHEN failure IS NULL THEN 'written' ELSE 'failed' END,
                    conflict = CASE WHEN r.number = tried.number THEN failure || jsonb_build_object('among', tried.rows) END
                FROM (
                    SELECT min(number) AS number, count(write) AS rows FROM pg_temp.pgguard_undo_rows
                    WHERE part = ANY (parts) AND fate IS NULL AND unit BETWEEN first AND last
                ) AS tried
                WHERE part = ANY (parts) AND fate IS NULL AND unit BETWEEN first AND last;
                has_advanced := has_advanced OR failure IS NULL AND tries_left > 0;
            END IF;
        END LOOP;
    END LOOP;
    UPDATE pg_temp.pgguard_undo_rows SET fate = CASE fate WHEN 'failed' THEN 'conflict' END
    WHERE part = ANY (parts) AND fate IN ('failed', 'written');
    RETURN NULL;
END $$;
