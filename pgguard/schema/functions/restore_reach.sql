-- What a DROP, TRUNCATE or change of type will reach. These read only the catalogs, and rely on
-- their caller's search_path.
--
-- A root is {"class", "oid", "column", "verb"}. The verb is "drop", "truncate", "retype", or "widen"
-- for a change of type that alters no value. What this transaction has made is left out, unless a
-- root has "even_if_new".

-- An object's owner and schema, and the relation that it is or belongs to.
CREATE OR REPLACE FUNCTION pgguard.kept_about(class regclass, object oid, OUT owner oid, OUT schema oid, OUT host oid)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    host := CASE class
        WHEN 'pg_class'::regclass THEN coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = object), object)
        WHEN 'pg_attrdef'::regclass THEN (SELECT adrelid FROM pg_attrdef WHERE oid = object)
        WHEN 'pg_constraint'::regclass THEN (SELECT nullif(conrelid, 0) FROM pg_constraint WHERE oid = object)
        WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = object)
        WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = object)
        WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = object)
        WHEN 'pg_statistic_ext'::regclass THEN (SELECT stxrelid FROM pg_statistic_ext WHERE oid = object)
        WHEN 'pg_publication_rel'::regclass THEN (SELECT prrelid FROM pg_publication_rel WHERE oid = object)
    END;
    SELECT * INTO owner, schema FROM (
        SELECT pubowner, NULL::oid FROM pg_publication AS p JOIN pg_publication_rel AS r ON prpubid = p.oid
        WHERE class = r.tableoid AND r.oid = object
        UNION ALL SELECT relowner, relnamespace FROM pg_class WHERE oid = host
        UNION ALL SELECT nspowner, oid FROM pg_namespace WHERE class = tableoid AND oid = object
        UNION ALL SELECT proowner, pronamespace FROM pg_proc WHERE class = tableoid AND oid = object
        UNION ALL SELECT extowner, extnamespace FROM pg_extension WHERE class = tableoid AND oid = object
        UNION ALL SELECT collowner, collnamespace FROM pg_collation WHERE class = tableoid AND oid = object
        UNION ALL SELECT defaclrole, defaclnamespace FROM pg_default_acl WHERE class = tableoid AND oid = object
        UNION ALL SELECT typowner, typnamespace FROM pg_type WHERE oid = CASE class
            WHEN 'pg_type'::regclass THEN object
            WHEN 'pg_constraint'::regclass THEN (SELECT contypid FROM pg_constraint WHERE oid = object) END
        UNION ALL SELECT refobjid, NULL FROM pg_shdepend WHERE (classid, objid, deptype) = (class, object, 'o')
            AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
    ) AS candidates LIMIT 1;
END $$;

-- Whether a lasting table from before this transaction. Nothing rewrites a system column's row.
CREATE OR REPLACE FUNCTION pgguard.kept_is_older(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    me constant xid8 := pg_current_xact_id_if_assigned();
BEGIN
    RETURN NOT EXISTS (SELECT FROM pg_class WHERE oid = relation AND relpersistence = 't') AND NOT EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = relation AND attnum = -1 AND CASE
            WHEN age(me::xid) - age(xmin) BETWEEN 0 AND 100000000
                AND me::text::int8 + age(me::xid) - age(xmin) < pg_snapshot_xmax(pg_current_snapshot())::text::int8 + 100000
            THEN pgguard.kept_is_running((me::text::int8 + age(me::xid) - age(xmin))::text::xid8)
        END);
END $$;

-- A frozen row keeps an id of another epoch, which may look like one of the future.
CREATE OR REPLACE FUNCTION pgguard.kept_is_running(id xid8) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_xact_status(id) = 'in progress';
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN false;
END $$;

-- The roots of a statement, from the names in `sql.facts.Doomed`, as the client's `path` reads them.
CREATE OR REPLACE FUNCTION pgguard.kept_resolve(doomed jsonb, path name[]) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    d record;
    object oid;
    new_type oid;
    roots jsonb := '[]';
