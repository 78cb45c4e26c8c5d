-- The lasting tables that this transaction wrote, with the backend's counts of their rows.
--
-- The counts also hold subtransactions that were rolled back. So a table is listed only while it is
-- locked for writing, since a rollback releases that lock. An advisory lock with the journal's key
-- says that a row changed while recording was off. Functions, unlike queries of pg_class, see the
-- catalog as it is now at any isolation level.
SELECT json_build_array(
    pg_current_xact_id_if_assigned(),
    current_setting('track_counts') = 'on',
    current_setting('transaction_read_only') = 'on',
    :catalog_counters,
    ARRAY(
        SELECT json_build_array(
            oid::int8, (object).identity, (object).type, inserted, updated, deleted, silenced)
        FROM (
            SELECT *, pg_identify_object('pg_class'::regclass, oid, 0) AS object
            FROM (
                SELECT coalesce(relation, objid) AS oid, relation IS NULL AS silenced,
                    pg_stat_get_xact_tuples_inserted(coalesce(relation, objid)) AS inserted,
                    pg_stat_get_xact_tuples_updated(coalesce(relation, objid)) AS updated,
                    pg_stat_get_xact_tuples_deleted(coalesce(relation, objid)) AS deleted
                FROM pg_lock_status()
                WHERE pid = pg_backend_pid() AND (
                    relation >= 16384 AND mode = ANY ('{RowExclusiveLock,AccessExclusiveLock}')
                    OR classid = 1885825644 AND locktype = 'advisory' AND objsubid = 2)
                OFFSET 0
            ) AS locked
            -- A foreign table has no file, and no counts.
            WHERE inserted + updated + deleted > 0 OR silenced OR pg_relation_filenode(oid) IS NULL
                OR current_setting('track_counts') = 'off'
            OFFSET 0
        ) AS written
        WHERE (object).type = ANY ('{table,foreign table}') AND NOT starts_with((object).schema, 'pg_temp')
    )
)
