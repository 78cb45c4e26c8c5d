-- The statements that make an object again. These read only the catalogs, and rely on their caller's
-- search_path, under which every name is printed with its schema.
--
-- Each statement has a phase, in whose order they run:
--   10 schemas and extensions   20 types, routines and sequences   30 tables   40 the data
--   50 what belongs to a column   60 constraints and indexes   70 ATTACH PARTITION   80 foreign keys
--   85 views   90 triggers, rules, row security and the like   94 protection   95 grants and comments
--   96 REFRESH   97 publications and default privileges
-- A table is filled before it has triggers or policies, and a partition has its indexes before it
-- is attached, so that they keep their names.

-- Some minor releases give every new column a pg_attver, which is the server's own to set.
CREATE OR REPLACE FUNCTION pgguard.kept_options(options text[], prefix text DEFAULT '') RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT string_agg(format('%s%I = %L', prefix, option_name, option_value), ', ') FROM pg_options_to_table(options)
    WHERE option_name <> 'pg_attver');

CREATE OR REPLACE FUNCTION pgguard.kept_role(role oid) RETURNS text
LANGUAGE sql STABLE
RETURN CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END;

-- Default privileges may give a new object more than the old one had.
CREATE OR REPLACE FUNCTION pgguard.restore_revoke(target text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('REVOKE ALL ON %s FROM %s', target, (
        SELECT string_agg(DISTINCT pgguard.kept_role(grantee), ', ') FROM (
            SELECT grantee FROM pg_default_acl, aclexplode(defaclacl)
            UNION SELECT 0 UNION SELECT oid FROM pg_roles WHERE rolname = current_user
        ) AS grantees));
END $$;

-- Only a statement of phase 94 must succeed: a grantee may be gone.
CREATE OR REPLACE FUNCTION pgguard.kept_grants(target text, acl aclitem[], column_name name DEFAULT NULL)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT 94, format('SELECT pgguard.restore_revoke(%L)', target) WHERE column_name IS NULL
    UNION ALL (
        SELECT 95, format('GRANT %s ON %s TO %s%s',
            string_agg(privilege_type || coalesce(' (' || quote_ident(column_name) || ')', ''), ', '),
            target, pgguard.kept_role(grantee), CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM aclexplode(nullif(acl, '{}')) WITH ORDINALITY GROUP BY grantee, is_grantable ORDER BY min(ordinality)
    )
$$;

-- A change of type resets these.
CREATE OR REPLACE FUNCTION pgguard.kept_storage(relation oid, number int) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    SELECT format('ALTER TABLE ONLY %s ALTER %I SET %s', relation::regclass, attname, setting)
    FROM pg_attribute JOIN pg_type ON oid = atttypid, unnest(ARRAY[
        'STORAGE ' || CASE nullif(attstorage, typstorage)
            WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END,
        'COMPRESSION ' || CASE attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END
    ]) AS setting
    WHERE (attrelid, attnum) = (relation, number) AND setting IS NOT NULL
$$;

-- A column as CREATE TABLE and CREATE TYPE take it.
CREATE OR REPLACE FUNCTION pgguard.kept_columns(relation oid, only_local boolean) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(string_agg(concat_ws(' ',
        quote_ident(attname), format_type(atttypid, atttypmod),
        'COLLATE ' || nullif(attcollation, typcollation)::regcollation,
        (SELECT format('GENERATED ALWAYS AS (%s) %s', pg_get_expr(adbin, adrelid),
            CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END)
        FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated <> '')
    ), ', ' ORDER BY attnum), '')
    FROM pg_attribute JOIN pg_type ON oid = atttypid
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND (attislocal OR NOT only_local)
$$;

-- What belongs to one column, or with 0 to each. Its default is an object of its own.
CREATE OR REPLACE FUNCTION pgguard.kept_column_traits(relation oid, number int)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT trait.* FROM pg_attribute JOIN pg_class AS c ON c.oid = attrelid,
        format('ALTER TABLE %s%s ALTER %I ', CASE relkind WHEN 'r' THEN 'ONLY ' END, relation::regclass, attname) AS head,
        LATERAL (
            SELECT 50, head || 'SET NOT NULL' WHERE attnotnull AND NOT EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = relation AND contype = 'n' AND conkey = ARRAY[attnum])
            UNION ALL SELECT 49, head || 'DROP DEFAULT'
            WHERE attinhcount > 0 AND NOT atthasdef AND relkind = 'r' AND NOT relispartition AND number = 0
            UNION ALL SELECT 50, head || 'SET STATISTICS ' || attstattarget WHERE attstattarget >= 0
            UNION ALL SELECT 50, head || 'SET (' || pgguard.kept_options(attoptions) || ')'
            UNION ALL SELECT 50, pgguard.kept_storage(relation, attnum)
            UNION ALL SELECT * FROM pgguard.kept_grants('TABLE ' || relation::regclass, attacl, attname)
            UNION ALL SELECT 95, format('COMMENT ON COLUMN %s.%I IS ', relation::regclass, attname)
                || quote_literal(col_description(relation, attnum))
        ) AS trait (phase, sql)
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND number IN (0, attnum) AND sql IS NOT NULL
$$;

-- Altering a sequence first makes setval() part of the transaction. It never moves one back.
CREATE OR REPLACE FUNCTION pgguard.kept_position(sequence oid, positions jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format(
        'ALTER SEQUENCE %1$s INCREMENT %2$s; SELECT setval(%1$L, %3$L, %4$L) FROM %1$s'
        ' WHERE NOT is_called OR sign(%3$L::numeric - last_value) = sign(%2$s)',
        sequence::regclass, seqincrement, (place ->> 0)::int8, (place ->> 1)::boolean)
    FROM pg_sequence, jsonb_extract_path(positions, sequence::text) AS place
    WHERE seqrelid = sequence AND place IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION pgguard.kept_sequence(sequence oid, positions jsonb)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT statement.* FROM pg_sequence JOIN pg_class AS c ON c.oid = seqrelid
    LEFT JOIN pg_depend ON (classid, objid, refclassid) = (c.tableoid, c.oid, c.tableoid) AND deptype IN ('a', 'i')
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid),
    format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE', seqincrement, seqmin, seqmax,
        seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END) AS options,
    LATERAL (
        SELECT 20, format('CREATE %sSEQUENCE %s AS %s %s', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END,
            sequence::regclass, seqtypid::regtype, options)
        WHERE deptype IS DISTINCT FROM 'i'
        UNION ALL SELECT 55, format('ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)',
            attrelid::regclass, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END,
            sequence::regclass, options)
        WHERE deptype = 'i'
        UNION ALL SELECT CASE deptype WHEN 'i' THEN 55 ELSE 20 END, pgguard.kept_position(sequence, positions)
        UNION ALL SELECT 55, format('ALTER SEQUENCE %s OWNED BY %s.%I', sequence::regclass, attrelid::regclass, attname)
        WHERE deptype = 'a'
        UNION ALL SELECT * FROM pgguard.kept_grants('SEQUENCE ' || sequence::regclass, coalesce(relacl, acldefault('s', relowner)))
    ) AS statement
    WHERE seqrelid = sequence
