-- Adding and removing the journal's triggers. All of this runs with its caller's privileges.
--
-- Each table has a trigger of its own. That of a partitioned table is cloned to its partitions, also
-- to those that the application makes later, and stands in until they have their own.

CREATE OR REPLACE FUNCTION pgguard.journal_all_triggers(relation oid)
RETURNS TABLE (id oid, name name, is_own boolean, mode "char", recorder oid) LANGUAGE sql STABLE AS $$
    SELECT oid, tgname, tgparentid = 0, tgenabled, tgfoid FROM pg_trigger
    WHERE tgrelid = relation AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
$$;

-- ATTACH PARTITION fails if both tables have a trigger of one name, and so does a restore that brings
-- a trigger for a table that has just been given one. A newer name sorts later, so its clone
-- stands by for an older one, which even an old snapshot shows.
CREATE OR REPLACE FUNCTION pgguard.journal_unique_name() RETURNS text
LANGUAGE sql VOLATILE
RETURN 'pgguard_journal_' || to_hex((extract(epoch FROM clock_timestamp()) * 1000000)::bigint);

CREATE OR REPLACE FUNCTION pgguard.journal_steps_to_add(relation regclass, name text, recorder text)
RETURNS text[] LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN ARRAY[
    format('CREATE OR REPLACE TRIGGER %I AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW'
        ' WHEN (pg_catalog.current_setting(''pgguard.journal'', true) IS NOT NULL)'
        ' EXECUTE FUNCTION pgguard.%I()', name, relation, recorder),
    -- So that session_replication_role does not silence it. Only partitions follow their parent.
    format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', relation, name)
] || ARRAY(
    -- A snapshot from before this cannot see the new trigger, so its clones would record as well. New
    -- versions of them tell such a transaction that it is stale.
    SELECT format('ALTER TABLE ONLY %1$s DISABLE TRIGGER %2$I, ENABLE ALWAYS TRIGGER %2$I', relation, t.name)
    FROM pgguard.journal_all_triggers(relation) AS t WHERE NOT is_own AND mode = 'A' ORDER BY t.name
);

-- A clone cannot be dropped while its parent has the trigger.
CREATE OR REPLACE FUNCTION pgguard.journal_steps_to_unwatch(relation regclass) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT ARRAY(
        SELECT CASE WHEN is_own THEN format('DROP TRIGGER IF EXISTS %I ON %s', name, relation)
            ELSE format('ALTER TABLE ONLY %s DISABLE TRIGGER %I', relation, name) END
        FROM pgguard.journal_all_triggers(relation) WHERE is_own OR mode <> 'D' ORDER BY name)
$$;

-- A row trigger on a foreign table would keep its statements from being pushed down.
CREATE OR REPLACE FUNCTION pgguard.journal_has_foreign_partition(relation regclass) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE members (oid) AS (
        SELECT relation::oid
        UNION
        SELECT inhrelid FROM members JOIN pg_inherits ON inhparent = members.oid
    )
    SELECT EXISTS (SELECT FROM members JOIN pg_class USING (oid) WHERE relkind = 'f')
$$;

-- Empty if the table's own trigger works, and calls the recorder that fits it today.
CREATE OR REPLACE FUNCTION pgguard.journal_steps_to_watch(relation regclass) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
DECLARE
    is_parent constant boolean := (SELECT relkind = 'p' FROM pg_class WHERE oid = relation);
    fitting constant text := CASE WHEN is_parent THEN 'journal_recorder_for_partitions'
        ELSE pgguard.journal_shape_name(pgguard.journal_shape(relation)) END;
    steps text[] := '{}';
BEGIN
    IF (SELECT working FROM pgguard.journal_trigger(relation)) AND EXISTS (
        SELECT FROM pgguard.journal_all_triggers(relation) WHERE is_own AND recorder = to_regproc('pgguard.' || fitting)
    ) OR is_parent AND pgguard.journal_has_foreign_partition(relation) THEN
        RETURN steps;
    END IF;
    IF NOT is_parent THEN
        steps := ARRAY[format('SELECT pgguard.journal_make_recorder(%L)', relation)];
    END IF;
    RETURN steps || ARRAY(
        SELECT format('DROP TRIGGER IF EXISTS %I ON %s', name, relation)
        FROM pgguard.journal_all_triggers(relation) WHERE is_own ORDER BY name
    ) || pgguard.journal_steps_to_add(
        relation, CASE WHEN is_parent THEN pgguard.journal_unique_name() ELSE 'pgguard_journal' END, fitting);
END $$;

-- The application's lasting tables. pg_repack keeps its working copies in its own schema.
CREATE OR REPLACE FUNCTION pgguard.journal_application_tables() RETURNS TABLE (oid oid, is_parent boolean)
LANGUAGE sql STABLE AS $$
    SELECT c.oid, relkind = 'p' FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'pgguard', 'repack')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
