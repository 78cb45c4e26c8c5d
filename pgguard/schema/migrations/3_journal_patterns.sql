-- What `pgguard journal watch`, `unwatch` and `ignore` were told, for the tables that come later.
-- It holds names and no oids, which would mean nothing after a restore or on a subscriber.
CREATE TABLE pgguard.journal_patterns (
    schema_glob text COLLATE "C" NOT NULL,
    name_glob text COLLATE "C" NOT NULL,
    stated_by text COLLATE "C" NOT NULL,  -- empty for the ledger's owner and for approvers
    action text NOT NULL CHECK (action IN ('watch', 'unwatch', 'ignore')),
    stated_at timestamptz NOT NULL,
    PRIMARY KEY (schema_glob, name_glob, stated_by)
);

-- Format 2 kept no patterns. What it watched stays watched by name, and so does a parent that has no
-- unwatched descendant, which takes in those to come.
WITH RECURSIVE lineage (oid, is_watched) AS (
    SELECT c.oid, EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgfoid = to_regproc('pgguard.journal_record'))
    FROM pg_class AS c WHERE relkind = 'r'
    UNION
    SELECT inhparent, is_watched FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
), watched AS (
    SELECT oid FROM lineage GROUP BY oid HAVING bool_and(is_watched)
)
INSERT INTO pgguard.journal_patterns
SELECT nspname, relname, '', 'watch', now()
FROM watched JOIN pg_class AS c USING (oid) JOIN pg_namespace AS n ON n.oid = relnamespace
WHERE NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid AND inhparent IN (TABLE watched));
