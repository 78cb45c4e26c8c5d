-- The bodies that speak of setval(), among the routines with the bare names in the argument.
SELECT string_agg(body, ' ')
FROM pg_proc, concat(prosrc, pg_get_function_sqlbody(oid)) AS body
WHERE proname = ANY (ARRAY(SELECT json_array_elements_text(:'argument')::name))
    AND pronamespace <> 'pg_catalog'::regnamespace AND body ILIKE '%setval%'