BEGIN
    FOR d IN
        SELECT * FROM jsonb_to_recordset(doomed) AS (
            verb text, kind text, name text, part name, descends boolean, type text, modifiers int[])
    LOOP
        BEGIN
            -- Nothing but qualified functions runs under the client's path.
            SELECT oids[2]::oid, oids[3]::oid INTO object, new_type FROM (SELECT ARRAY[
                set_config('search_path', (SELECT coalesce(string_agg(quote_ident(s), ','), '') FROM unnest(path) AS s), true),
                CASE d.kind
                    WHEN 'schema' THEN to_regnamespace(d.name)::oid
                    WHEN 'type' THEN to_regtype(d.name)::oid
                    WHEN 'collation' THEN to_regcollation(d.name)::oid
                    WHEN 'role' THEN coalesce(to_regrole(nullif(d.name, '')), to_regrole(quote_ident(current_user)))::oid
                    WHEN 'routine' THEN 0::oid WHEN 'extension' THEN 0::oid
                    ELSE to_regclass(d.name)::oid
                END::text,
                to_regtype(nullif(d.type, ''))::oid::text,
                set_config('search_path', 'pg_catalog, pg_temp', true)
            ] OFFSET 0) AS looked (oids);
        EXCEPTION WHEN insufficient_privilege OR syntax_error OR invalid_name OR invalid_schema_name THEN
            CONTINUE;  -- the statement will fail by itself
        END;
        roots := roots || to_jsonb(ARRAY(
            SELECT jsonb_build_object('class', class::int8, 'oid', oid::int8, 'column', number, 'verb', verb,
                'descends', d.descends)
            FROM (
                SELECT 'pg_class'::regclass::oid, object, 0, d.verb WHERE d.kind = 'relation'
                UNION ALL SELECT 'pg_namespace'::regclass, object, 0, d.verb WHERE d.kind = 'schema'
                UNION ALL SELECT 'pg_type'::regclass, object, 0, d.verb WHERE d.kind = 'type'
                UNION ALL SELECT 'pg_collation'::regclass, object, 0, d.verb WHERE d.kind = 'collation'
                UNION ALL SELECT tableoid, oid, 0, d.verb FROM pg_extension WHERE d.kind = 'extension' AND extname = d.part
                UNION ALL SELECT tableoid, oid, 0, d.verb FROM pg_constraint
                WHERE d.kind = 'constraint' AND conrelid = object AND conname = d.part
                UNION ALL SELECT classid, objid, 0, d.verb FROM pg_shdepend
                WHERE d.kind = 'role' AND refobjid = object AND deptype = 'o' AND classid <> 'pg_largeobject'::regclass
                    AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
                -- Every overload: those that are still there afterwards are forgotten.
                UNION ALL SELECT p.tableoid, p.oid, 0, d.verb FROM pg_proc AS p JOIN pg_namespace AS n ON n.oid = pronamespace
                WHERE d.kind = 'routine' AND proname = d.part AND (nspname = d.name OR d.name = '' AND nspname = ANY (path))
                    AND nspname !~ '^pg_'
                UNION ALL
                SELECT 'pg_class'::regclass, attrelid, attnum, CASE
                    WHEN atttypid = new_type AND (d.modifiers = '{}' AND (atttypmod < 0 OR atttypid IN (1043, 1700)))
                        OR atttypid = new_type AND atttypmod >= 0 AND (
                            atttypid = 1043 AND d.modifiers[1] >= atttypmod - 4
                            OR atttypid = 1700 AND d.modifiers[1] >= (atttypmod - 4) >> 16
                                AND coalesce(d.modifiers[2], 0) = (atttypmod - 4) & 65535)
                    THEN NULL  -- as for a longer varchar, nothing is lost
                    WHEN d.modifiers = '{}' AND (atttypid::regtype::text, new_type::regtype::text) IN (
                        ('smallint', 'integer'), ('smallint', 'bigint'), ('integer', 'bigint'),
                        ('character varying', 'text'), ('text', 'character varying'))
                    THEN 'widen'
                    ELSE d.verb END
                FROM pg_attribute WHERE d.kind = 'column' AND attrelid = object AND attname = d.part AND attnum > 0
            ) AS named (class, oid, number, verb)
            WHERE oid IS NOT NULL AND verb IS NOT NULL));
    END LOOP;
    RETURN roots;
