-- Every relation that holds masked values, and how a role could still read them. It needs
-- search_path = pg_catalog, pg_temp. The answer is JSON as hex, which every encoding can hold.
WITH RECURSIVE
who AS (SELECT oid FROM pg_roles WHERE rolname = @role@),
me AS MATERIALIZED (
    SELECT r.oid, rolsuper FROM pg_roles r, who WHERE pg_has_role(who.oid, r.oid, 'MEMBER')
),
matched AS (
    SELECT c.oid AS relation, attname, place::int - 1 AS place
    FROM jsonb_array_elements(@patterns@) WITH ORDINALITY patterns (pattern, place)
    JOIN pg_namespace n ON lower(nspname::text COLLATE "default") LIKE lower(pattern ->> 0)
    JOIN pg_class c ON relnamespace = n.oid
        AND lower(relname::text COLLATE "default") LIKE lower(pattern ->> 1)
    JOIN pg_attribute ON attrelid = c.oid
        AND lower(attname::text COLLATE "default") LIKE lower(pattern ->> 2)
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND attnum > 0 AND NOT attisdropped
        AND nspname !~ '^(pg_|pgguard_mask_)' AND nspname NOT IN ('information_schema', 'pgguard')
),
below AS (
    SELECT relation, attname FROM matched
    UNION SELECT inhrelid, attname FROM below JOIN pg_inherits ON inhparent = relation
),
family AS (
    SELECT * FROM below
    UNION SELECT inhparent, attname FROM family JOIN pg_inherits ON inhrelid = relation
),
stored AS (
    SELECT relation, attnum FROM family JOIN pg_attribute a USING (attname) WHERE attrelid = relation
),
masked AS (
    SELECT * FROM stored
    UNION SELECT relation, adnum FROM stored JOIN pg_attrdef ON adrelid = relation
    WHERE strpos(adbin::text, ':varattno ' || attnum || ' ') > 0
),
-- A view's use of a whole row leaves no trace in pg_depend.
views (relation) AS (
    SELECT ev_class FROM masked
    JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = relation
    JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND ev_type = '1'
    WHERE ev_class <> relation AND (refobjsubid = attnum OR strpos(ev_action::text, ':varattno 0 ') > 0)
    UNION
    SELECT ev_class FROM views
    JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = relation
    JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND ev_type = '1'
),
-- A view that runs with the role's own privileges shows it nothing new.
showing AS (
    SELECT relation FROM views JOIN pg_class c ON c.oid = relation
    WHERE relkind = 'm' OR relowner NOT IN (SELECT oid FROM me) AND NOT EXISTS (
        SELECT FROM pg_options_to_table(reloptions)
        WHERE CASE option_name WHEN 'security_invoker' THEN option_value::bool END)
),
holders AS (
    SELECT relation, array_agg(attnum) AS numbers, false AS is_whole FROM masked
    WHERE relation NOT IN (SELECT * FROM showing) GROUP BY relation
    UNION ALL
    SELECT relation, array_agg(attnum), true FROM showing
    JOIN pg_attribute ON attrelid = relation AND attnum > 0 GROUP BY relation
)
SELECT encode(convert_to(json_build_object(
    'role', (SELECT oid::regrole::text FROM who),
    'superusers', ARRAY(SELECT oid::regrole::text FROM me WHERE rolsuper),
    'patterns_matched', ARRAY(SELECT DISTINCT place FROM matched),
    'holders', ARRAY(
        SELECT json_build_object(
            'schema', nspname, 'name', relname, 'sql_name', format('%I.%I', nspname, relname),
            'is_view_of_masked', is_whole,
            'masked', ARRAY(SELECT quote_ident(attname) FROM pg_attribute
                WHERE attrelid = c.oid AND attnum = ANY (numbers) ORDER BY attnum),
            'others', ARRAY(SELECT quote_ident(attname) FROM pg_attribute
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attnum <> ALL (numbers)
                ORDER BY attnum),
            'is_owned', relowner IN (SELECT oid FROM me)
                AND (relkind <> 'v' OR relation NOT IN (SELECT * FROM views)),
            'is_whole_granted', EXISTS (SELECT FROM aclexplode(relacl), who
                WHERE grantee = who.oid AND privilege_type = 'SELECT'),
            -- A trigger of the role's own would be handed the real row.
            'readers', ARRAY(
                SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
                FROM (
                    SELECT relacl UNION ALL
                    SELECT attacl FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (numbers)
                ) acls (acl), aclexplode(acl)
                WHERE privilege_type IN ('SELECT', 'TRIGGER')
                    AND (grantee = 0 OR grantee IN (SELECT oid FROM me))
                UNION SELECT 'pg_read_all_data' FROM me WHERE oid = 'pg_read_all_data'::regrole
                ORDER BY 1))
        FROM holders JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relpersistence <> 't' AND (NOT @only_exposed@ OR EXISTS (
            SELECT FROM me WHERE me.oid = relowner OR has_table_privilege(me.oid, c.oid, 'TRIGGER')
                OR EXISTS (SELECT FROM unnest(numbers) number
                    WHERE has_column_privilege(me.oid, c.oid, number, 'SELECT'))))
        ORDER BY nspname, relname),
    -- For each role that it can become, the memberships that lead there.
    'routes', (
        SELECT coalesce(json_object_agg(me.oid::regrole, ARRAY(
            SELECT DISTINCT roleid::regrole::text FROM pg_auth_members, who
            WHERE member = who.oid AND pg_has_role(roleid, me.oid, 'MEMBER'))), '{}')
        FROM me)
)::text, 'UTF8'), 'hex')
