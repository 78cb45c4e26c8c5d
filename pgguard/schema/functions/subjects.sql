-- Pausing one subject of a role that many share.

CREATE OR REPLACE FUNCTION pgguard.subject_is_paused(who text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT action FROM pgguard.subject_actions WHERE subject = who ORDER BY done_at DESC LIMIT 1)
        IS NOT DISTINCT FROM 'pause';
END $$;

-- The proxy calls this in each transaction of a token's session. The subject comes as JSON, in ASCII.
CREATE OR REPLACE FUNCTION pgguard.require_unpaused(subject json) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pgguard.subject_is_paused(subject #>> '{}') THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('pgguard: an approver has paused the subject %s. Stop, and tell a person.', subject);
    END IF;
END $$;

-- False if the subject was already as asked.
CREATE OR REPLACE FUNCTION pgguard.pause_subject(subject text, paused boolean, note text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_approver(), pgguard.require_read_committed(),
        pgguard.check_size('subject', subject, 1024);
    IF paused IS NULL OR length(note) > 2000 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a pause is on or off, with a note of at most 2,000 characters';
    ELSIF pgguard.subject_is_paused(subject) = paused THEN
        RETURN false;
    END IF;
    INSERT INTO pgguard.subject_actions VALUES (
        subject, clock_timestamp(), CASE WHEN paused THEN 'pause' ELSE 'resume' END, nullif(note, ''),
        pgguard.actor());
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION pgguard.paused_subjects() RETURNS SETOF pgguard.subject_actions
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_approver();
    RETURN QUERY
    SELECT * FROM (
        SELECT DISTINCT ON (subject) * FROM pgguard.subject_actions ORDER BY subject, done_at DESC
    ) AS latest WHERE action = 'pause';
END $$;