END $$;

-- The roots that the caller may destroy, each with the tables to which its statement recurses.
CREATE OR REPLACE FUNCTION pgguard.kept_roots(roots jsonb, cascades boolean)
RETURNS TABLE (classid oid, objid oid, objsubid int, verb text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE reached (classid, objid, objsubid, verb, descends) AS (
        SELECT class, r.oid, r."column", r.verb, r.descends
        FROM jsonb_to_recordset(roots) AS r (class oid, oid oid, "column" int, verb text, descends boolean),
            pgguard.kept_about(class, r.oid) AS about
        WHERE (r.verb = 'drop' OR r.verb = 'truncate' AND r."column" = 0 OR r.verb IN ('retype', 'widen') AND r."column" > 0)
            AND CASE r.verb
                WHEN 'truncate' THEN has_table_privilege(pgguard.journal_caller(), r.oid, 'TRUNCATE')
                ELSE pg_has_role(pgguard.journal_caller(), about.owner, 'USAGE') OR r.verb = 'drop' AND r."column" = 0
                    AND pg_has_role(pgguard.journal_caller(), (SELECT nspowner FROM pg_namespace WHERE oid = schema), 'USAGE')
            END
        UNION
        SELECT r.classid, next.*, r.verb, r.descends FROM reached AS r, LATERAL (
            SELECT inhrelid, 0 FROM pg_inherits WHERE inhparent = r.objid AND r.verb = 'truncate' AND r.descends
            UNION ALL
            SELECT conrelid, 0 FROM pg_constraint WHERE confrelid = r.objid AND r.verb = 'truncate' AND cascades
            UNION ALL
            SELECT inhrelid, child.attnum::int FROM pg_inherits
            JOIN pg_attribute AS parent ON (parent.attrelid, parent.attnum) = (inhparent, r.objsubid)
            JOIN pg_attribute AS child ON (child.attrelid, child.attname) = (inhrelid, parent.attname)
            WHERE inhparent = r.objid AND r.objsubid > 0 AND r.descends
        ) AS next
    )
    SELECT DISTINCT classid, objid, objsubid, verb FROM reached;
END $$;

-- All that goes with the roots, as Postgres follows pg_depend. For a change of type, it is what
-- hangs on the column, which Postgres rebuilds.
CREATE OR REPLACE FUNCTION pgguard.kept_reach(roots jsonb, cascades boolean)
RETURNS TABLE (classid oid, objid oid, objsubid int, verb text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE reached AS (
        SELECT * FROM pgguard.kept_roots(roots, cascades)
        UNION
        SELECT next.*, CASE r.verb WHEN 'drop' THEN 'drop' ELSE 'rebuild' END FROM reached AS r, LATERAL (
            SELECT d.classid, d.objid, d.objsubid FROM pg_depend AS d
            WHERE (refclassid, refobjid) = (r.classid, r.objid) AND r.objsubid IN (0, refobjsubid)
                AND (deptype <> 'n' OR cascades OR r.verb <> 'drop')
            UNION ALL
            SELECT refclassid, refobjid, refobjsubid FROM pg_depend AS d
            WHERE (d.classid, d.objid, d.objsubid) = (r.classid, r.objid, r.objsubid) AND deptype IN ('i', 'e')
        ) AS next
        WHERE r.verb = 'drop' OR r.verb <> 'truncate' AND NOT EXISTS (
            SELECT FROM pg_sequence WHERE next.classid = 'pg_class'::regclass AND seqrelid = next.objid)
    ), whole AS MATERIALIZED (
        SELECT classid, objid FROM reached WHERE objsubid = 0 AND verb <> 'truncate'
    )
    SELECT DISTINCT ON (classid, objid, objsubid) r.* FROM reached AS r, pgguard.kept_about(r.classid, r.objid)
    WHERE (objsubid = 0 OR (classid, objid) NOT IN (TABLE whole))
        AND (host IS NULL OR roots @> '[{"even_if_new": true}]' OR pgguard.kept_is_older(host))
        AND (schema IS NULL OR schema::regnamespace::text !~ '^(pg_|pgguard$)')
    ORDER BY classid, objid, objsubid, verb = 'rebuild';
END $$;

-- For each table that loses data, what a copy of it holds.
--
-- `loses` is "table", "rows" or "columns". For columns, a row is known again by the primary key, or
-- else by all its other values. `read` are the columns of a kept row, and `reread` those that are
-- kept again once a change of type has run, since that may change a key, and later writes must show.
CREATE OR REPLACE FUNCTION pgguard.kept_layouts(roots jsonb, cascades boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH losing AS (
            SELECT objid AS oid, jsonb_object_agg(objsubid, verb) AS fates FROM pgguard.kept_reach(roots, cascades)
            WHERE classid = 'pg_class'::regclass AND verb <> 'rebuild' GROUP BY objid
        )
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'relation', c.oid::int8, 'name', c.oid::regclass::text, 'kind', relkind, 'owner', pg_get_userbyid(relowner),
            'loses', CASE fates ->> '0' WHEN 'drop' THEN 'table' WHEN 'truncate' THEN 'rows' ELSE 'columns' END,
            'ancestors', ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid),
            -- An undo could not put back rows that break a constraint which is NOT VALID.
            'is_watched', relkind = 'r' AND (SELECT working FROM pgguard.journal_trigger(c.oid))
                AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND NOT convalidated),
            'changed', pg_stat_get_xact_tuples_updated(c.oid) + pg_stat_get_xact_tuples_deleted(c.oid),
            'has_key', key IS NOT NULL, 'columns', a.columns,
            'read', CASE WHEN relkind = 'r' AND (fates ? '0' OR a.is_copied) THEN a.read END,
            'reread', CASE WHEN relkind = 'r' AND a.is_retyped THEN a.reread END
        ) ORDER BY c.oid), '[]')
        FROM losing JOIN pg_class AS c USING (oid)
        LEFT JOIN LATERAL (
            SELECT indkey[0:indnkeyatts - 1] AS key FROM pg_index WHERE indrelid = c.oid AND indisprimary
                AND NOT EXISTS (SELECT FROM unnest(indkey[0:indnkeyatts - 1]) AS part WHERE fates ->> part::text = 'drop')
        ) AS k ON true,
        LATERAL (
            SELECT coalesce(jsonb_agg(jsonb_build_object(
                    'name', name, 'number', attnum, 'type', format_type(atttypid, atttypmod), 'fate', fate,
                    'collation', CASE WHEN attcollation <> typcollation THEN attcollation::regcollation::text END,
                    'default', (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (c.oid, attnum)),
                    'generated', attgenerated, 'is_key', is_key, 'is_domain', typtype = 'd',
                    'is_local', attislocal, 'is_inherited', attinhcount > 0,
                    'storage', ARRAY(SELECT pgguard.kept_storage(c.oid, attnum))
                ) ORDER BY attnum) FILTER (WHERE is_read OR fate IS NOT NULL), '[]') AS columns,
                coalesce(array_agg(CASE attgenerated WHEN 'v' THEN 'NULL' ELSE name END ORDER BY attnum)
                    FILTER (WHERE is_read), '{}') AS read,
                array_agg(name ORDER BY attnum) FILTER (WHERE is_read AND fate IS DISTINCT FROM 'drop') AS reread,
                bool_or(is_copied) AS is_copied, bool_or(is_copied AND fate = 'retype') AS is_retyped
            FROM pg_attribute JOIN pg_type AS t ON t.oid = atttypid, quote_ident(attname) AS name,
                LATERAL (SELECT fates ->> attnum::text AS fate) AS f,
                LATERAL (SELECT
                    fate IN ('drop', 'retype') AND attgenerated = '' AS is_copied,
                    coalesce(attnum = ANY (key), attgenerated = '') AND fate IS DISTINCT FROM 'drop' AS is_key) AS uses,
                LATERAL (SELECT (fates ? '0' OR is_copied OR is_key) IS TRUE AS is_read) AS reads
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) AS a
        WHERE relkind IN ('r', 'p', 'm')
    );
END $$;
