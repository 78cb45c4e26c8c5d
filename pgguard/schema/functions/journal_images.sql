-- Reading images. They are only ever cut up as text: turning one back into a row would run the
-- checks of its domains, which are other people's code, as the ledger's owner.
--
-- In the journal's files, a function with no SET clause is private, and relies on its caller's.
-- Those that handle images force generic plans, since debug_print_plan would show the values in a
-- custom plan to any client.

-- The fields as they are printed: quoted where need be, and empty for NULL. Equal values print alike.
CREATE OR REPLACE FUNCTION pgguard.journal_fields(image text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    -- An image doubles its backslashes, so it cannot hold this.
    separator constant text := E',\\,';
    pieces text[] := string_to_array(substr(left(image, -1), 2) || ',', '"');
BEGIN
    FOR outside_quotes IN 1 .. cardinality(pieces) BY 2 LOOP
        pieces[outside_quotes] := replace(pieces[outside_quotes], ',', separator);
    END LOOP;
    RETURN trim_array(string_to_array(array_to_string(pieces, '"'), separator), 1);
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_value(field text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN starts_with(field, '"')
    THEN replace(replace(substr(left(field, -1), 2), '""', '"'), E'\\\\', E'\\')
    ELSE nullif(field, '')
END;

-- What pairs a row's images: its primary key's fields, or all of it where there is none.
CREATE OR REPLACE FUNCTION pgguard.journal_key(image text, key jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    fields text[];
    result text := '';
BEGIN
    IF coalesce(key, '[]') = '[]' THEN
        RETURN image;
    END IF;
    fields := pgguard.journal_fields(image);
    FOR part IN 0 .. jsonb_array_length(key) - 1 LOOP
        result := concat(result, fields[(key -> part)::int], ',');
    END LOOP;
    RETURN result;
END $$;

-- The positions at which two images differ.
CREATE OR REPLACE FUNCTION pgguard.journal_differences(before text, after text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    was constant text[] := pgguard.journal_fields(before);
    became constant text[] := pgguard.journal_fields(after);
    result int[] := '{}';
BEGIN
    FOR place IN 1 .. cardinality(was) LOOP
        IF was[place] <> became[place] THEN
            result := result || place;
        END IF;
    END LOOP;
    RETURN result;
END $$;

-- The role whose privileges count. Inside the ledger's functions, current_user is their owner.
CREATE OR REPLACE FUNCTION pgguard.journal_caller() RETURNS name
LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

CREATE OR REPLACE FUNCTION pgguard.journal_sees_all_rows(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT NOT relrowsecurity OR rolsuper OR rolbypassrls
            OR NOT relforcerowsecurity AND pg_has_role(rolname, relowner, 'USAGE')
        FROM pg_class AS c, pg_roles WHERE c.oid = relation AND rolname = pgguard.journal_caller()
    );
END $$;

-- Whether a table's policies show the caller each row that they let it update or delete, as one
-- FOR ALL does.
CREATE OR REPLACE FUNCTION pgguard.journal_sees_own_rows(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH policies AS (
            SELECT polcmd AS command, polpermissive AS permits, pg_get_expr(polqual, polrelid) AS condition
            FROM pg_policy WHERE polrelid = relation AND polqual IS NOT NULL AND EXISTS (
                SELECT FROM unnest(polroles) AS role
                WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(pgguard.journal_caller(), role, 'USAGE') END
            )
        ), shown AS (
            SELECT condition FROM policies WHERE permits AND command IN ('r', '*')
        )
        SELECT EXISTS (SELECT FROM shown) AND NOT EXISTS (
            SELECT FROM policies WHERE CASE
                WHEN permits THEN NOT EXISTS (SELECT FROM shown WHERE shown.condition IN (policies.condition, 'true'))
                ELSE command = 'r'
            END
        )
    );
END $$;

-- The positions of the columns that the caller cannot read, in the table itself or through a parent:
-- in every row, or else in its `own_rows`. A null stands for a column that has been dropped.
CREATE OR REPLACE FUNCTION pgguard.journal_unreadable(relation oid, columns text[], own_rows boolean)
RETURNS int[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    caller constant name := pgguard.journal_caller();
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE lineage (oid) AS (
            SELECT relation
            UNION
            SELECT inhparent FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
        ), open AS (
            SELECT c.oid, c.relkind
            FROM lineage JOIN pg_class AS c USING (oid)
            WHERE has_schema_privilege(caller, c.relnamespace, 'USAGE') AND (
                NOT c.relrowsecurity OR pgguard.journal_sees_all_rows(c.oid)
                OR own_rows AND pgguard.journal_sees_own_rows(c.oid)
            )
        )
        SELECT place FROM unnest(columns) WITH ORDINALITY AS wanted (name, place)
        WHERE NOT EXISTS (
            SELECT FROM open
            WHERE (open.oid = relation OR relkind = 'p') AND has_table_privilege(caller, open.oid, 'SELECT')
                OR EXISTS (
                    SELECT FROM pg_attribute
                    WHERE attrelid = open.oid AND attname = wanted.name::name
                        AND has_column_privilege(caller, attrelid, attnum, 'SELECT')
                )
        )
    );
END $$;

CREATE OR REPLACE FUNCTION pgguard.journal_hidden(relation oid, columns text[]) RETURNS int[]
LANGUAGE sql STABLE
RETURN pgguard.journal_unreadable(relation, columns, false);
