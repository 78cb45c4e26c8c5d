-- An agent can store a request by itself, so those who show one rely on this shape alone.
CREATE OR REPLACE FUNCTION pgguard.check_losses(losses jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(losses) IS DISTINCT FROM 'array' OR jsonb_array_length(losses) <> jsonb_array_length(
        jsonb_path_query_array(losses, 'strict $[*] ? (
            @.what.type() == "string" && (@.unit == "rows" || @.unit == "values") && @.exact.type() == "boolean"
            && (@.count == null || @.count >= 0 && @.count < 1e18 && @.count == @.count.floor())
            && (@.back_by == null && @.why_not.type() == "string"
                || @.why_not == null && (@.back_by == "undo" || @.back_by == "restore")))', '{}', true))
    THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'pgguard: losses must be a JSON list of what is destroyed, each with its count';
    END IF;
END $$;
