-- Copies what a statement is about to destroy, in that statement's transaction.
--
-- The ledger's owner may be unable to read a table, so the client's role reads it, and hands the rows
-- to functions that store them. Three things keep a client from handing in rows of its own making:
-- those functions work only under the proxy's own statement, which the proxy refuses from a client;
-- they need a ticket that only pgguard.keep() holds; and the commit keeps only the steps that the
-- proxy lists. Definitions are never handed in at all.

CREATE OR REPLACE FUNCTION pgguard.kept_holder() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF current_query() IS DISTINCT FROM 'SELECT pgguard.keep($1, $2, pg_catalog.current_schemas(true))' THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: only pgguard itself keeps copies';
    END IF;
    RETURN pgguard.holder(pg_current_xact_id());
END $$;

-- Moves this transaction's latest step on, and gives it a new ticket.
CREATE OR REPLACE FUNCTION pgguard.kept_advance(was text, becomes text, held uuid, changed jsonb) RETURNS pgguard.kept_steps
LANGUAGE plpgsql AS $$
DECLARE
    me constant text := pgguard.kept_holder();
    moved pgguard.kept_steps;
BEGIN
    UPDATE pgguard.kept_steps SET state = becomes, copies = coalesce(changed, copies),
        ticket = CASE becomes WHEN 'checking' THEN gen_random_uuid() END
    WHERE holder = me AND state = was AND ticket IS NOT DISTINCT FROM held RETURNING * INTO moved;
    IF NOT FOUND AND held IS NOT NULL THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: a function has meddled with a copy';
    END IF;
    RETURN moved;
END $$;

-- As the statement is about to, so that no row can arrive unseen. It is skipped without the right.
CREATE OR REPLACE FUNCTION pgguard.kept_lock(layouts jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOR name IN SELECT each ->> 'name' FROM jsonb_array_elements(layouts) AS each WHERE each ->> 'kind' <> 'm' LOOP
        BEGIN
            EXECUTE format('LOCK TABLE ONLY %s', name);
        EXCEPTION WHEN insufficient_privilege OR undefined_table THEN
        END;
    END LOOP;
END $$;

-- Starts a step. Gives its number, ticket and copies, and the bytes that earlier steps took.
CREATE OR REPLACE FUNCTION pgguard.kept_open(roots jsonb, cascades boolean, restarts boolean, positions jsonb, path text[])
RETURNS jsonb LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET standard_conforming_strings = on AS $$
DECLARE
    me constant text := pgguard.kept_holder();
    made pgguard.kept_steps;
    earlier jsonb;
    layouts jsonb;
    definitions jsonb;
BEGIN
    IF EXISTS (SELECT FROM pgguard.kept_steps WHERE holder = me AND state <> 'closed') THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: a function has meddled with a copy';
    END IF;
    SELECT coalesce(jsonb_agg(copy), '[]') INTO earlier FROM pgguard.kept_steps, jsonb_array_elements(copies) AS copy
    WHERE holder = me;
    layouts := pgguard.kept_layouts(roots, cascades);
    IF EXISTS (
        SELECT (each ->> 'relation')::oid FROM jsonb_array_elements(layouts) AS each WHERE each ->> 'kind' <> 'm'
        EXCEPT SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock'
    ) THEN
        PERFORM pgguard.kept_lock(layouts);
        layouts := pgguard.kept_layouts(roots, cascades);
    END IF;
    SELECT coalesce(jsonb_agg(layout || jsonb_build_object(
        -- Then its rows are the transaction's own.
        'was_emptied', earlier @> jsonb_build_array(jsonb_build_object('relation', layout -> 'relation', 'loses', 'rows')),
        'why_lost', CASE
            WHEN layout -> 'read' = 'null' THEN NULL
            WHEN NOT pgguard.reads_committed() THEN 'a copy needs READ COMMITTED, or it could miss rows'
            WHEN EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, relation, 'e'))
            THEN 'the table belongs to an extension'
            WHEN EXISTS (SELECT FROM pgguard.exposed_to(relation))
            THEN 'a role can read the ledger but not the table: run `pgguard ledger install` again'
            ELSE pgguard.kept_unfit_type(relation, layout)
        END)), '[]')
    INTO layouts
    FROM jsonb_array_elements(layouts) AS layout,
        LATERAL (SELECT (layout ->> 'relation')::oid) AS r (relation);
    definitions := pgguard.kept_definitions(roots, cascades, positions) || to_jsonb(ARRAY(
        SELECT jsonb_build_object(
            'address', NULL, 'kind', 'position of sequence', 'name', oid::regclass::text, 'owner', pg_get_userbyid(relowner),
            'statements', jsonb_build_array(jsonb_build_array(55, sql)))
        FROM pgguard.kept_sequences(roots, cascades, restarts) AS sequence JOIN pg_class ON oid = sequence,
            pgguard.kept_position(oid, positions) AS sql
        WHERE restarts AND sql IS NOT NULL));
    INSERT INTO pgguard.kept_steps
    SELECT me, coalesce(max(step), 0) + 1, transaction_timestamp(), pgguard.journal_origin(), 'copying',
        gen_random_uuid(), path, layouts, definitions
    FROM pgguard.kept_steps WHERE holder = me RETURNING * INTO made;
    RETURN jsonb_build_object('step', made.step, 'ticket', made.ticket, 'copies', layouts, 'used', (
        SELECT coalesce(sum((copy ->> 'bytes')::int8), 0) FROM jsonb_array_elements(earlier) AS copy));
