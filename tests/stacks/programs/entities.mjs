// TypeORM. Arguments: the DSN, and "migrate", "use" or "restart".
import { DataSource, EntitySchema } from "typeorm";

const [url, step] = process.argv.slice(2);
const Ticket = new EntitySchema({
  name: "tickets",
  columns: {
    id: { type: "uuid", primary: true, generated: "uuid" },
    title: { type: "text", unique: true },
    open: { type: "boolean", default: true },
  },
});
class Indexed1700000000000 {
  up = (runner) => runner.query("CREATE INDEX open_tickets ON tickets (open)");
  down = (runner) => runner.query("DROP INDEX open_tickets");
}
const start = (options) =>
  new DataSource({ type: "postgres", url, entities: [Ticket], uuidExtension: "pgcrypto", ...options }).initialize();
const failure = (work) => work.then(() => null, (error) => error.message);
const seen = {};

if (step === "migrate") {
  const source = await start({ synchronize: true, migrations: [Indexed1700000000000] });
  seen.ran = (await source.runMigrations()).map((each) => each.name);
  await source.destroy();
} else if (step === "use") {
  const source = await start({ installExtensions: false });
  const tickets = source.getRepository(Ticket);
  const [first] = await tickets.save([{ title: "a" }, { title: "b" }]);
  await tickets.save({ ...first, open: false });
  await source.transaction(async (manager) => {
    await manager.upsert(Ticket, { title: "c" }, ["title"]);
    await manager.delete(Ticket, { title: "b" });
    seen.nested = await failure(manager.transaction((inner) => inner.insert(Ticket, { title: "a" })));
  });
  seen.loneWrite = await failure(tickets.insert({ title: "alone" }));
  await source.destroy();
} else {
  seen.counts = [];
  for (let round = 0; round < 7; round++) {
    const source = await start({});
    seen.counts.push(await source.getRepository(Ticket).count());
    await source.destroy();
  }
}
console.log(JSON.stringify(seen));
