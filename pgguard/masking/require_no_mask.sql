
BEGIN
    IF replace(given::text, ' ', '') = replace(fixed::text, ' ', '') OR given::text ~ @token@ THEN
        RAISE insufficient_privilege USING CONSTRAINT = 'masked_column', MESSAGE = format(
            'The value for %s is a mask, and a mask is never stored. Give a real value.', label);
    END IF;
    RETURN given;
END
