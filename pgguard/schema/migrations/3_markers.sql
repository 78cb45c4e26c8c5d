-- What version 3 of the stored format adds for keys.

CALL pgguard.lock_for_migration('pgguard.markers');

-- What pgguard.scope_of() gave. A marker from before has null, and counts in every scope.
ALTER TABLE pgguard.markers ADD scope jsonb;
