select id, credit from public.customers
