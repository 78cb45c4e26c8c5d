export const up = (knex) =>
  knex.schema.createTable("refunds", (table) => {
    table.increments();
    table.integer("customer").references("customers.id");
    table.integer("amount");
  });

export const down = (knex) => knex.schema.dropTable("refunds");
