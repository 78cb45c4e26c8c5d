-- The backend's counts of changed rows in every table, for those where they are not all 0.
SELECT json_agg(json_build_array(oid::int8, inserted, updated, deleted))
FROM (
    SELECT oid, pg_stat_get_xact_tuples_inserted(oid) AS inserted,
        pg_stat_get_xact_tuples_updated(oid) AS updated, pg_stat_get_xact_tuples_deleted(oid) AS deleted
    FROM pg_class WHERE relkind = 'r' AND oid >= 16384 OFFSET 0
) AS counted
WHERE inserted + updated + deleted > 0
