-- Locks the rows that an undo concerns, holds them against the journal, and says what to write.

CREATE OR REPLACE FUNCTION pgguard.undo_conflict(
    kind text, problem text, places int[] DEFAULT NULL, trigger text DEFAULT NULL
) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_strip_nulls(jsonb_build_object('kind', kind, 'problem', problem, 'places', places, 'trigger', trigger));

-- SQL that prints some columns of `t` as the journal would. Unless `only_these` is null, it is SQL for the
-- places to print: the others are blank, and are not read from TOAST.
CREATE OR REPLACE FUNCTION pgguard.undo_row_sql(of_part int, places int[], only_these text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT concat('ROW(', string_agg(CASE
            WHEN loss IS NOT NULL THEN 'NULL::pg_catalog.text'
            WHEN only_these IS NULL THEN 't.' || quoted
            ELSE format('CASE WHEN (%s = ANY (%s)) IS NOT FALSE THEN t.%s END', place, only_these, quoted)
        END, ', ' ORDER BY place), ')')
        FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND (place = ANY (places)) IS NOT FALSE
    );
END $$;

-- Why none of a part's rows can be undone, or null.
CREATE OR REPLACE FUNCTION pgguard.undo_table_conflict(of_part int, work pgguard.journal_transactions, despite text[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    p record;
    conflict jsonb;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    IF p.relation IS NULL THEN
        RETURN pgguard.undo_conflict('schema', 'the table is gone');
    END IF;
    SELECT pgguard.undo_conflict('schema', format('the column %s has been %s', name, loss), ARRAY[place])
    INTO conflict FROM pg_temp.pgguard_undo_columns
    WHERE part = of_part AND loss IS NOT NULL AND place <> ALL (p.keep) AND (place = ANY (p.key) OR EXISTS (
        SELECT FROM pg_temp.pgguard_undo_rows WHERE part = of_part AND fate IS NULL AND (place = ANY (places)) IS NOT FALSE
    )) ORDER BY place;
    IF FOUND THEN
        RETURN conflict;
    ELSIF p.key <> '{}' AND NOT EXISTS (
        SELECT FROM pg_constraint, pgguard.undo_places(of_part, conrelid, conkey) AS places
        WHERE conrelid = p.relation AND contype = 'p' AND places @> p.key AND places <@ p.key
    ) THEN
        RETURN pgguard.undo_conflict('schema', 'its primary key has been changed');
    ELSIF EXISTS (
        SELECT FROM pg_trigger JOIN pg_proc AS f ON f.oid = tgfoid WHERE tgrelid = p.relation AND prosrc = 'repack_trigger'
    ) THEN
        RETURN pgguard.undo_conflict('trigger', 'pg_repack is copying it, and would not see the undo');
    ELSIF (SELECT count(*) FROM pgguard.journal_triggers(p.relation)) > 1 OR EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = p.relation AND tgtype & 3 <> 1 AND tgtype & 28 <> 0
            AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
    ) THEN
        -- The TRIGGER privilege is enough to add one, and not to drop it again.
        RETURN pgguard.undo_conflict('schema', 'a trigger that is not the journal''s own records its rows, so the journal may hold false ones');
    END IF;
    SELECT pgguard.undo_conflict('trigger', format('the %s %s is newer than the work', kind, name), NULL, name)
    INTO conflict FROM pg_temp.pgguard_undo_hooks
    WHERE relation = p.relation AND purpose <> 'log' AND name <> ALL (despite) AND work.origin = pgguard.journal_origin()
        AND EXISTS (
            SELECT FROM unnest(versions) WITH ORDINALITY AS v (version, position)
            WHERE pgguard.undo_is_newer(version, work.xid) AND NOT (position = 1 AND EXISTS (
                SELECT FROM pgguard.journal_transactions AS u
                WHERE u.recorded_at > work.began AND u.undoes IS NOT NULL AND u.xid::xid = version))
        );
    RETURN conflict;
END $$;

-- An image holds an enum's label, which may since have come to name another value.
CREATE OR REPLACE FUNCTION pgguard.undo_check_labels(of_part int, work pgguard.journal_transactions) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    FOR c IN
        WITH RECURSIVE types (place, name, type, is_nested) AS (
            SELECT place, name, type, false FROM pg_temp.pgguard_undo_columns
            WHERE part = of_part AND type >= 16384 AND loss IS NULL AND NOT is_added AND NOT is_generated
            UNION
            SELECT place, name, inner_type, is_nested OR typtype <> 'd'
            FROM types JOIN pg_type AS t ON t.oid = types.type, LATERAL (
                SELECT typbasetype UNION ALL SELECT typelem
                UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
                UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
            ) AS held (inner_type)
            WHERE inner_type >= 16384
        )
        SELECT place, name, is_nested, type::regtype, enumlabel::text AS label,
            '[{(,"[]' || regexp_replace(enumlabel, '\W', '\\W+', 'g') || '[]}),"\\]' AS pattern
        FROM types JOIN pg_enum AS e ON enumtypid = type
        WHERE work.origin = pgguard.journal_origin() AND pgguard.undo_is_newer(e.xmin, work.xid)
    LOOP
        UPDATE pg_temp.pgguard_undo_rows
        SET fate = 'conflict', conflict = pgguard.undo_conflict('schema', format(
            'a label of %s in %s has been given to another value, or renamed', c.type, c.name), ARRAY[c.place])
        WHERE part = of_part AND fate IS NULL
            AND (c.place = ANY (places || (SELECT key FROM pg_temp.pgguard_undo_parts WHERE part = of_part)) OR places IS NULL)
            AND EXISTS (
                SELECT FROM unnest(ARRAY[before[c.place], after[c.place]]) AS field
                WHERE CASE WHEN c.is_nested THEN field ~ c.pattern ELSE pgguard.journal_value(field) = c.label END);
    END LOOP;
END $$;

-- Fills in `now`, `address` and `version`. An updated row is read only as far as it is compared.
CREATE OR REPLACE FUNCTION pgguard.undo_find_by_key(of_part int, reads_whole boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    p record;
    matches text;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    -- A key column is compared by its index's own operator, which may be in any schema.
    SELECT string_agg(format(
        't.%1$s::%2$s %3$s pgguard.journal_value(coalesce(x.after[%4$s], x.before[%4$s]))::%2$s',
        quoted, base_type, coalesce((
            SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
            FROM pg_opclass AS class
            JOIN pg_amop AS m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy)
                = (class.opcfamily, class.opcintype, class.opcintype, 3)
            JOIN pg_operator AS o ON o.oid = m.amopopr
            WHERE class.oid = k.class AND class.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree')
        ), '='), place
    ), ' AND ') INTO matches
    FROM pg_index, unnest(indkey::int2[], indclass::oid[]) AS k (number, class)
    JOIN pg_temp.pgguard_undo_columns AS c ON c.part = of_part AND c.number = k.number
    WHERE indrelid = p.relation AND indisprimary AND k.class IS NOT NULL;

    PERFORM pgguard.undo_note_found(of_part, format(
        'SELECT x.number, t.* FROM pg_temp.pgguard_undo_rows_%s AS x, LATERAL ('
        ' SELECT t.ctid, t.xmin, concat(%s) FROM ONLY %s AS t WHERE %s FOR UPDATE'
        ') AS t WHERE x.part = %s AND x.fate IS NULL',
        p.actor, pgguard.undo_row_sql(of_part, NULL, CASE WHEN NOT reads_whole THEN 'x.places' END),
        p.name, matches, of_part));
END $$;

-- With no key, the table is read once. Of equal rows any will do, but the newest is likeliest.
CREATE OR REPLACE FUNCTION pgguard.undo_find_by_value(of_part int) RETURNS void
LANGUAGE plpgsql AS $function$
DECLARE
    p record;
    places constant int[] := pgguard.undo_writable(of_part, false);
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    PERFORM pgguard.undo_note_found(of_part, format($$
        WITH wanted AS (
            SELECT number, '(' || array_to_string(pgguard.undo_pick(after, %1$L), ',') || ')' AS image
            FROM pg_temp.pgguard_undo_rows_%2$s WHERE part = %3$s AND fate IS NULL AND action = 'remove'
        ), present AS (
            SELECT t.ctid AS address, t.xmin AS version, concat(%4$s) COLLATE "default" AS image, concat(%5$s) AS whole
            FROM ONLY %6$s AS t WHERE concat(%4$s) COLLATE "default" IN (SELECT image FROM wanted) FOR UPDATE OF t
        )
        SELECT number, address, version, whole
        FROM (SELECT *, row_number() OVER (PARTITION BY image) AS rank FROM wanted) AS wanted
        JOIN (SELECT *, row_number() OVER (PARTITION BY image ORDER BY age(version)) AS rank FROM present) AS present
            USING (image, rank)
    $$, places, p.actor, of_part, pgguard.undo_row_sql(of_part, places, NULL), pgguard.undo_row_sql(of_part, NULL, NULL), p.name));
END $function$;

-- The temporary tables have poor statistics, so joins among them are kept from nested loops.
CREATE OR REPLACE FUNCTION pgguard.undo_note_found(of_part int, statement text) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    UPDATE pg_temp.pgguard_undo_rows AS r
    SET address = f.address, version = f.version, now = pgguard.journal_fields(f.value)
    FROM pgguard.undo_as((SELECT actor FROM pg_temp.pgguard_undo_parts WHERE part = of_part), statement) AS f
    WHERE r.part = of_part AND r.number = f.number;
END $$;

-- A column that was added since holds nobody's data while it has what ADD COLUMN gave it.
CREATE OR REPLACE FUNCTION pgguard.undo_expect_added(of_part int, work pgguard.journal_transactions) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    p record;
    c record;
    filler text;
BEGIN
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    FOR c IN
        SELECT place, cast_type, a.xmin, atthasmissing, array_to_string(attmissingval, '') AS missing,
            pg_get_expr(adbin, adrelid) AS expression, adbin::text !~ 'SQLVALUE|:funcformat [03]' AS is_constant,
            attidentity <> '' AS is_identity
        FROM pg_temp.pgguard_undo_columns JOIN pg_attribute AS a ON (attrelid, attnum) = (p.relation, number)
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE part = of_part AND is_added AND NOT is_generated ORDER BY place
    LOOP
        filler := c.missing;
        IF c.is_constant AND NOT c.atthasmissing THEN  -- a rewrite makes Postgres forget the value
            SELECT pgguard.journal_value((pgguard.journal_fields(value))[1]) INTO filler
            FROM pgguard.undo_as(p.actor, format(
                'SELECT NULL::bigint, NULL::tid, NULL::xid, concat(ROW((%s)::%s))', c.expression, c.cast_type));
        END IF;
        UPDATE pg_temp.pgguard_undo_rows
        SET after[c.place] = CASE
            WHEN now[c.place] = '' AND NOT c.atthasmissing OR pgguard.journal_value(now[c.place]) = filler
                OR version = c.xmin AND NOT c.atthasmissing AND (c.is_identity OR NOT c.is_constant)
                OR version IN (SELECT xmin FROM pgguard.journal_rows WHERE (began, xid) = (work.began, work.xid))
            THEN now[c.place] ELSE E'\\'  -- which no field is
        END
        WHERE part = of_part AND action = 'remove' AND fate IS NULL;
    END LOOP;
END $$;

-- Turns a delete and an insert into one update, where they have the same values at these places, or
-- else the same key. A delete would cascade, and equal keys can print unalike, as 1.0 and 1.00.
CREATE OR REPLACE FUNCTION pgguard.undo_merge(of_part int, shared int[], settable int[], identities int[])
RETURNS void LANGUAGE plpgsql SET enable_nestloop = off AS $$
BEGIN
    WITH sides AS (
        SELECT *, CASE WHEN shared IS NULL THEN ARRAY[address::text]
            ELSE pgguard.undo_pick(CASE write WHEN 'delete' THEN now ELSE before END, shared) END AS identity
        FROM pg_temp.pgguard_undo_rows WHERE part = of_part AND fate IS NULL AND write IN ('delete', 'insert')
    ), pairs AS (
        SELECT DISTINCT ON (identity) ARRAY[leaving.number, coming.number] AS numbers, leaving.unit, leaving.address,
            pgguard.undo_differing(leaving.now, coming.before, settable) AS sets
        FROM sides AS leaving JOIN sides AS coming USING (identity)
        WHERE leaving.write = 'delete' AND coming.write = 'insert' AND ('' = ANY (identity)) IS FALSE
    )
    UPDATE pg_temp.pgguard_undo_rows AS r
    SET unit = pair.unit, address = pair.address, sets = pair.sets,
        write = CASE WHEN pair.sets && identities THEN r.write WHEN r.write = 'insert' AND pair.sets <> '{}' THEN 'update' END
    FROM (SELECT *, unnest(numbers) AS number FROM pairs) AS pair
    WHERE r.part = of_part AND r.number = pair.number;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_check(of_part int, work pgguard.journal_transactions, despite text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p record;
    refusal constant jsonb := pgguard.undo_table_conflict(of_part, work, despite);
    identities constant int[] :=
        ARRAY(SELECT place FROM pg_temp.pgguard_undo_columns WHERE part = of_part AND is_identity);
    settable int[];
    compared int[];
    shared int[];
BEGIN
    IF refusal IS NOT NULL THEN
        UPDATE pg_temp.pgguard_undo_parts SET conflict = refusal WHERE part = of_part;
        UPDATE pg_temp.pgguard_undo_rows SET fate = 'conflict' WHERE part = of_part AND fate IS NULL;
        RETURN;
    END IF;
    SELECT * INTO p FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    settable := ARRAY(SELECT unnest(pgguard.undo_writable(of_part, false)) EXCEPT SELECT unnest(p.keep) ORDER BY 1);
    compared := ARRAY(SELECT unnest(pgguard.undo_writable(of_part, true)) EXCEPT SELECT unnest(p.keep) ORDER BY 1);

    PERFORM pgguard.undo_check_labels(of_part, work);
    IF p.key <> '{}' THEN
        PERFORM pgguard.undo_find_by_key(of_part, p.writer IS NOT NULL);
    ELSIF EXISTS (SELECT FROM pg_temp.pgguard_undo_rows WHERE part = of_part AND action = 'remove') THEN
        PERFORM pgguard.undo_find_by_value(of_part);
    END IF;
    PERFORM pgguard.undo_expect_added(of_part, work);

    UPDATE pg_temp.pgguard_undo_rows AS r SET (conflict, fate, write, sets) = (
        SELECT verdict, CASE WHEN verdict IS NOT NULL THEN 'conflict' END, CASE
            WHEN action = 'restore' THEN 'insert' WHEN action = 'remove' THEN 'delete'
            WHEN places && identities THEN 'replace' ELSE 'update'
        END, places
        FROM (
            SELECT CASE
                WHEN action = 'restore' THEN CASE WHEN address IS NOT NULL AND address NOT IN (
                    SELECT address FROM pg_temp.pgguard_undo_rows
                    WHERE part = of_part AND action = 'remove' AND address IS NOT NULL
                        AND pgguard.undo_differing(now, after, compared) = '{}'
                ) THEN pgguard.undo_conflict('key_taken', 'the deleted row''s key has been taken since') END
                WHEN address IS NULL THEN pgguard.undo_conflict('gone', format('the %s row has been %s since',
                    CASE action WHEN 'remove' THEN 'inserted' ELSE 'updated' END,
                    CASE p.key WHEN '{}' THEN 'changed or deleted' ELSE 'deleted' END))
                WHEN changed <> '{}' THEN pgguard.undo_conflict('changed',
                    CASE action WHEN 'remove' THEN 'of the inserted row changed since' ELSE 'changed again since' END, changed)
            END
            FROM (SELECT pgguard.undo_differing(now, after, coalesce(places, compared)) OFFSET 0) AS d (changed)
            OFFSET 0
        ) AS judged (verdict)
    ) WHERE part = of_part AND fate IS NULL;
    IF p.writer IS NOT NULL AND p.key <> '{}' THEN
        PERFORM pgguard.undo_check_versions(of_part, work, settable);
    END IF;

    IF (SELECT bool_or(write = 'insert') AND bool_or(write = 'delete') FROM pg_temp.pgguard_undo_rows WHERE part = of_part) THEN
        PERFORM pgguard.undo_merge(of_part, NULL, settable, identities);
        FOR shared IN SELECT DISTINCT pgguard.undo_places(of_part, confrelid, confkey) FROM pg_constraint WHERE confrelid = p.relation
        LOOP
            PERFORM pgguard.undo_merge(of_part, shared, settable, identities);
        END LOOP;
    END IF;
    IF identities <> '{}' THEN
        PERFORM pgguard.undo_widen(of_part, 'replace');
    END IF;
END $$;

-- Fills `before` with the columns that these writes leave alone, so that it is the whole row to be.
CREATE OR REPLACE FUNCTION pgguard.undo_widen(of_part int, of_write text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgguard.undo_note_found(of_part, format(
        'SELECT x.number, t.* FROM pg_temp.pgguard_undo_rows_%s AS x, LATERAL ('
        ' SELECT t.ctid, t.xmin, concat(%s) FROM ONLY %s AS t WHERE t.ctid = x.address OFFSET 0'
        ') AS t WHERE x.part = %s AND x.fate IS NULL AND x.write = %L',
        actor, pgguard.undo_row_sql(of_part, NULL, NULL), name, of_part, of_write))
    FROM pg_temp.pgguard_undo_parts WHERE part = of_part;
    UPDATE pg_temp.pgguard_undo_rows SET before = ARRAY(
        SELECT CASE WHEN place = ANY (sets) THEN before[place] ELSE now[place] END
        FROM generate_subscripts(now, 1) AS place ORDER BY place
    ) WHERE part = of_part AND fate IS NULL AND write = of_write;
END $$;
