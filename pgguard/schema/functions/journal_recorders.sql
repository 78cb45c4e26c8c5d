-- The functions that the journal's triggers call. A function for all tables could not look at one
-- column without reading the whole row from TOAST, so one is generated for each shape of table.
--
-- A shape is {"key": [name, ...], "columns": [[name, whether its length varies], ...]}, in the order
-- of the table's columns. A recorder holds its shape in its first line.

CREATE OR REPLACE FUNCTION pgguard.journal_shape(relation oid) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object('key', key, 'columns', ARRAY(
        SELECT jsonb_build_array(attname, attlen = -1) FROM pg_attribute
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'
            AND key <> '{}' AND attname <> ALL (key)
        ORDER BY attnum
    ))
    FROM pgguard.journal_key_names(relation) AS key
$$;

-- The name of a shape's recorder. Its first hash lets pgguard.journal_triggers() check the key.
CREATE OR REPLACE FUNCTION pgguard.journal_shape_name(shape jsonb) RETURNS text
LANGUAGE sql STABLE
RETURN 'journal_record_'
    || pgguard.journal_hash(ARRAY(SELECT jsonb_array_elements_text(shape -> 'key'))::text)
    || pgguard.journal_hash(shape ->> 'columns');

-- Whether a stored value of this size is surely still in its row. One that is larger than a page is
-- in the TOAST table, and replacing it deletes it from there.
CREATE OR REPLACE FUNCTION pgguard.journal_is_untouched(relation oid, size int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN size > current_setting('block_size')::int AND current_setting('track_counts')::boolean
        AND (SELECT pg_stat_get_xact_tuples_deleted(reltoastrelid) = 0 FROM pg_class WHERE oid = relation);
END $$;

-- The part of a recorder that sets `row_key`, and blanks an update's unchanged columns. No code of
-- the table's owner may run here, whatever types the columns have come to have. So values are
-- compared as bytes, and a blank has the column's own type: a plain NULL would be cast to it, and
-- so meet a domain's checks.
CREATE OR REPLACE FUNCTION pgguard.journal_blanking(shape jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $function$
DECLARE
    old_key text;
    new_key text;
    blanks text;
BEGIN
    -- format('%I') would not quote the words that PL/pgSQL reserves.
    SELECT string_agg('OLD.' || field, ', '), string_agg('NEW.' || field, ', ') INTO old_key, new_key
    FROM jsonb_array_elements_text(shape -> 'key') AS name, concat('"', replace(name, '"', '""'), '"') AS field;
    IF old_key IS NULL THEN
        RETURN '';
    END IF;

    SELECT string_agg(format($$
            IF %2$srecord_image_eq(ROW(OLD.%1$s), ROW(NEW.%1$s)) THEN
                NEW.%1$s := (CASE WHEN false THEN NEW END).%1$s;
                OLD.%1$s := NEW.%1$s;
            END IF;$$,
        field, CASE WHEN (entry -> 1)::boolean THEN format($$(CASE WHEN pg_column_size(OLD.%1$s) > 8192
                THEN pgguard.journal_is_untouched(TG_RELID, pg_column_size(OLD.%1$s))
            END) OR $$, field) END
    ), '') INTO blanks
    FROM jsonb_array_elements(shape -> 'columns') AS entry,
        concat('"', replace(entry ->> 0, '"', '""'), '"') AS field;

    RETURN format($$
    BEGIN
        IF TG_OP = 'INSERT' THEN
            row_key := hashtextextended(concat(ROW(%2$s)) COLLATE "C", 0);
        ELSIF TG_OP = 'DELETE' THEN
            row_key := hashtextextended(concat(ROW(%1$s)) COLLATE "C", 0);
        ELSIF record_image_eq(ROW(%1$s), ROW(%2$s)) THEN
            row_key := hashtextextended(concat(ROW(%2$s)) COLLATE "C", 0);%3$s
        END IF;
    EXCEPTION WHEN undefined_column OR datatype_mismatch THEN
        -- A column has been dropped, renamed or retyped. Those from it on are kept whole.
    END;$$, old_key, new_key, blanks);
END $function$;

-- A trigger's WHEN clause skips the recorder on a connection that has never heard of the setting.
-- Once set, a setting can be emptied but not removed, so no row gets past unnoticed. An image is
-- made by concat(), which calls the output function: a cast could be the table owner's code.
CREATE OR REPLACE FUNCTION pgguard.journal_define(name text, shape jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
    EXECUTE format($$
        CREATE OR REPLACE FUNCTION pgguard.%I() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
        SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
        SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off AS %L
    $$, name, format($$-- %s
DECLARE
    row_key bigint;
BEGIN%s
    IF current_setting('pgguard.journal', true) IS DISTINCT FROM 'on' THEN
        IF pg_try_advisory_xact_lock_shared(pgguard.journal_gap(), TG_RELID::int) THEN
            RETURN NULL;
        END IF;
    END IF;%s
    IF current_setting('transaction_isolation') = 'serializable' THEN
        PERFORM pgguard.journal_extend_chain(TG_RELID, nullif(concat(OLD), ''), nullif(concat(NEW), ''), row_key, OLD.xmin);
    ELSE
        INSERT INTO pgguard.journal_rows VALUES (
            transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), TG_RELID,
            nullif(concat(OLD), ''), nullif(concat(NEW), ''), NULL, NULL, row_key, OLD.xmin);
    END IF;
    RETURN NULL;
END $$, shape, CASE WHEN shape ? 'for_partitions' THEN $$
    IF pgguard.journal_stands_by(TG_RELID, TG_NAME) THEN
        RETURN NULL;
    END IF;$$ END, pgguard.journal_blanking(shape)));
END $function$;

-- Makes sure that a table's recorder exists, and gives its name.
CREATE OR REPLACE FUNCTION pgguard.journal_make_recorder(relation regclass) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shape constant jsonb := pgguard.journal_shape(relation);
    name constant text := pgguard.journal_shape_name(shape);
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_class WHERE oid = relation AND relkind IN ('r', 'p') AND relpersistence <> 't'
            AND pg_has_role(pgguard.journal_caller(), relowner, 'USAGE')
    ) THEN
        RAISE insufficient_privilege USING MESSAGE = format('only its owner can watch %s', relation);
    END IF;
    -- The install's lock, so that none drops the recorder before its trigger is made.
    PERFORM pg_advisory_xact_lock_shared(x'0070676775617264'::bigint);
    IF to_regproc('pgguard.' || name) IS NULL THEN
        BEGIN
            PERFORM pgguard.journal_define(name, shape);
            EXECUTE format('GRANT EXECUTE ON FUNCTION pgguard.%I TO PUBLIC', name);
        EXCEPTION WHEN unique_violation THEN
            -- Another has just made it.
        END;
    END IF;
    RETURN name;
END $$;

-- An install renews the recorders that are in use, and drops the others. journal_record() keeps
-- whole rows of any table, for triggers that format 2 made. So does the recorder for partitions, each
-- of which can have its own key.
DO $$
DECLARE
    recorder record;
BEGIN
    PERFORM pgguard.journal_define('journal_record', '{"key": [], "columns": []}');
    PERFORM pgguard.journal_define(
        'journal_recorder_for_partitions', '{"key": [], "columns": [], "for_partitions": true}');
    FOR recorder IN
        SELECT oid, proname, oid IN (SELECT tgfoid FROM pg_trigger) AS is_used FROM pg_proc
        WHERE pronamespace = 'pgguard'::regnamespace AND starts_with(proname, 'journal_record_')
    LOOP
        IF recorder.is_used THEN
            PERFORM pgguard.journal_define(recorder.proname, pgguard.journal_shape_in(recorder.oid));
        ELSE
            EXECUTE format('DROP FUNCTION pgguard.%I()', recorder.proname);
        END IF;
    END LOOP;
END $$;
