-- For each table in the argument, an object from oid to a number: whether it surely holds more rows
-- than that, and whether it is surely empty, and not because this transaction emptied it.
SELECT json_agg(json_build_array(
    oid::int8, has_more IS TRUE,
    pg_stat_get_xact_tuples_deleted(oid) = 0 AND (pg_relation_size(oid) = 0 OR (
        -- An older snapshot misses what others have committed since.
        has_more IS FALSE AND number = 0 AND current_setting('transaction_isolation') = 'read committed'))
))
FROM (
    SELECT c.oid, value::int8 AS number, CASE
        WHEN has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
            AND NOT row_security_active(c.oid)
        THEN concat(query_to_xml(
            format('SELECT FROM ONLY %s OFFSET %s LIMIT 1', c.oid::regclass, value::int8), false, true, '')) <> ''
    END AS has_more
    FROM json_each_text(:'argument') JOIN pg_class AS c ON c.oid = key::oid
    OFFSET 0
) AS tables