$$;

-- Making a recorder waits for an install, and for whoever else is making the same one.
CREATE OR REPLACE FUNCTION pgguard.journal_recorder_at_hand(relation regclass) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN pgguard.journal_make_recorder(relation);
EXCEPTION WHEN lock_not_available THEN
    RETURN 'journal_record';
END $$;

-- Keeps the journal's coverage of tables that this transaction has made or altered. It leaves alone a
-- trigger that has been disabled, and whatever stops it is only a warning.
CREATE OR REPLACE FUNCTION pgguard.journal_follow_ddl(relations oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off
SET lock_timeout = '100ms' AS $$
DECLARE
    t record;
    newest record;
    reader name;
    steps text[];
    step text;
BEGIN
    FOR t IN
        SELECT a.oid::regclass AS relation, is_parent, pgguard.journal_intent(a.oid) AS intent
        FROM pgguard.journal_application_tables() AS a JOIN pg_class AS c USING (oid)
        WHERE a.oid = ANY (relations) AND pg_has_role(relowner, 'USAGE') ORDER BY is_parent DESC, a.oid
    LOOP
        BEGIN
            steps := '{}';
            SELECT *, count(*) OVER () AS own INTO newest FROM pgguard.journal_all_triggers(t.relation)
            WHERE is_own ORDER BY id DESC LIMIT 1;
            IF newest.own > 1 THEN
                steps := ARRAY(
                    SELECT format('DROP TRIGGER %I ON %s', name, t.relation)
                    FROM pgguard.journal_all_triggers(t.relation) WHERE is_own AND id <> newest.id);
            ELSIF newest.own = 1 THEN
                IF newest.mode = 'A' AND NOT t.is_parent AND pgguard.journal_has_new_key(newest.recorder, t.relation) THEN
                    steps := pgguard.journal_steps_to_add(
                        t.relation, newest.name, pgguard.journal_recorder_at_hand(t.relation));
                END IF;
            ELSIF t.intent IN ('ignore', 'unwatch') THEN
                steps := pgguard.journal_steps_to_unwatch(t.relation);
            ELSIF t.intent = 'watch' OR (SELECT working FROM pgguard.journal_trigger(t.relation)) THEN
                reader := (SELECT pgguard.exposed_to(t.relation) LIMIT 1);
                IF reader IS NOT NULL THEN
                    RAISE WARNING 'pgguard: % is not watched, because the role % can read the journal but not all of it',
                        t.relation, quote_ident(reader);
                    steps := pgguard.journal_steps_to_unwatch(t.relation);
                ELSIF NOT t.is_parent THEN
                    steps := pgguard.journal_steps_to_add(
                        t.relation, pgguard.journal_unique_name(), pgguard.journal_recorder_at_hand(t.relation));
                ELSIF NOT pgguard.journal_has_foreign_partition(t.relation) THEN
                    steps := pgguard.journal_steps_to_add(
                        t.relation, pgguard.journal_unique_name(), 'journal_recorder_for_partitions');
                END IF;
            END IF;
            FOREACH step IN ARRAY steps LOOP
                EXECUTE step;
            END LOOP;
        EXCEPTION WHEN OTHERS THEN
            RAISE WARNING 'pgguard: the journal''s trigger on % was left as it is: %', t.relation, SQLERRM
                USING HINT = 'Run `pgguard journal watch`.';
        END;
    END LOOP;
END $$;

-- For `pgguard journal watch --event-trigger`. The DDL that it runs itself finds nothing more to do.
CREATE OR REPLACE FUNCTION pgguard.journal_on_ddl() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relations oid[];
BEGIN
    relations := ARRAY(
        SELECT DISTINCT c.oid FROM pg_event_trigger_ddl_commands() AS command
        LEFT JOIN pg_trigger AS t ON (t.tableoid, t.oid) = (classid, objid)
        JOIN pg_class AS c ON c.oid = CASE WHEN classid = 'pg_class'::regclass THEN objid ELSE tgrelid END
        WHERE NOT in_extension AND relkind IN ('r', 'p') AND relpersistence <> 't');
    IF relations <> '{}' THEN
        PERFORM pgguard.journal_follow_ddl(relations);
    END IF;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'pgguard: new tables may not be watched: %', SQLERRM USING HINT = 'Run `pgguard journal watch`.';
END $$;

-- How many tables nobody has decided about, or lack a trigger that works. 0 where the journal is unused.
CREATE OR REPLACE FUNCTION pgguard.journal_count_unwatched() RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    SELECT count(*) FROM pgguard.journal_application_tables() AS a, pgguard.journal_trigger(a.oid)
    WHERE EXISTS (SELECT FROM pgguard.journal_list_patterns() WHERE action = 'watch')
        AND CASE WHEN NOT (is_parent OR working) THEN coalesce(pgguard.journal_intent(a.oid), 'watch') = 'watch' END
$$;
