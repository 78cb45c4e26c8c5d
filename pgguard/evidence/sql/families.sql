-- For each table that is locked for writing: it and all that it inherits from, as oid, schema, name.
--
-- The server clears a hash table for each table, as large as it expects the family to be. A
-- set-returning function inside the recursion would make that a few hundred kilobytes.
SELECT json_agg(json_build_array(relation::int8, ARRAY(
    WITH RECURSIVE lineage (oid) AS (
        SELECT relation
        UNION
        SELECT inhparent
        FROM lineage, LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = lineage.oid OFFSET 0) AS parent
    )
    SELECT json_build_array(
        oid::int8, (pg_identify_object_as_address('pg_class'::regclass, oid, 0)).object_names)
    FROM (TABLE lineage UNION ALL SELECT pg_partition_ancestors(relation)) AS family
)))
FROM pg_lock_status()
WHERE pid = pg_backend_pid() AND relation >= 16384 AND mode = ANY ('{RowExclusiveLock,AccessExclusiveLock}')
    AND (pg_identify_object('pg_class'::regclass, relation, 0)).type = ANY ('{table,foreign table}')