$$;

-- A table, view or materialized view.
CREATE OR REPLACE FUNCTION pgguard.kept_relation(relation oid)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT statement.* FROM pg_class AS c, concat(relation::regclass) AS name,
    concat(
        ' USING ' || (SELECT quote_ident(amname) FROM pg_am WHERE oid = relam),
        ' WITH (' || nullif(concat_ws(', ', pgguard.kept_options(reloptions), (
            SELECT pgguard.kept_options(t.reloptions, 'toast.') FROM pg_class AS t WHERE t.oid = c.reltoastrelid)), '') || ')',
        ' TABLESPACE ' || (SELECT quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace)
    ) AS storage,
    LATERAL (
        SELECT 30, concat(
            'CREATE ', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, 'TABLE ', name,
            ' (', pgguard.kept_columns(relation, NOT relispartition), ')',
            (SELECT ' INHERITS (' || string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) || ')'
                FROM pg_inherits WHERE inhrelid = relation AND NOT relispartition),
            ' PARTITION BY ' || pg_get_partkeydef(relation), storage)
        WHERE relkind IN ('r', 'p')
        UNION ALL SELECT 85, format('CREATE VIEW %s%s AS %s', name, storage, pg_get_viewdef(relation)) WHERE relkind = 'v'
        UNION ALL SELECT 85, format('CREATE MATERIALIZED VIEW %s%s AS %s WITH NO DATA',
            name, storage, rtrim(pg_get_viewdef(relation), ';')) WHERE relkind = 'm'
        UNION ALL SELECT 96, 'REFRESH MATERIALIZED VIEW ' || name WHERE relkind = 'm' AND relispopulated
        UNION ALL SELECT 50, format('ALTER TABLE %s OF %s', name, reloftype::regtype) WHERE reloftype <> 0
        UNION ALL SELECT 70, format('ALTER TABLE %s ATTACH PARTITION %s %s', inhparent::regclass, name,
            pg_get_expr(relpartbound, relation))
        FROM pg_inherits WHERE inhrelid = relation AND relispartition
        UNION ALL SELECT 90, format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', name,
            CASE relreplident WHEN 'f' THEN 'FULL' ELSE 'NOTHING' END)
        WHERE relkind IN ('r', 'p') AND relreplident IN ('f', 'n')
        UNION ALL SELECT 94, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name) WHERE relrowsecurity
        UNION ALL SELECT 94, format('ALTER TABLE %s FORCE ROW LEVEL SECURITY', name) WHERE relforcerowsecurity
        UNION ALL SELECT * FROM pgguard.kept_grants('TABLE ' || name, coalesce(relacl, acldefault('r', relowner)))
        UNION ALL SELECT * FROM pgguard.kept_column_traits(relation, 0)
    ) AS statement
    WHERE c.oid = relation AND relkind IN ('r', 'p', 'v', 'm')
