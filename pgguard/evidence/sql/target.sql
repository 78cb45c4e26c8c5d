-- What a statement's target stands for just now. The argument has the `columns` that the statement
-- sets, and says whether it `descends` into children and `cascades` along foreign keys.
WITH RECURSIVE reached (oid, is_child) AS (
    SELECT :'relation'::oid, false
    UNION
    SELECT next.* FROM reached, LATERAL (
        SELECT inhrelid, true FROM pg_inherits
        WHERE inhparent = reached.oid AND (:'argument'::json ->> 'descends')::bool
        UNION ALL
        SELECT conrelid, false FROM pg_constraint
        WHERE confrelid = reached.oid AND (:'argument'::json ->> 'cascades')::bool
    ) AS next
)
SELECT json_build_object(
    'oid', c.oid::int8, 'name', c.oid::regclass, 'is_table', relkind = ANY ('{r,p}'),
    'is_temporary', relpersistence = 't',
    'is_locked', EXISTS (
        SELECT FROM pg_lock_status()
        WHERE pid = pg_backend_pid() AND relation = c.oid AND mode = 'AccessExclusiveLock'),
    'first_column', (
        SELECT min(attnum) FROM pg_attribute WHERE attrelid = c.oid
            AND attname = ANY (ARRAY(SELECT json_array_elements_text(:'argument'::json -> 'columns')::name))),
    'reached', ARRAY(
        SELECT json_build_array(
            oid::int8, oid::regclass, relkind,
            NOT is_child AND relkind = ANY ('{r,p}') AND has_table_privilege(oid, 'TRUNCATE')
                AND has_schema_privilege(relnamespace, 'USAGE'))
        FROM reached, LATERAL (
            SELECT relkind, relnamespace FROM pg_class WHERE oid = reached.oid AND relpersistence <> 't' LIMIT 1
        ) AS member))
FROM pg_class AS c WHERE oid = :'relation'::oid LIMIT 1
