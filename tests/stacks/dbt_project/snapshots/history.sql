{% snapshot history %}
{{ config(unique_key="id", strategy="check", check_cols=["credit"]) }}
select id, credit from public.customers
{% endsnapshot %}