$$;

-- What an index has besides its definition, whether it stands alone or serves a constraint.
CREATE OR REPLACE FUNCTION pgguard.kept_index_traits(index oid)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT statement.* FROM pg_index JOIN pg_class AS c ON c.oid = indexrelid, LATERAL (
        SELECT 60, format('ALTER INDEX %s SET (', index::regclass) || pgguard.kept_options(reloptions) || ')' WHERE relkind = 'i'
        UNION ALL SELECT 60, format('ALTER INDEX %s SET TABLESPACE %I', index::regclass, spcname)
        FROM pg_tablespace WHERE oid = reltablespace
        UNION ALL SELECT 60, format('ALTER INDEX %s ALTER %s SET STATISTICS %s', index::regclass, attnum, attstattarget)
        FROM pg_attribute WHERE attrelid = index AND attstattarget >= 0
        UNION ALL SELECT 90, format('ALTER TABLE %s CLUSTER ON %I', indrelid::regclass, relname) WHERE indisclustered
        UNION ALL SELECT 90, format('ALTER TABLE ONLY %s REPLICA IDENTITY USING INDEX %I', indrelid::regclass, relname)
        WHERE indisreplident
        UNION ALL SELECT 95, format('COMMENT ON INDEX %s IS ', index::regclass) || quote_literal(obj_description(index, 'pg_class'))
    ) AS statement
    WHERE indexrelid = index
$$;

