{{ config(materialized="table", indexes=[{"columns": ["id"]}]) }}
select id, max(least_credit) as tier
from {{ ref("balances") }} join {{ ref("tiers") }} on credit >= least_credit
group by id
