// Knex. Arguments: the DSN, and "latest", "rollback" or "use".
import connect from "knex";

const [connection, step] = process.argv.slice(2);
const migrations = { directory: "knex_migrations", loadExtensions: [".mjs"] };
const knex = connect({ client: "pg", connection, migrations, searchPath: ["public"] });
let seen;

if (step === "use") {
  await knex.transaction(async (transaction) => {
    const [{ id }] = await transaction("customers").where({ credit: 10 }).forUpdate();
    await transaction("customers").where({ id }).decrement("credit", 3);
    await transaction.transaction((inner) => inner("refunds").insert({ customer: id, amount: 3 }));
  });
  seen = await knex("refunds").insert({ amount: 1 }).then(() => null, (error) => error.constraint);
} else {
  [, seen] = await knex.migrate[step]();
}
await knex.destroy();
console.log(JSON.stringify(seen));
