// graphile-worker. Arguments: the DSN, and "migrate", "work" or "again".
import { EventEmitter, once } from "node:events";
import { Logger, makeWorkerUtils, parseCrontab, run, runMigrations, runOnce } from "graphile-worker";

const [connectionString, step] = process.argv.slice(2);
const errors = [];
const logger = new Logger(() => (level, message) => level === "error" && errors.push(message.split("\n")[0]));
const options = { connectionString, logger, noHandleSignals: true };
const taskList = {
  reward: ({ id }, helpers) =>
    helpers.withPgClient(async (client) => {
      await client.query("BEGIN");
      await client.query("UPDATE customers SET credit = credit + 1 WHERE id = $1", [id]);
      await client.query("COMMIT");
    }),
  broken() {
    throw new Error("on purpose");
  },
  tick() {},
};

if (step === "migrate") {
  await runMigrations(options);
} else if (step === "work") {
  const events = new EventEmitter();
  const pending = new Set(["reward 1", "reward 2", "broken", "tick"]);
  events.on("job:complete", ({ job }) => {
    pending.delete([job.task_identifier, job.payload.id].join(" ").trim());
    if (!pending.size) events.emit("drained");
  });
  const drained = once(events, "drained");
  const parsedCronItems = parseCrontab("* * * * * tick ?fill=2m");
  const runner = await run({ ...options, taskList, events, parsedCronItems, concurrency: 2, pollInterval: 20 });
  await runner.addJob("reward", { id: 1 });
  await runner.addJob("reward", { id: 2 }, { queueName: "serial", jobKey: "second" });
  await runner.addJob("broken", {}, { maxAttempts: 1 });
  await Promise.race([drained, runner.promise]);
  await runner.stop();
} else {
  const utils = await makeWorkerUtils(options);
  for (let round = 0; round < 2; round++) {
    await utils.addJob("tick", {}).catch((error) => errors.push(error.message));
    await runOnce({ ...options, taskList });
  }
  await utils.release();
}
console.log(JSON.stringify(errors));
