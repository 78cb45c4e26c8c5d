-- What is switched off on a table while it is undone. It is on again before the undo returns, and
-- after a failure the rollback sees to that.

CREATE OR REPLACE FUNCTION pgguard.undo_switch(relation oid, switch_off text, switch_on text, label text, what text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    actor constant oid := pgguard.undo_actor(relation);
    owner constant oid := (SELECT relowner FROM pg_class WHERE oid = relation);
BEGIN
    IF EXISTS (SELECT FROM pg_temp.pgguard_undo_switches AS s WHERE s.switch_on = undo_switch.switch_on) THEN
        RETURN;
    ELSIF NOT pg_has_role(actor, owner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            '%s must be off during the undo, and only the table''s owner can do that. Let the ledger act as'
            ' that owner with: GRANT %s TO %I', what, owner::regrole, current_user);
    END IF;
    PERFORM pgguard.undo_as(actor, switch_off, false);
    INSERT INTO pg_temp.pgguard_undo_switches VALUES (actor, switch_on, label);
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_switch_hook(host oid, kind text, name text, is_always boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    label constant text := format('%I on %s', name, host::regclass);
BEGIN
    PERFORM pgguard.undo_switch(host,
        format('ALTER TABLE ONLY %s DISABLE %s %I', host::regclass, kind, name),
        format('ALTER TABLE ONLY %s ENABLE %s %s %I', host::regclass, CASE WHEN is_always THEN 'ALWAYS' END, kind, name),
        label, format('the %s %s', kind, label));
END $$;

-- Locks a table against changes to its definition, and readies it. A person has judged the triggers
-- that are named in `despite`: they are off, unless they are constraints, and tie no rows together.
CREATE OR REPLACE FUNCTION pgguard.undo_open_table(of_relation oid, despite text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    table_name constant text := of_relation::regclass;
    actor constant oid := pgguard.undo_actor(of_relation);
    owner constant oid := (SELECT relowner FROM pg_class WHERE oid = of_relation);
    missing text;
    each_one record;
BEGIN
    IF pg_has_role(actor, owner, 'USAGE') THEN
        -- An owner can revoke its own privileges, as on a table that is meant to be append-only.
        SELECT string_agg(privilege, ', ') INTO missing FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege
        WHERE NOT has_table_privilege(actor, of_relation, privilege);
        IF missing IS NOT NULL THEN
            PERFORM pgguard.undo_switch(of_relation, format('GRANT %s ON %s TO %s', missing, table_name, owner::regrole),
                format('REVOKE %s ON %s FROM %s', missing, table_name, owner::regrole), NULL, NULL);
        END IF;
    ELSIF NOT pgguard.reads_whole(actor, of_relation) OR NOT has_table_privilege(actor, of_relation, 'UPDATE') THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'the ledger cannot act as the owner of %s, and the role %s cannot itself read and change all of it.'
            ' Allow that with: GRANT %s TO %I', table_name, actor::regrole, owner::regrole, current_user);
    END IF;
    PERFORM pgguard.undo_as(actor, format('LOCK TABLE ONLY %s IN ROW EXCLUSIVE MODE', table_name), false);
    IF of_relation::regclass::text <> table_name THEN
        RAISE lock_not_available USING MESSAGE = format('%s was renamed while the undo waited', table_name);
    END IF;
    PERFORM pgguard.undo_note_hooks(of_relation, despite);

    FOR each_one IN
        SELECT host, kind, name, is_always FROM pg_temp.pgguard_undo_hooks
        WHERE relation = of_relation AND host = relation AND purpose IN ('log', 'other')
        UNION
        -- A cascade that finds no row still fires its table's statement triggers and rules.
        SELECT host, kind, name, is_always FROM pg_constraint, pgguard.undo_hooks(conrelid)
        WHERE confrelid = of_relation AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))
            AND host = conrelid AND events & 1 = 0 AND events & 24 <> 0
        ORDER BY 1, 3
    LOOP
        PERFORM pgguard.undo_switch_hook(each_one.host, each_one.kind, each_one.name, each_one.is_always);
    END LOOP;

    -- The triggers that stay on must see every row too.
    FOR each_one IN
        SELECT c.oid FROM pg_class AS c, pg_roles AS r
        WHERE r.oid = actor AND relrowsecurity AND relforcerowsecurity AND NOT (rolsuper OR rolbypassrls)
            AND pg_has_role(actor, relowner, 'USAGE') AND c.oid = ANY (of_relation || ARRAY(
                SELECT unnest(reads) FROM pg_temp.pgguard_undo_hooks
                WHERE relation = of_relation AND purpose IN ('constraint', 'guard')))
    LOOP
        PERFORM pgguard.undo_switch(each_one.oid,
            format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', each_one.oid::regclass),
            format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', each_one.oid::regclass),
            NULL, format('row security on %s', each_one.oid::regclass));
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgguard.undo_note_hooks(of_relation oid, despite text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO pg_temp.pgguard_undo_hooks SELECT of_relation, * FROM pgguard.undo_hooks(of_relation);
    UPDATE pg_temp.pgguard_undo_hooks SET targets = '{}', purpose = CASE purpose WHEN 'guard' THEN 'other' ELSE purpose END
    WHERE relation = of_relation AND name = ANY (despite);
END $$;

-- An ordinary trigger that checks rows against others stays on at first. If the undo fails although
-- no row that it reads is newer than the work, then what it refuses is the way back itself, to a
-- state that it once let stand. It is then switched off. Gives whether any was.
CREATE OR REPLACE FUNCTION pgguard.undo_relax_guards(of_step int, work pgguard.journal_transactions)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    guard record;
    is_relaxed boolean := false;
BEGIN
    FOR guard IN
        SELECT h.ctid, h.*, p.actor FROM pg_temp.pgguard_undo_parts AS p JOIN pg_temp.pgguard_undo_hooks AS h USING (relation)
        WHERE step = of_step AND purpose = 'guard' AND host = relation AND is_chosen AND work.origin = pgguard.journal_origin()
    LOOP
        CONTINUE WHEN EXISTS (
            SELECT FROM unnest(guard.reads) AS source
            WHERE CASE WHEN pgguard.reads_whole(guard.actor, source) THEN EXISTS (
                SELECT FROM pgguard.undo_as(guard.actor, format(
                    'SELECT NULL::bigint, NULL::tid, xmin, NULL::text FROM %s'
                    ' WHERE age(xmin) BETWEEN 1 AND age(%L::xid) GROUP BY xmin', source::regclass, work.xid::xid))
                WHERE version NOT IN (SELECT xmin FROM pgguard.journal_rows WHERE (began, xid) = (work.began, work.xid))
            ) ELSE true END
        );
        PERFORM pgguard.undo_switch_hook(guard.host, guard.kind, guard.name, guard.is_always);
        UPDATE pg_temp.pgguard_undo_hooks SET purpose = 'other' WHERE ctid = guard.ctid;
        is_relaxed := true;
    END LOOP;
    RETURN is_relaxed;
END $$;
