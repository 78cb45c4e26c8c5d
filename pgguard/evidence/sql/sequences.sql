-- The sequences that a call of setval() may set: the relation, those that it owns, or with no
-- `name` in the argument, any. Each comes with its increment, whether the caller owns it, and
-- whether the argument's `value` takes it back, which is null if that is not known.
SELECT json_agg(json_build_array(
    oid::regclass, seqincrement, pg_has_role(relowner, 'USAGE'),
    CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN sign(seqincrement) * (
        nullif(:'argument'::json ->> 'value', '')::numeric - coalesce(pg_sequence_last_value(seqrelid), seqstart)
    ) < 0 END) ORDER BY oid)
FROM pg_sequence JOIN pg_class ON oid = seqrelid
WHERE relpersistence <> 't' AND has_sequence_privilege(seqrelid, 'UPDATE') AND has_schema_privilege(relnamespace, 'USAGE')
    AND (:'argument'::json ->> 'name' = '' OR oid = :'relation'::oid OR oid = ANY (ARRAY(
        SELECT objid FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjid = :'relation'::oid AND classid = refclassid)))
