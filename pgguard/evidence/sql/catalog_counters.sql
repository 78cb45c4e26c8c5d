-- An expression that stays level while the backend changes no relation, trigger, row policy,
-- schema or large object. It runs under the client's search_path, so everything is qualified.
pg_catalog.concat_ws(' ',
    pg_catalog.pg_stat_get_xact_tuples_inserted('1259'),  -- pg_class
    pg_catalog.pg_stat_get_xact_tuples_updated('1259'),
    pg_catalog.pg_stat_get_xact_tuples_deleted('1259'),
    pg_catalog.pg_stat_get_xact_tuples_updated('1249'),  -- pg_attribute
    pg_catalog.pg_stat_get_xact_tuples_inserted('2620'),  -- pg_trigger
    pg_catalog.pg_stat_get_xact_tuples_updated('2620'),
    pg_catalog.pg_stat_get_xact_tuples_deleted('2620'),
    pg_catalog.pg_stat_get_xact_tuples_deleted('3256'),  -- pg_policy
    pg_catalog.pg_stat_get_xact_tuples_inserted('2615'),  -- pg_namespace
    pg_catalog.pg_stat_get_xact_tuples_updated('2615'),
    pg_catalog.pg_stat_get_xact_tuples_deleted('2615'),
    -- These two stay last: see definitions.add_large_objects().
    pg_catalog.pg_stat_get_xact_tuples_updated('2613'),  -- pg_largeobject
    pg_catalog.pg_stat_get_xact_tuples_deleted('2613'))
