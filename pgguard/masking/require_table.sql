    IF $1 <> @table@::regclass THEN
        RAISE feature_not_supported USING CONSTRAINT = 'masked_table_changed',
            MESSAGE = 'the statement was masked for another table of this name';
    END IF;
