GRANT EXECUTE ON FUNCTION pgguard.require_unpaused, pgguard.pause_subject, pgguard.paused_subjects TO PUBLIC;
