-- The relations that the role and its profile can use, as one row whatever their number.
-- $1, $2 and $3 are LIKE patterns over schema, U+0001 and name: those asked for, those allowed and
-- those denied. $4 is the most names to give.
WITH usable AS (
    SELECT c.oid, n.nspname, c.relname
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    CROSS JOIN pg_catalog.concat(n.nspname, E'\001', c.relname) AS path
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
        AND n.nspname NOT LIKE E'pg\\_%' AND n.nspname NOT IN ('information_schema', 'pgguard')
        AND path ILIKE ANY ($1::text[])
        AND path LIKE ANY ($2::text[]) AND NOT path ILIKE ANY ($3::text[])
        AND pg_catalog.has_schema_privilege(n.oid, 'USAGE')
        AND (pg_catalog.has_any_column_privilege(c.oid, 'SELECT, INSERT, UPDATE')
            OR pg_catalog.has_table_privilege(c.oid, 'DELETE'))
)
SELECT
    (SELECT pg_catalog.count(*) FROM usable),
    (SELECT pg_catalog.json_agg(pg_catalog.json_build_array(oid::int8,
            pg_catalog.format('%I.%I', nspname, relname)) ORDER BY nspname, relname)
        FROM (SELECT * FROM usable ORDER BY nspname, relname LIMIT $4) first),
    (SELECT pg_catalog.json_object_agg(nspname, tables ORDER BY nspname)
        FROM (SELECT nspname, pg_catalog.count(*) AS tables FROM usable GROUP BY 1 ORDER BY 1
            LIMIT $4) first)
