
DECLARE
    mask text;
BEGIN
@require_table@
    mask := (SELECT coalesce(@mask@, 'null') FROM @source@ WHERE @row@);
    IF mask IS NULL AND @must_exist@ THEN
        RAISE insufficient_privilege USING CONSTRAINT = 'masked_column', MESSAGE = format(
            'A row of %s cannot be masked, because its row policies hide it from %s.', @table@, current_user);
    END IF;
    RETURN nullif(mask, 'null');
END
