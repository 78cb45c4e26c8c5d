export const config = { transaction: false };

export const up = (knex) => knex.raw("CREATE INDEX CONCURRENTLY by_customer ON refunds (customer)");

export const down = (knex) => knex.raw("DROP INDEX CONCURRENTLY by_customer");
