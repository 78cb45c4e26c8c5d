-- Runs the probe in $1 under a search_path of its own, and puts the client's settings back.
-- $2 is the probe's argument, and $3 the name of a relation, which the client's path resolves.
--
-- query_to_xml() plans the probe only when it is reached, and runs it under this statement's
-- snapshot. The answer comes through a setting, since a column would need a server with libxml.
SELECT (ARRAY[
    pg_catalog.set_config('pgguard.search_path', pg_catalog.current_setting('search_path'), true),
    pg_catalog.set_config('pgguard.jit', pg_catalog.current_setting('jit'), true),
    pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true),
    pg_catalog.set_config('jit', 'off', true),
    pg_catalog.concat(pg_catalog.query_to_xml(probe, false, true, '')),
    pg_catalog.set_config('search_path', pg_catalog.current_setting('pgguard.search_path'), true),
    pg_catalog.set_config('jit', pg_catalog.current_setting('pgguard.jit'), true),
    pg_catalog.current_setting('pgguard.answer')
])[8]
FROM pg_catalog.format(
    $1::pg_catalog.text, $2::pg_catalog.text,
    pg_catalog.to_regclass($3::pg_catalog.text)::pg_catalog.oid
) AS probe
