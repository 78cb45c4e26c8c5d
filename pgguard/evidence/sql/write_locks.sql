-- A FROM clause: the locks that a mere read would not have taken.
pg_catalog.pg_lock_status()
WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() AND (
    locktype OPERATOR(pg_catalog.=) 'object'
    OR locktype OPERATOR(pg_catalog.=) 'relation' AND mode OPERATOR(pg_catalog.<>) 'AccessShareLock')
