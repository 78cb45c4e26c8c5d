-- The ledger's functions are the only way into it for roles that do not own it.
--
-- A transaction that goes on to commit reaches the tables by INSERT ... ON CONFLICT alone. Under
-- SERIALIZABLE, a SELECT or UPDATE would leave a predicate lock on a whole index page, and
-- transactions with different keys would then abort one another.

-- Identifies the top-level transaction. The id alone could recur after a restore elsewhere.
CREATE OR REPLACE FUNCTION pgguard.holder(id xid8) RETURNS text
LANGUAGE sql STABLE
RETURN id::text || '@' || extract(epoch FROM transaction_timestamp())::text;

CREATE OR REPLACE FUNCTION pgguard.lock_of(key text) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(key COLLATE "C", hashtextextended('pgguard ' || pgguard.owner(), 0));

CREATE OR REPLACE FUNCTION pgguard.reads_committed() RETURNS boolean
LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') IN ('read committed', 'read uncommitted');

CREATE OR REPLACE FUNCTION pgguard.check_size(what text, value text, most int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(octet_length(value), 0) NOT BETWEEN 1 AND most THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('pgguard: a %s must be 1 to %s bytes long', what, most);
    END IF;
END $$;
