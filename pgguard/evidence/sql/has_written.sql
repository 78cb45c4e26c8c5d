-- Whether the functions that this transaction called have written, and its id.
--
-- An id alone does not tell. A write to a foreign table takes none, and nextval() takes one only
-- when it happens to log the sequence. It runs under the client's search_path.
SELECT CASE
        WHEN pg_catalog.bool_or(kind OPERATOR(pg_catalog.=) 'foreign table') THEN true
        WHEN pg_catalog.bool_or(kind OPERATOR(pg_catalog.=) 'sequence')
            THEN pg_catalog.bool_or(kind OPERATOR(pg_catalog.<>) 'sequence')
        ELSE :otherwise
    END,
    pg_catalog.pg_current_xact_id_if_assigned()
FROM (
    SELECT coalesce(
        (pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass, relation, 0)).type,
        'other') AS kind
    FROM :write_locks
) AS locked
