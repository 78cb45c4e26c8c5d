-- As counters.sql, for the tables with the bare names in the argument, their partitions, and what
-- their foreign keys cascade to. A trigger or rule could lead anywhere, so then it is every table.
WITH RECURSIVE reached (oid) AS (
    SELECT oid FROM pg_class WHERE relname = ANY (ARRAY(SELECT json_array_elements_text(:'argument')::name))
    UNION
    SELECT unnest(
        ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid) || ARRAY(
            SELECT tgconstrrelid FROM pg_trigger
            WHERE tgrelid = reached.oid AND tgfoid::regproc::text ~ 'RI_FKey_(cascade|set)'))
    FROM reached
), found AS (
    SELECT ARRAY(TABLE reached) AS oids
)
SELECT CASE
    WHEN EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY (oids) OFFSET 0) OR EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid = ANY (oids) AND NOT tgisinternal AND NOT starts_with(tgname, 'pgguard') OFFSET 0)
    THEN (:counters)
    ELSE (
        SELECT json_agg(json_build_array(
            oid::int8, pg_stat_get_xact_tuples_inserted(oid), pg_stat_get_xact_tuples_updated(oid),
            pg_stat_get_xact_tuples_deleted(oid)))
        FROM unnest(oids) AS oid)
END
FROM found
