
BEGIN
    -- As text, because json has no equality. Drivers differ in the spaces that they put in it.
    IF replace(given::text, ' ', '') IS DISTINCT FROM replace(own::text, ' ', '') THEN
        RAISE insufficient_privilege USING CONSTRAINT = 'masked_column', MESSAGE = format(
            'The column %s is masked, so it cannot be changed or set to NULL.', label);
    END IF;
    RETURN true;
END
