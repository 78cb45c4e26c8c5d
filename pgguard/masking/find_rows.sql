
BEGIN
@require_table@
    RETURN QUERY SELECT @key@ FROM @table@ t WHERE @test@;
END
