-- A record outlives its rows, and goes when the markers do, so that an undo can say "pruned".
WITH old AS (
    SELECT holder, login, recorded_at FROM pgguard.journal_transactions
    WHERE recorded_at < %(cutoff)s AND pruned
    ORDER BY recorded_at LIMIT %(batch)s FOR UPDATE SKIP LOCKED
), restored AS (
    DELETE FROM pgguard.restores WHERE holder = ANY (ARRAY(SELECT holder FROM old))
), horizons AS (
    INSERT INTO pgguard.journal_horizons AS h
    SELECT login, max(recorded_at) FROM old GROUP BY login ORDER BY login
    ON CONFLICT (login) DO UPDATE SET recorded_at = greatest(h.recorded_at, excluded.recorded_at)
), parts AS (
    DELETE FROM pgguard.journal_undone_parts WHERE work = ANY (ARRAY(SELECT holder FROM old))
)
DELETE FROM pgguard.journal_transactions WHERE holder = ANY (ARRAY(SELECT holder FROM old))
