-- What the rewriter needs of some tables, for one role. It runs under the session's search_path,
-- which gives each name its meaning. The answer is JSON as hex, which every encoding can hold.
SELECT pg_catalog.encode(pg_catalog.convert_to(pg_catalog.json_build_object(
    'role', who.rolname,
    'functions', ARRAY(
        SELECT proname FROM pg_catalog.pg_proc JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
        WHERE pg_catalog.starts_with(nspname, 'pgguard_mask_')
            AND pg_catalog.has_schema_privilege(who.oid, n.oid, 'USAGE')),
    'tables', ARRAY(
        SELECT (
            SELECT pg_catalog.json_build_object(
                'schema', nspname, 'name', relname, 'kind', relkind,
                'is_temporary', relpersistence = 't',
                'columns', ARRAY(
                    SELECT pg_catalog.json_build_object(
                        'name', attname,
                        'type_schema', base.nspname, 'type', base.typname,
                        'own_equality', base.typtype = 'b' AND base.typcategory <> 'A',
                        'is_domain', base.oid <> atttypid,
                        'length', atttypmod - 4,
                        'exact', NOT EXISTS (SELECT FROM pg_catalog.pg_collation
                            WHERE oid = attcollation AND NOT collisdeterministic),
                        'readable', pg_catalog.has_column_privilege(who.oid, c.oid, attnum, 'SELECT'),
                        'spare', attidentity <> 'a' AND attgenerated = ''
                            AND pg_catalog.has_column_privilege(who.oid, c.oid, attnum, 'UPDATE')
                            AND NOT EXISTS (SELECT FROM pg_catalog.pg_trigger
                                WHERE tgrelid = c.oid AND attnum = ANY (tgattr)),
                        'generated', attgenerated <> '',
                        'sources', ARRAY(
                            SELECT source.attname
                            FROM pg_catalog.pg_attrdef, pg_catalog.pg_attribute source
                            WHERE a.attgenerated <> '' AND (adrelid, adnum) = (c.oid, a.attnum)
                                AND source.attrelid = c.oid AND pg_catalog.strpos(
                                    adbin::pg_catalog.text, ':varattno ' || source.attnum || ' ') > 0))
                    FROM pg_catalog.pg_attribute a, LATERAL (
                        WITH RECURSIVE under (type) AS (
                            SELECT a.atttypid
                            UNION ALL
                            SELECT typbasetype FROM pg_catalog.pg_type, under
                            WHERE oid = type AND typtype = 'd')
                        SELECT t.oid, t.typname, t.typtype, t.typcategory, tn.nspname
                        FROM under JOIN pg_catalog.pg_type t ON t.oid = type AND typtype <> 'd'
                        JOIN pg_catalog.pg_namespace tn ON tn.oid = typnamespace
                        LIMIT 1) base
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
                'keys', ARRAY(
                    SELECT pg_catalog.json_agg(attname ORDER BY attnum)
                    FROM pg_catalog.pg_index JOIN pg_catalog.pg_attribute ON attrelid = indrelid
                        AND attnum = ANY (indkey[0:indnkeyatts - 1])
                    WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate
                        AND indpred IS NULL AND indexprs IS NULL
                    GROUP BY indexrelid, indisprimary HAVING pg_catalog.bool_and(attnotnull)
                    ORDER BY indisprimary DESC, indexrelid),
                'primary_key', ARRAY(
                    SELECT attname FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_attribute
                        ON attrelid = conrelid AND attnum = ANY (conkey)
                    WHERE conrelid = c.oid AND contype = 'p'),
                'has_children', relkind <> 'p'
                    AND EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = c.oid),
                -- Then the owner of masking's functions would not see the role's rows.
                'rows_go_by_role', relrowsecurity AND (who.rolbypassrls OR EXISTS (
                    SELECT FROM pg_catalog.pg_policy p WHERE polrelid = c.oid AND polcmd IN ('r', '*')
                        AND (polroles = '{0}' OR EXISTS (SELECT FROM pg_catalog.unnest(polroles) r
                            WHERE r <> 0 AND pg_catalog.pg_has_role(who.oid, r, 'USAGE')))
                        AND (pg_catalog.pg_get_expr(polqual, polrelid)
                                ~ '[[:<:]](CURRENT_USER|CURRENT_ROLE|USER|current_user)[[:>:]]'
                            OR EXISTS (
                                SELECT FROM pg_catalog.pg_depend
                                JOIN pg_catalog.pg_proc f ON f.oid = refobjid AND NOT prosecdef
                                WHERE classid = p.tableoid AND objid = p.oid AND refclassid = f.tableoid
                                    AND pg_catalog.concat(prosrc, pg_catalog.pg_get_function_sqlbody(f.oid))
                                        ~* 'current_user|current_role')))))
            FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
            WHERE c.oid = pg_catalog.to_regclass(given.name))
        FROM pg_catalog.unnest(@names@) WITH ORDINALITY given (name, place) ORDER BY place)
)::pg_catalog.text, 'UTF8'), 'hex')
FROM pg_catalog.pg_roles who WHERE rolname = @role@