CREATE OR REPLACE FUNCTION pgguard.kept_type(type oid)
RETURNS TABLE (phase int, sql text) LANGUAGE sql STABLE AS $$
    SELECT statement.* FROM pg_type AS t, concat(type::regtype) AS name, LATERAL (
        SELECT 20, format('CREATE TYPE %s AS ENUM (%s)', name, (
            SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = type))
        WHERE typtype = 'e'
        UNION ALL SELECT 20, format('CREATE TYPE %s AS (%s)', name, pgguard.kept_columns(typrelid, false)) WHERE typtype = 'c'
        UNION ALL SELECT 20, concat(
            'CREATE DOMAIN ', name, ' AS ', format_type(typbasetype, typtypmod),
            ' COLLATE ' || nullif(typcollation, (SELECT typcollation FROM pg_type WHERE oid = t.typbasetype))::regcollation,
            ' DEFAULT ' || pg_get_expr(typdefaultbin, 0),
            CASE WHEN typnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE contypid = type AND contype = 'n')
                THEN ' NOT NULL' END)
        WHERE typtype = 'd'
        UNION ALL SELECT 20, concat(
            'CREATE TYPE ', name, ' AS RANGE (SUBTYPE = ', rngsubtype::regtype,
            ', MULTIRANGE_TYPE_NAME = ', rngmultitypid::regtype, ', SUBTYPE_OPCLASS = ',
            (SELECT format('%s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass WHERE oid = rngsubopc),
            ', COLLATION = ' || nullif(rngcollation, 0)::regcollation, ', SUBTYPE_DIFF = ' || nullif(rngsubdiff::oid, 0)::regproc, ')')
        FROM pg_range WHERE rngtypid = type
        UNION ALL SELECT * FROM pgguard.kept_grants('TYPE ' || name, coalesce(typacl, acldefault('T', typowner)))
    ) AS statement
    WHERE t.oid = type AND (typtype IN ('e', 'c', 'd') OR EXISTS (SELECT FROM pg_range WHERE rngtypid = type AND rngcanonical = 0))
$$;

CREATE OR REPLACE FUNCTION pgguard.kept_firing(host oid, what text, name name, state "char") RETURNS text
LANGUAGE sql STABLE
RETURN format('ALTER TABLE %s ', host::regclass)
    || CASE state WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' END
    || format(' %s %I', what, name);

-- None for a kind of object that cannot be made again.
CREATE OR REPLACE FUNCTION pgguard.kept_statements(class regclass, object oid, number int, positions jsonb)
RETURNS TABLE (phase int, sql text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    CASE class
    WHEN 'pg_class'::regclass THEN
        IF number > 0 THEN
            RETURN QUERY SELECT * FROM pgguard.kept_column_traits(object, number);
            RETURN;
        END IF;
        RETURN QUERY SELECT * FROM pgguard.kept_relation(object);
        RETURN QUERY SELECT * FROM pgguard.kept_sequence(object, positions);
        -- Without ONLY, a parent's index adopts those of its partitions.
        RETURN QUERY SELECT 60, replace(pg_get_indexdef(object), ' ON ONLY ' || indrelid::regclass, ' ON ' || indrelid::regclass)
        FROM pg_index WHERE indexrelid = object;
        RETURN QUERY SELECT * FROM pgguard.kept_index_traits(object);
    WHEN 'pg_type'::regclass THEN
        RETURN QUERY SELECT * FROM pgguard.kept_type(object);
    WHEN 'pg_attrdef'::regclass THEN
        RETURN QUERY SELECT 50, format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', adrelid::regclass, attname, pg_get_expr(adbin, adrelid))
        FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE oid = object;
    WHEN 'pg_constraint'::regclass THEN
        RETURN QUERY SELECT
            CASE WHEN contypid <> 0 AND convalidated THEN 25 WHEN contype = 'n' THEN 50 WHEN contype = 'f' THEN 80 ELSE 60 END,
            format('ALTER %s ADD CONSTRAINT %I %s',
                CASE contypid WHEN 0 THEN 'TABLE ' || conrelid::regclass ELSE 'DOMAIN ' || contypid::regtype END, conname,
                CASE WHEN contypid <> 0 AND contype = 'n' THEN 'NOT NULL' ELSE pg_get_constraintdef(oid) END)
        FROM pg_constraint WHERE oid = object;
        RETURN QUERY SELECT trait.* FROM pg_constraint, pgguard.kept_index_traits(conindid) AS trait
        WHERE oid = object AND contype IN ('p', 'u', 'x');
    WHEN 'pg_trigger'::regclass THEN
        -- An install drops the journal's recorders that no table uses.
        RETURN QUERY SELECT 90, unnest(ARRAY[
            CASE WHEN starts_with(tgfoid::regproc::text, 'pgguard.journal_record_')
            THEN format('SELECT pgguard.restore_recorder(%L, %L, %L)', tgrelid::regclass, tgfoid::regproc,
                regexp_replace(pg_get_triggerdef(oid), '^CREATE (.*) pgguard\.\w+\(\)$', 'CREATE OR REPLACE \1'))
            ELSE pg_get_triggerdef(oid) END,
            pgguard.kept_firing(tgrelid, 'TRIGGER', tgname, tgenabled)
        ]) FROM pg_trigger WHERE oid = object;
    WHEN 'pg_rewrite'::regclass THEN
        RETURN QUERY SELECT 90, unnest(ARRAY[pg_get_ruledef(oid), pgguard.kept_firing(ev_class, 'RULE', rulename, ev_enabled)])
        FROM pg_rewrite WHERE oid = object;
    WHEN 'pg_policy'::regclass THEN
        RETURN QUERY SELECT 94, concat(
            format('CREATE POLICY %I ON %s', polname, polrelid::regclass), CASE WHEN NOT polpermissive THEN ' AS RESTRICTIVE' END,
            ' FOR ' || CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' END,
            ' TO ', (SELECT string_agg(pgguard.kept_role(role), ', ') FROM unnest(polroles) AS role),
            ' USING (' || pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
        FROM pg_policy WHERE oid = object;
    WHEN 'pg_statistic_ext'::regclass THEN
        RETURN QUERY SELECT 90, unnest(ARRAY[pg_get_statisticsobjdef(oid), CASE WHEN stxstattarget >= 0 THEN
            format('ALTER STATISTICS %s.%I SET STATISTICS %s', stxnamespace::regnamespace, stxname, stxstattarget) END])
        FROM pg_statistic_ext WHERE oid = object;
    WHEN 'pg_publication_rel'::regclass THEN
        -- Postgres 14 has neither filters nor lists of columns, and a table with one is only named.
        RETURN QUERY SELECT 97, format('ALTER PUBLICATION %I ADD TABLE ONLY %s', pubname, prrelid::regclass)
        FROM pg_publication_rel AS r JOIN pg_publication AS p ON p.oid = prpubid
        WHERE r.oid = object AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL;
    WHEN 'pg_proc'::regclass THEN
        RETURN QUERY SELECT statement.* FROM pg_proc AS p LEFT JOIN pg_aggregate ON aggfnoid = p.oid, LATERAL (
            SELECT 20, regexp_replace(pg_get_functiondef(object), '^CREATE OR REPLACE', 'CREATE') WHERE prokind <> 'a'
            UNION ALL SELECT 20, concat(
                format('CREATE AGGREGATE %s.%I (%s) (SFUNC = %s, STYPE = %s', pronamespace::regnamespace, proname,
                    coalesce(nullif(pg_get_function_arguments(object), ''), '*'), aggtransfn, aggtranstype::regtype),
                ', INITCOND = ' || quote_literal(agginitval), ', FINALFUNC = ' || nullif(aggfinalfn::oid, 0)::regproc,
                ', COMBINEFUNC = ' || nullif(aggcombinefn::oid, 0)::regproc, CASE WHEN aggfinalextra THEN ', FINALFUNC_EXTRA' END,
                ', PARALLEL = ' || CASE proparallel WHEN 's' THEN 'SAFE' WHEN 'r' THEN 'RESTRICTED' END, ')')
            WHERE prokind = 'a'
            UNION ALL SELECT * FROM pgguard.kept_grants('ROUTINE ' || object::regprocedure, coalesce(proacl, acldefault('f', proowner)))
        ) AS statement
        WHERE p.oid = object AND (prokind <> 'a' OR aggkind = 'n' AND aggmtransfn = 0 AND aggserialfn = 0 AND aggsortop = 0);
    WHEN 'pg_namespace'::regclass THEN
        RETURN QUERY SELECT 10, 'CREATE SCHEMA ' || object::regnamespace;
        RETURN QUERY SELECT 10, g.sql FROM pg_namespace,
            pgguard.kept_grants('SCHEMA ' || object::regnamespace, coalesce(nspacl, acldefault('n', nspowner))) AS g
        WHERE oid = object;
    WHEN 'pg_default_acl'::regclass THEN
        RETURN QUERY SELECT 97, format('ALTER DEFAULT PRIVILEGES IN SCHEMA %s %s', defaclnamespace::regnamespace, g.sql)
        FROM pg_default_acl, pgguard.kept_grants(CASE defaclobjtype
            WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS' WHEN 'T' THEN 'TYPES' END, defaclacl) AS g
        WHERE oid = object AND defaclnamespace <> 0 AND g.phase = 95;
    WHEN 'pg_extension'::regclass THEN
        RETURN QUERY SELECT 11, format('CREATE EXTENSION %I SCHEMA %s VERSION %L', extname, extnamespace::regnamespace, extversion)
        FROM pg_extension WHERE oid = object;
    WHEN 'pg_collation'::regclass THEN
        RETURN QUERY SELECT 20, format('CREATE COLLATION %s (%s, DETERMINISTIC = %s)', object::regcollation, CASE collprovider
            WHEN 'c' THEN format('LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype)
            ELSE format('PROVIDER = %s, LOCALE = %L', CASE collprovider WHEN 'i' THEN 'icu' ELSE 'builtin' END,
                coalesce(facts ->> 'colllocale', facts ->> 'colliculocale', collcollate))
                || coalesce(', RULES = ' || quote_literal(facts ->> 'collicurules'), '') END, collisdeterministic::text)
        FROM pg_collation AS c, to_jsonb(c) AS facts WHERE c.oid = object;
    ELSE
    END CASE;
END $$;

-- What the owner needs to make an object, and may never have had: each [privilege, kind, name].
CREATE OR REPLACE FUNCTION pgguard.kept_needs(class regclass, object oid, schema oid) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_array(privilege, kind, name)), '[]') FROM (
        SELECT 'CREATE', 'database', '' WHERE class IN ('pg_namespace'::regclass, 'pg_extension'::regclass)
        UNION SELECT unnest('{USAGE,CREATE}'::text[]), 'schema', schema::regnamespace::text
        WHERE class <> 'pg_namespace'::regclass AND schema IS NOT NULL
        UNION SELECT need.* FROM pg_constraint AS k JOIN pg_class AS c ON c.oid = confrelid, LATERAL (VALUES
            ('REFERENCES', 'table', confrelid::regclass::text), ('USAGE', 'schema', relnamespace::regnamespace::text)) AS need
        WHERE class = k.tableoid AND k.oid = object
        UNION SELECT need.* FROM pg_trigger AS t JOIN pg_proc AS p ON p.oid = tgfoid, LATERAL (VALUES
            ('EXECUTE', 'function', tgfoid::regprocedure::text), ('USAGE', 'schema', pronamespace::regnamespace::text)) AS need
        WHERE class = t.tableoid AND t.oid = object AND pronamespace <> 'pgguard'::regnamespace
    ) AS needs (privilege, kind, name)
$$;

-- The objects that go with some roots, but for those that come back with another, as a table's row
-- type does. `depth` counts its table's ancestors. `positions` has each sequence's value by its oid.
CREATE OR REPLACE FUNCTION pgguard.kept_definitions(roots jsonb, cascades boolean, positions jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN (
        WITH reached AS MATERIALIZED (
            SELECT * FROM pgguard.kept_reach(roots, cascades) WHERE verb IN ('drop', 'rebuild')
        )
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'address', ARRAY[r.classid::int8, r.objid::int8, r.objsubid], 'kind', named.type, 'name', named.identity,
            'owner', pg_get_userbyid(about.owner), 'host', host::regclass::text, 'depth', cardinality(lineage),
            'needs', pgguard.kept_needs(r.classid, r.objid, about.schema),
            'is_labelled', EXISTS (SELECT FROM pg_seclabel WHERE (classoid, objoid) = (r.classid, r.objid)),
            'statements', ARRAY(
                SELECT jsonb_build_array(phase, sql) FROM (
                    SELECT * FROM pgguard.kept_statements(r.classid, r.objid, r.objsubid, positions)
                    UNION ALL
                    SELECT 95, format('COMMENT ON %s %s IS %L',
                        CASE named.type
                            WHEN 'table constraint' THEN 'constraint' WHEN 'domain constraint' THEN 'constraint'
                            WHEN 'statistics object' THEN 'statistics' ELSE named.type END,
                        CASE named.type
                            WHEN 'domain constraint' THEN replace(named.identity, ' on ', ' on domain ') ELSE named.identity END,
                        description)
                    FROM pg_description AS d WHERE (classoid, objoid, d.objsubid) = (r.classid, r.objid, 0) AND r.objsubid = 0
                        AND named.type NOT IN ('index', 'foreign table', 'operator', 'cast')
                ) AS statements WHERE sql IS NOT NULL),
            'removal', CASE
                WHEN named.type = 'table constraint' THEN (
                    SELECT format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I CASCADE', host::regclass, conname)
                    FROM pg_constraint WHERE oid = r.objid)
                WHEN named.type = 'default value' THEN (
                    SELECT format('ALTER TABLE IF EXISTS ONLY %s ALTER %I DROP DEFAULT', host::regclass, attname)
                    FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE oid = r.objid)
                WHEN named.type IN ('view', 'materialized view', 'index', 'trigger', 'rule', 'policy', 'function', 'procedure', 'statistics object')
                THEN format('DROP %s IF EXISTS %s CASCADE', replace(named.type, ' object', ''), named.identity)
            END
        ) ORDER BY r.objid, r.objsubid), '[]')
        FROM reached AS r, pgguard.kept_about(r.classid, r.objid) AS about,
            pg_identify_object(r.classid, r.objid, r.objsubid) AS named, pgguard.kept_ancestors(host) AS lineage
        WHERE NOT EXISTS (
                SELECT FROM pg_depend AS d WHERE (d.classid, d.objid, d.objsubid) = (r.classid, r.objid, r.objsubid)
                    AND (deptype = 'e' OR deptype = 'i' AND named.type <> 'sequence'))
            AND named.type <> 'toast table'
            AND NOT EXISTS (SELECT FROM pg_trigger WHERE r.classid = tableoid AND oid = r.objid AND tgparentid <> 0)
            AND NOT EXISTS (
                SELECT FROM pg_attrdef AS d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                WHERE r.classid = d.tableoid AND d.oid = r.objid AND attgenerated <> '')
            -- A parent passes these down, but a table must have its checks before it can be attached.
            AND NOT EXISTS (
                SELECT FROM pg_constraint AS k JOIN pg_class AS c ON c.oid = conrelid
                WHERE r.classid = k.tableoid AND k.oid = r.objid AND (
                    contype = 'f' AND conparentid <> 0 OR contype = 'n' AND r.verb = 'rebuild'
                    OR contype IN ('c', 'n') AND NOT conislocal AND NOT (
                        relispartition AND (c.tableoid, c.oid, 0) IN (SELECT classid, objid, objsubid FROM reached))))
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.kept_ancestors(relation oid) RETURNS oid[]
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE ancestors (oid) AS (
        SELECT inhparent FROM pg_inherits WHERE inhrelid = relation
        UNION
        SELECT inhparent FROM ancestors JOIN pg_inherits ON inhrelid = ancestors.oid
    )
    SELECT ARRAY(TABLE ancestors)
$$;
