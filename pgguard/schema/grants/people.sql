GRANT EXECUTE ON FUNCTION
    pgguard.person, pgguard.actor, pgguard.list_approver_people, pgguard.person_is_approver
TO PUBLIC;
