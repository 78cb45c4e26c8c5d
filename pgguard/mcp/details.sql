-- Describes the relations whose oids are $1, as one row. $2 holds LIKE patterns of the masked
-- columns, which can be selected with no privilege. $3 is the longest text, and $4 the most items
-- in a list of labels or references.
SELECT pg_catalog.json_agg(pg_catalog.json_strip_nulls(pg_catalog.json_build_object(
    'name', pg_catalog.format('%I.%I', n.nspname, c.relname),
    'kind', CASE c.relkind
        WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' WHEN 'f' THEN 'foreign table' END,
    'comment', pg_catalog.left(pg_catalog.obj_description(c.oid, 'pg_class'), $3),
    'about_rows', CASE WHEN c.reltuples > 0 AND NOT c.relrowsecurity THEN c.reltuples::int8 END,
    'privileges', pg_catalog.concat_ws(' ',
        CASE WHEN pg_catalog.has_any_column_privilege(c.oid, 'SELECT') THEN 'select' END,
        CASE WHEN pg_catalog.has_any_column_privilege(c.oid, 'INSERT') THEN 'insert' END,
        CASE WHEN pg_catalog.has_any_column_privilege(c.oid, 'UPDATE') THEN 'update' END,
        CASE WHEN pg_catalog.has_table_privilege(c.oid, 'DELETE') THEN 'delete' END),
    'columns', (
        SELECT pg_catalog.json_agg(pg_catalog.concat_ws(' ',
            pg_catalog.quote_ident(a.attname),
            pg_catalog.format_type(a.atttypid, a.atttypmod),
            (SELECT '(' || pg_catalog.string_agg(pg_catalog.quote_literal(enumlabel), ', '
                    ORDER BY enumsortorder) || CASE WHEN pg_catalog.count(*) = $4 THEN ', ...)' ELSE ')' END
                FROM (SELECT * FROM pg_catalog.pg_enum WHERE enumtypid = a.atttypid
                    ORDER BY enumsortorder LIMIT $4) labels),
            CASE WHEN a.attnotnull THEN 'NOT NULL' END,
            CASE WHEN a.attidentity <> '' THEN 'IDENTITY' END,
            CASE WHEN a.attgenerated <> '' THEN 'GENERATED'
                ELSE 'DEFAULT ' || pg_catalog.left(pg_catalog.pg_get_expr(d.adbin, d.adrelid), $3) END,
            CASE WHEN is_masked THEN 'MASKED' END,
            '-- ' || pg_catalog.left(pg_catalog.col_description(c.oid, a.attnum), $3)
        ) ORDER BY a.attnum)
        FROM pg_catalog.pg_attribute a
        LEFT JOIN pg_catalog.pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
        CROSS JOIN LATERAL (SELECT pg_catalog.concat_ws(E'\001', n.nspname, c.relname, a.attname)
            ILIKE ANY ($2::text[]) AS is_masked) masks
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            AND (is_masked OR pg_catalog.has_column_privilege(c.oid, a.attnum, 'SELECT, INSERT, UPDATE'))),
    'constraints', (
        SELECT pg_catalog.json_agg(pg_catalog.left(pg_catalog.pg_get_constraintdef(k.oid, true), $3)
            ORDER BY k.contype <> 'p', k.conname)
        FROM pg_catalog.pg_constraint k
        WHERE k.conrelid = c.oid AND k.contype IN ('p', 'u', 'f', 'c', 'x') AND k.conparentid = 0),
    'unique_indexes', (
        SELECT pg_catalog.json_agg(pg_catalog.left(pg_catalog.split_part(
            pg_catalog.pg_get_indexdef(i.indexrelid), ' USING btree ', 2), $3) ORDER BY i.indexrelid)
        FROM pg_catalog.pg_index i
        WHERE i.indrelid = c.oid AND i.indisunique AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint k
            WHERE k.conrelid = c.oid AND k.conindid = i.indexrelid AND k.contype <> 'f')),
    -- A cascade reaches these whether or not the role can use them.
    'referenced_by', (
        SELECT pg_catalog.json_agg(CASE WHEN place > $4 THEN '...' ELSE reference END ORDER BY place)
        FROM (
            SELECT pg_catalog.concat(k.conrelid::regclass,
                    CASE k.confdeltype WHEN 'c' THEN ' ON DELETE CASCADE'
                        WHEN 'n' THEN ' ON DELETE SET NULL' WHEN 'd' THEN ' ON DELETE SET DEFAULT' END,
                    CASE k.confupdtype WHEN 'c' THEN ' ON UPDATE CASCADE'
                        WHEN 'n' THEN ' ON UPDATE SET NULL' WHEN 'd' THEN ' ON UPDATE SET DEFAULT' END
                ) AS reference,
                pg_catalog.row_number() OVER (ORDER BY k.confdeltype <> 'c', k.conname) AS place
            FROM pg_catalog.pg_constraint k
            WHERE k.confrelid = c.oid AND k.contype = 'f' AND k.conparentid = 0) each_one
        WHERE place <= $4 + 1)
)) ORDER BY n.nspname, c.relname)
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = ANY ($1::oid[])
