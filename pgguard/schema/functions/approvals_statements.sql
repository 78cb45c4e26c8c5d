-- Tells a request's statements from their values. The ledger does this itself, on the very text that
-- it shows, so that an approval cannot be made to cover statements which nobody read.

-- A parameter in binary, as its text would be. Any other type stays in hex.
CREATE OR REPLACE FUNCTION pgguard.approval_decode(type oid, data bytea) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hex constant text := encode(data, 'hex');
    elements text[] := '{}';
    size int;
    at int := 21;
BEGIN
    CASE
    WHEN type = ANY ('{int2,int4,int8}'::regtype[]) THEN
        RETURN ('x' || lpad(hex, 16, CASE WHEN hex >= '8' COLLATE "C" THEN 'f' ELSE '0' END))::bit(64)::int8;
    WHEN type = ANY ('{timestamp,timestamptz}'::regtype[]) AND left(hex, 2) IN ('00', 'ff') THEN
        RETURN timestamp '2000-01-01' + pgguard.approval_decode(20, data)::int8 * interval '1 microsecond';
    WHEN type = ANY ('{text,varchar,bpchar}'::regtype[]) THEN
        RETURN encode(data, 'escape');
    WHEN type = 'numeric'::regtype AND substr(hex, 9, 4) IN ('0000', '4000') THEN
        RETURN (
            SELECT concat(CASE substr(hex, 9, 1) WHEN '4' THEN '-' END, 0, string_agg(
                lpad(pgguard.approval_decode(21, substr(data, place, 2)), 4, '0'), '' ORDER BY place
            ), 'e', 4 * (pgguard.approval_decode(21, substr(data, 3, 2))::int + 1 - count(*)))::numeric
            FROM generate_series(9, length(data), 2) AS place
        );
    WHEN starts_with(hex, '00000001') AND type::regtype::text LIKE '%[]' THEN  -- of one dimension
        type := pgguard.approval_decode(23, substr(data, 9, 4));
        WHILE at <= length(data) LOOP
            size := pgguard.approval_decode(23, substr(data, at, 4));
            elements := elements || CASE WHEN size >= 0 THEN pgguard.approval_decode(type, substr(data, at + 4, size)) END;
            at := at + 4 + greatest(size, 0);
        END LOOP;
        RETURN elements;
    ELSE
        RETURN hex;
    END CASE;
END $$;

-- Each write of stored work (see stored_work.py), and none if that is not what it is. `form` is its
-- text with "?" for each constant, which `given` has, followed by its parameters. Only a write that
-- `is_plain` is cut up so: the constants of DDL are in no row.
CREATE OR REPLACE FUNCTION pgguard.approval_writes(work text)
RETURNS TABLE (number bigint, form text, is_plain boolean, scope jsonb, given text[], copy jsonb)
LANGUAGE plpgsql STABLE AS $function$
DECLARE
    token constant text := $$("[^"]*")|(\me'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|\$[0-9]+$$
        || $$|-?\m[0-9]+(?:\.[0-9]*)?(?:e[+-]?[0-9]+)?|\m(?:null|true|false|default)\M)$$;
    item jsonb;
    sql text;
    constants text[];
