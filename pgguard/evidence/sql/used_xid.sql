-- For a transaction that may have taken its id by asking for it. A write also keeps a lock or, if it
-- is to a catalog or a large object, shows in the counters. It runs under the client's search_path.
SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL AND (
    EXISTS (SELECT FROM :write_locks)
    OR NOT pg_catalog.current_setting('track_counts')::pg_catalog.bool
    OR EXISTS (
        SELECT FROM pg_catalog.pg_class
        WHERE oid OPERATOR(pg_catalog.<) 16384::pg_catalog.oid AND relkind OPERATOR(pg_catalog.=) 'r'
            AND pg_catalog.concat(
                pg_catalog.pg_stat_get_xact_tuples_inserted(oid), pg_catalog.pg_stat_get_xact_tuples_updated(oid),
                pg_catalog.pg_stat_get_xact_tuples_deleted(oid)) OPERATOR(pg_catalog.<>) '000'))
