-- A request goes only after it has expired, so pruning never lets work commit a second time.
WITH requests AS (
    SELECT id FROM pgguard.approval_requests WHERE expires_at < %(cutoff)s
    ORDER BY expires_at LIMIT %(batch)s FOR UPDATE SKIP LOCKED
), uses AS (
    DELETE FROM pgguard.approval_uses AS u
    WHERE u.used_at < %(cutoff)s AND NOT EXISTS (
        SELECT FROM pgguard.approval_requests AS r WHERE r.ticket = u.ticket
    )
), batches AS (
    DELETE FROM pgguard.approval_batches WHERE request IN (TABLE requests)
), tally AS (
    DELETE FROM pgguard.approval_tally WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.approval_tally
        WHERE minute < now() - interval '61 minutes' FOR UPDATE SKIP LOCKED
    ))
    RETURNING login, last_mark
), unsettled AS (
    DELETE FROM pgguard.approval_tally_unsettled WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.approval_tally_unsettled
        WHERE minute < now() - interval '61 minutes' FOR UPDATE SKIP LOCKED
    ))
    RETURNING login, last_mark
), marks AS (
    DELETE FROM pgguard.approval_marks AS m
    USING (SELECT login, max(last_mark) FROM (TABLE tally UNION ALL TABLE unsettled) AS t GROUP BY login) AS gone
    WHERE m.login = gone.login AND m.mark <= gone.max
), actions AS (
    -- The record of a pause stays for as long as the pause does.
    DELETE FROM pgguard.agent_actions AS a
    WHERE a.done_at < %(cutoff)s AND (a.action <> 'pause' OR EXISTS (
        SELECT FROM pgguard.agent_actions AS later
        WHERE later.login = a.login AND later.done_at > a.done_at AND later.action <> 'kill'
    ))
)
DELETE FROM pgguard.approval_requests WHERE id IN (TABLE requests)