BEGIN
    number := 0;
    -- jsonb rejects some \u escapes, so all are kept as they are spelled.
    FOR item, copy IN
        SELECT value, CASE WHEN lead(value) OVER () ? 'copy' THEN lead(value) OVER () END
        FROM jsonb_array_elements(regexp_replace(work, '\\\\|\\(u)', '\\\\\1', 'g')::jsonb)
    LOOP
        CONTINUE WHEN item ? 'copy';
        IF item ? 'sql' THEN
            SELECT string_agg(CASE jsonb_typeof(piece) WHEN 'string' THEN piece #>> '{}' ELSE 'null' END, '')
            INTO sql FROM jsonb_array_elements(item -> 'sql') AS piece;
            form := regexp_replace(sql, token, '\1?', 'gi');
            -- Past a comment or a dollar quote, the pattern could take code for a string.
            is_plain := form ~* '^(insert|update|delete|merge|with|select|call|copy)\M' AND form !~ '\$|--|/\*';
            IF is_plain THEN
                constants := ARRAY(SELECT m[2] FROM regexp_matches(sql, token, 'gi') AS m WHERE m[2] IS NOT NULL);
            ELSE
                form := sql;
                constants := '{}';
            END IF;
        END IF;
        number := number + 1;
        scope := coalesce(item -> 'scope', scope);
        given := constants || ARRAY(
            SELECT coalesce('''' || coalesce(
                p ->> 'text', pgguard.approval_decode((p ->> 'type')::oid, decode(p ->> 'hex', 'hex'))) || '''', 'null')
            FROM jsonb_array_elements(item -> 'parameters') AS p
        );
        RETURN NEXT;
    END LOOP;
END $function$;

-- Equal for the same statements with any values, in lists of any length, run any number of times.
-- Null if the work cannot be read.
CREATE OR REPLACE FUNCTION pgguard.approval_shape(work text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT encode(sha256(convert_to(array_agg(outline ORDER BY first)::text, 'UTF8')), 'hex')
        FROM (
            SELECT CASE WHEN is_plain THEN regexp_replace(
                regexp_replace(form, '\?(?:::\w+)?(?:, ?\?(?:::\w+)?)*', '?', 'g'), '\(\?\)(?:, ?\(\?\))+', '(?)', 'g'
            ) ELSE form END AS outline, min(first) AS first
            FROM (SELECT form, is_plain, min(number) AS first FROM pgguard.approval_writes(work) GROUP BY 1, 2) AS forms
            GROUP BY 1
        ) AS outlines
    );
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

-- One spelling for a number or a UUID, which a client and the server may print differently.
CREATE OR REPLACE FUNCTION pgguard.approval_plain(value text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN length(value) = 36 AND value ~ '^[[:xdigit:]-]+$' THEN lower(replace(value, '-', ''))
    WHEN strpos(value, '.') > 0 AND value ~ '^-?[0-9]+\.[0-9]*$' THEN rtrim(rtrim(value, '0'), '.')
    ELSE value
END;

-- The value that an item of `given` stands for, or an array's elements.
CREATE OR REPLACE FUNCTION pgguard.approval_elements(given text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    value constant text := CASE WHEN starts_with(given, '''') THEN substr(left(given, -1), 2) ELSE given END;
BEGIN
    IF starts_with(value, '{') THEN
        BEGIN
            RETURN ARRAY(SELECT pgguard.approval_plain(unnest(value::text[])));
        EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
        END;
    END IF;
    RETURN ARRAY[pgguard.approval_plain(value)];
END $$;

-- Seconds since 1970, if the text is a time. Some programs keep their stamps in text columns.
CREATE OR REPLACE FUNCTION pgguard.approval_time(value text) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF value ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}[0-9:.Z +-]*$' THEN
        BEGIN
            RETURN extract(epoch FROM value::timestamptz);
        EXCEPTION WHEN data_exception THEN
        END;
    END IF;
    RETURN NULL;
END $$;

-- How work of a request's shape differs from the request's. `was` and `became` pair the values that
-- differ, but for times that have `moved` with the clock.
CREATE OR REPLACE FUNCTION pgguard.approval_text_differences(
    shown text, sent text, moved numrange, OUT is_aligned boolean, OUT is_plain boolean, OUT same_scope boolean,
    OUT same_role boolean, OUT same_copies boolean, OUT was text[], OUT became text[]
) LANGUAGE sql STABLE AS $$
    WITH old AS MATERIALIZED (
        SELECT * FROM pgguard.approval_writes(shown)
    ), new AS MATERIALIZED (
        SELECT * FROM pgguard.approval_writes(sent)
    ), writes AS (
        SELECT old.form IS NOT DISTINCT FROM new.form AS is_aligned, new.is_plain,
            old.scope = new.scope AS same_scope,
            old.scope -> 'role' IS NOT DISTINCT FROM new.scope -> 'role' AS same_role,
            old.copy IS NOT DISTINCT FROM new.copy AS same_copy, old.given AS old_given, new.given AS new_given
        FROM old FULL JOIN new USING (number)
    ), pairs AS (
        SELECT DISTINCT e.was, e.became
        FROM (
            SELECT unnest(old_given) AS was, unnest(new_given) AS became FROM writes
            WHERE is_aligned AND old_given <> new_given
        ) AS g, LATERAL (
            SELECT unnest(pgguard.approval_elements(g.was)) AS was, unnest(pgguard.approval_elements(g.became)) AS became
            WHERE g.was IS DISTINCT FROM g.became
        ) AS e
        -- 1.0 and '1' have one plain spelling, but need not mean the same.
        WHERE (e.was IS DISTINCT FROM e.became OR NOT starts_with(g.was, '''{'))
            AND (moved @> pgguard.approval_time(e.became) - pgguard.approval_time(e.was)) IS NOT TRUE
    )
    SELECT is_aligned, is_plain,
        CASE WHEN is_aligned THEN same_scope ELSE
            (SELECT array_agg(DISTINCT scope) FROM old) = (SELECT array_agg(DISTINCT scope) FROM new) END,
        same_role, same_copies, was, became
    FROM (
        SELECT bool_and(is_aligned) AS is_aligned, bool_and(is_plain) AS is_plain, bool_and(same_scope) AS same_scope,
            bool_and(same_role) AS same_role, bool_and(same_copy) AS same_copies
        FROM writes
    ) AS totals,
        (SELECT coalesce(array_agg(was), '{}') AS was, coalesce(array_agg(became), '{}') AS became FROM pairs) AS lists
$$;