END $$;

-- Why a table's values might not be read back from their text, if so.
CREATE OR REPLACE FUNCTION pgguard.kept_unfit_type(relation oid, layout jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE types (oid) AS (
        SELECT atttypid FROM pg_attribute, jsonb_array_elements(layout -> 'columns') AS each
        WHERE attrelid = relation AND attnum = (each ->> 'number')::int
            AND (layout ->> 'loses' <> 'columns' OR each ->> 'fate' IS NOT NULL)
        UNION
        SELECT unnest(ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0))
        FROM types JOIN pg_type USING (oid)
    )
    SELECT min(format('values of the type %s cannot be read back', oid::regtype)) FROM types JOIN pg_type USING (oid)
    WHERE EXISTS (SELECT FROM pg_constraint WHERE contypid = types.oid AND NOT convalidated)
        OR oid IN ('regproc'::regtype, 'regoper'::regtype, 'pg_node_tree'::regtype)
        OR typtype = 'b' AND typelem = 0 AND oid >= 16384
            AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_type'::regclass, types.oid, 'e'))
$$;

-- Those that are dropped, or that RESTART IDENTITY sets back.
CREATE OR REPLACE FUNCTION pgguard.kept_sequences(roots jsonb, cascades boolean, restarts boolean) RETURNS SETOF oid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT seqrelid FROM pgguard.kept_reach(roots, cascades) AS r
    LEFT JOIN pg_depend AS d ON restarts AND (d.classid, refclassid, refobjid) = (r.classid, r.classid, r.objid)
    JOIN pg_sequence ON seqrelid = coalesce(d.objid, r.objid)
    WHERE r.classid = 'pg_class'::regclass;
END $$;

CREATE OR REPLACE FUNCTION pgguard.kept_add(held uuid, of_table oid, first_place bigint, chunk text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    me constant text := pgguard.kept_holder();
BEGIN
    INSERT INTO pgguard.kept_rows
    SELECT holder, step, of_table, state = 'checking', first_place, chunk FROM pgguard.kept_steps
    WHERE holder = me AND ticket = held;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgguard: no copy is being made with this ticket';
    END IF;
END $$;

-- The rows of a table, and then the values in each column that it loses. Null if it is large.
CREATE OR REPLACE FUNCTION pgguard.kept_count(layout jsonb, even_if_large boolean) RETURNS jsonb
LANGUAGE plpgsql SET enable_seqscan = on AS $$
DECLARE
    counts jsonb;
BEGIN
    IF even_if_large OR pg_relation_size((layout ->> 'relation')::oid) <= 256 * 1024 * 1024 THEN
        EXECUTE format('SELECT jsonb_object(ARRAY[''0'', count(*)::text%s]) FROM ONLY %s', (
            SELECT string_agg(format(', %L, count(%s)::text', each ->> 'number', each ->> 'name'), '')
            FROM jsonb_array_elements(layout -> 'columns') AS each WHERE each ->> 'fate' IS NOT NULL
        ), layout ->> 'name') INTO counts;
    END IF;
    RETURN counts;
EXCEPTION WHEN insufficient_privilege OR object_not_in_prerequisite_state THEN
    RETURN NULL;
END $$;

-- Stores a table's rows with its caller's rights. Gives what to add to its layout.
--
-- A rewrite keeps the order of rows, by which those from before and after are paired. `order` is a
-- hash of the values that it leaves alone, each with its place, and so shows whether it did.
CREATE OR REPLACE FUNCTION pgguard.kept_read(held uuid, layout jsonb, side text, room bigint) RETURNS jsonb
LANGUAGE plpgsql SET enable_seqscan = on SET enable_indexonlyscan = off AS $$
DECLARE
    relation constant oid := layout ->> 'relation';
    name constant text := relation::regclass;
    is_forced constant boolean := row_security_active(relation)
        AND (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = relation);
    is_copied constant boolean := layout -> side <> 'null' AND layout ->> 'why_lost' IS NULL;
    too_large constant jsonb := '{"why_lost": "a copy would be larger than keep_destroyed allows"}';
    result jsonb := '{}';
    image text;
    untouched text;
    chunk text[] := '{}';
    rows bigint := 0;
    bytes bigint := 0;
    stored bigint := 0;
    hash bigint := 0;
BEGIN
    IF is_forced THEN
        EXECUTE format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', name);
    END IF;
    -- What is plainly too large is not read at all, since others are waiting for the lock.
    IF is_copied AND (
        SELECT CASE layout ->> 'loses' WHEN 'columns' THEN reltuples * 3 ELSE pg_relation_size(oid) / 8 - 8192 END > room
        FROM pg_class WHERE oid = relation
    ) THEN
        result := too_large;
    ELSIF is_copied THEN
        EXECUTE format('LOCK TABLE ONLY %s', name);
        BEGIN
            FOR image, untouched IN EXECUTE format('SELECT concat(ROW(%s)), concat(ROW(%s)) FROM ONLY %s',
                array_to_string(ARRAY(SELECT jsonb_array_elements_text(layout -> side)), ', '),
                (SELECT string_agg(each ->> 'name', ', ') FROM jsonb_array_elements(layout -> 'columns') AS each
                    WHERE each ->> 'fate' IS NULL AND layout -> 'reread' <> 'null'), name)
            LOOP
                rows := rows + 1;
                bytes := bytes + octet_length(image);
                hash := hash # hashtextextended(untouched COLLATE "C", rows);
                chunk := array_append(chunk, image);
                IF bytes > room THEN
                    RAISE program_limit_exceeded;
                ELSIF bytes - stored > 256 * 1024 THEN
                    PERFORM pgguard.kept_add(held, relation, rows - cardinality(chunk) + 1, chunk);
                    chunk := '{}';
                    stored := bytes;
                END IF;
            END LOOP;
            IF chunk <> '{}' THEN
                PERFORM pgguard.kept_add(held, relation, rows - cardinality(chunk) + 1, chunk);
            END IF;
            result := jsonb_build_object('bytes', bytes + coalesce((layout ->> 'bytes')::int8, 0), 'order', concat(rows, ' ', hash));
            IF side = 'reread' AND result -> 'order' <> layout -> 'order' THEN
                result := result || '{"why_lost": "the statement changed other values too, so old ones cannot be matched to rows"}';
            END IF;
        EXCEPTION WHEN program_limit_exceeded THEN
            result := too_large;
        END;
    END IF;
    IF side = 'read' THEN
        result := result || jsonb_build_object('counts', pgguard.kept_count(layout, result ? 'bytes'));
    END IF;
    IF is_forced THEN
        EXECUTE format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', name);
    END IF;
    RETURN result;
END $$;

-- For a table that the client's role cannot read in full. Planning any query evaluates the constant
-- parts of the table's index expressions, so one that has other people's code there is not read.
CREATE OR REPLACE FUNCTION pgguard.kept_read_as_ledger(held uuid, of_table oid, room bigint) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET row_security = off SET constraint_exclusion = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    me constant text := pgguard.kept_holder();
    layout jsonb;
    side text;
BEGIN
    SELECT copy, CASE state WHEN 'copying' THEN 'read' ELSE 'reread' END INTO STRICT layout, side
    FROM pgguard.kept_steps, jsonb_array_elements(copies) AS copy
    WHERE holder = me AND ticket = held AND (copy ->> 'relation')::oid = of_table;
    EXECUTE format('LOCK TABLE ONLY %s', of_table::regclass);
    IF layout ->> 'kind' <> 'r' OR EXISTS (
        SELECT FROM pg_depend WHERE refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_type'::regclass)
            AND (classid, objid) IN (
                SELECT 'pg_class'::regclass::oid, indexrelid FROM pg_index
                WHERE indrelid = of_table AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
                UNION ALL SELECT tableoid, oid FROM pg_statistic_ext WHERE stxrelid = of_table)
    ) THEN
        RAISE insufficient_privilege;
    END IF;
    RETURN pgguard.kept_read(held, layout, side, room);
END $$;

CREATE OR REPLACE FUNCTION pgguard.kept_fill(step jsonb, side text, room bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    held constant uuid := step ->> 'ticket';
    layout jsonb;
    result jsonb;
    results jsonb := '{}';
BEGIN
    room := room - (step ->> 'used')::int8;
    FOR layout IN SELECT * FROM jsonb_array_elements(step -> 'copies') LOOP
        CONTINUE WHEN layout ->> 'kind' = 'p' OR side = 'reread' AND layout -> side = 'null';
        BEGIN
            result := pgguard.kept_read(held, layout, side, room);
        EXCEPTION WHEN insufficient_privilege THEN
            BEGIN
                result := pgguard.kept_read_as_ledger(held, (layout ->> 'relation')::oid, room);
            EXCEPTION WHEN insufficient_privilege THEN
                result := '{"why_lost": "neither this role nor the ledger''s owner can read all of the table"}';
            END;
        WHEN undefined_column THEN
            result := '{"why_lost": "the statement renamed a column too"}';
        END;
        room := room - coalesce((result ->> 'bytes')::int8 - coalesce((layout ->> 'bytes')::int8, 0), 0);
        results := results || jsonb_build_object(layout ->> 'relation', result);
    END LOOP;
    RETURN results;
END $$;

-- Notes what pgguard.kept_fill() found. After the statement, it forgets what is still there.
CREATE OR REPLACE FUNCTION pgguard.kept_note(held uuid, results jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me constant text := pgguard.kept_holder();
    s pgguard.kept_steps;
    is_after boolean;
BEGIN
    SELECT * INTO STRICT s FROM pgguard.kept_steps WHERE holder = me AND ticket = held;
    is_after := s.state = 'checking';
    s := pgguard.kept_advance(s.state, CASE WHEN is_after THEN 'closed' ELSE 'running' END, held, to_jsonb(ARRAY(
        SELECT copy || (
            SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(results -> (copy ->> 'relation'))
            WHERE key IN ('bytes', 'order', 'counts', 'why_lost'))
        FROM jsonb_array_elements(s.copies) AS copy
        WHERE NOT is_after OR CASE copy ->> 'loses'
            WHEN 'table' THEN NOT EXISTS (SELECT FROM pg_class WHERE oid = (copy ->> 'relation')::oid)
            WHEN 'rows' THEN true
            ELSE EXISTS (
                SELECT FROM jsonb_array_elements(copy -> 'columns') AS each
                JOIN pg_attribute ON (attrelid, attnum) = ((copy ->> 'relation')::oid, (each ->> 'number')::int)
                WHERE each ->> 'fate' IN ('retype', 'widen') OR attisdropped)
        END)));
    IF is_after THEN
        UPDATE pgguard.kept_steps SET objects = to_jsonb(ARRAY(
            SELECT object FROM jsonb_array_elements(objects) AS object, LATERAL (SELECT object -> 'address') AS a (address)
            WHERE address = 'null' OR CASE WHEN (address ->> 2)::int > 0
                THEN NOT EXISTS (
                    SELECT FROM pg_attribute
                    WHERE (attrelid, attnum) = ((address ->> 1)::oid, (address ->> 2)::int) AND NOT attisdropped)
                ELSE (pg_identify_object((address ->> 0)::oid, (address ->> 1)::oid, 0)).identity IS NULL
            END))
        WHERE (holder, step) = (me, s.step);
        DELETE FROM pgguard.kept_rows WHERE (holder, step) = (me, s.step) AND relation NOT IN (
            SELECT (copy ->> 'relation')::oid FROM jsonb_array_elements(s.copies) AS copy WHERE copy ->> 'why_lost' IS NULL);
    END IF;
    RETURN jsonb_build_object('step', s.step, 'copies', ARRAY(
        SELECT copy - '{order,bytes}'::text[] FROM jsonb_array_elements(s.copies) AS copy WHERE is_after));
END $$;

-- Null if nothing was kept ahead of the statement.
CREATE OR REPLACE FUNCTION pgguard.kept_resume() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s pgguard.kept_steps;
BEGIN
    IF pg_current_xact_id_if_assigned() IS NULL OR current_setting('transaction_read_only')::boolean THEN
        RETURN NULL;
    END IF;
    s := pgguard.kept_advance('running', 'checking', NULL, NULL);
    RETURN (
        SELECT jsonb_build_object('ticket', s.ticket, 'copies', s.copies, 'used', coalesce(sum((copy ->> 'bytes')::int8), 0))
        FROM pgguard.kept_steps, jsonb_array_elements(copies) AS copy WHERE holder = s.holder HAVING s.ticket IS NOT NULL);
END $$;

-- At the commit: keeps these steps in that state, and no others. Those that are "journaled" were
-- truncations, whose rows move into the journal as deletes. Then it gives pgguard.journal_recorded().
CREATE OR REPLACE FUNCTION pgguard.kept_seal(steps int[], fate text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    me constant text := pgguard.kept_holder();
    copy jsonb;
    number int;
    key int[];
    tables jsonb := '[]';
BEGIN
    IF fate NOT IN ('sealed', 'journaled') OR EXISTS (SELECT FROM pgguard.kept_steps WHERE holder = me AND state <> 'closed')
        OR NOT steps <@ ARRAY(SELECT step FROM pgguard.kept_steps WHERE holder = me)
    THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgguard: a function has meddled with a copy';
    END IF;
    FOR number, copy IN
        SELECT step, each FROM pgguard.kept_steps, jsonb_array_elements(copies) AS each
        WHERE holder = me AND step = ANY (steps) AND fate = 'journaled' AND each @> '{"loses": "rows", "is_watched": true}'
    LOOP
        key := ARRAY(SELECT jsonb_array_elements((pgguard.journal_layout((copy ->> 'relation')::oid)).key)::int);
        INSERT INTO pgguard.journal_rows (began, xid, changed_at, relation, before, row_key)
        SELECT transaction_timestamp(), pg_current_xact_id(), clock_timestamp(), relation, image, (
            SELECT hashtextextended('(' || string_agg(fields[place], ',' ORDER BY place) || ')' COLLATE "C", 0)
            FROM pgguard.journal_fields(image) AS fields, unnest(key) AS place)
        FROM pgguard.kept_rows, unnest(images) AS image
        WHERE (holder, step, relation) = (me, number, (copy ->> 'relation')::oid);
        tables := tables || jsonb_build_array(jsonb_build_array(copy -> 'relation'));
    END LOOP;
    DELETE FROM pgguard.kept_rows WHERE holder = me AND (step <> ALL (steps) OR fate = 'journaled');
    DELETE FROM pgguard.kept_steps WHERE holder = me AND step <> ALL (steps);
    UPDATE pgguard.kept_steps SET state = fate WHERE holder = me;
    RETURN pgguard.journal_recorded((SELECT coalesce(json_agg(DISTINCT each), '[]') FROM jsonb_array_elements(tables) AS each), true);
END $$;

-- The proxy's one call, with the client's rights. `action` is "count" or "before" ahead of a
-- statement, "after" behind it, or a state for pgguard.kept_seal(). Values print as in the journal.
CREATE OR REPLACE FUNCTION pgguard.keep(action text, request jsonb, path name[]) RETURNS jsonb
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET row_security = off SET synchronize_seqscans = off SET max_parallel_workers_per_gather = 0
SET DateStyle = ISO SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off SET client_min_messages = error AS $$
DECLARE
    cascades constant boolean := request -> 'cascades';
    restarts constant boolean := request -> 'restarts';
    room constant bigint := request -> 'room';
    roots jsonb;
    step jsonb;
    sequence regclass;
    place jsonb;
    positions jsonb := '{}';
BEGIN
    IF action IN ('sealed', 'journaled') THEN
        RETURN pgguard.kept_seal(ARRAY(SELECT jsonb_array_elements(request -> 'steps')::int), action);
    ELSIF action = 'after' THEN
        step := pgguard.kept_resume();
        RETURN CASE WHEN step IS NOT NULL THEN pgguard.kept_note((step ->> 'ticket')::uuid, pgguard.kept_fill(step, 'reread', room)) END;
    END IF;
    roots := pgguard.kept_resolve(request -> 'doomed', path);
    IF current_setting('transaction_read_only')::boolean OR NOT EXISTS (
        SELECT FROM pgguard.kept_roots(roots, cascades), pgguard.kept_about(classid, objid)
        WHERE host IS NULL OR pgguard.kept_is_older(host)
    ) THEN
        RETURN NULL;
    END IF;
    PERFORM pgguard.kept_lock(pgguard.kept_layouts(roots, cascades));
    IF action = 'count' THEN
        RETURN jsonb_build_object('step', 0, 'copies', ARRAY(
            SELECT layout || jsonb_build_object('counts', pgguard.kept_count(layout, false))
            FROM jsonb_array_elements(pgguard.kept_layouts(roots, cascades)) AS layout));
    END IF;
    FOR sequence IN SELECT * FROM pgguard.kept_sequences(roots, cascades, restarts) LOOP
        BEGIN
            EXECUTE format('SELECT jsonb_build_array(last_value, is_called) FROM %s', sequence) INTO place;
            positions := positions || jsonb_build_object(sequence::oid, place);
        EXCEPTION WHEN insufficient_privilege THEN
        END;
    END LOOP;
    step := pgguard.kept_open(roots, cascades, restarts, positions, path);
    RETURN pgguard.kept_note((step ->> 'ticket')::uuid, pgguard.kept_fill(step, 'read', room));
END $$;
