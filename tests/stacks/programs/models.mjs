// Sequelize. Arguments: the DSN, and "setup" or "use".
import { DataTypes, Sequelize } from "sequelize";

const [dsn, step] = process.argv.slice(2);
const sequelize = new Sequelize(dsn, { logging: false });
const Tag = sequelize.define("tag", { name: { type: DataTypes.TEXT, unique: true }, uses: DataTypes.INTEGER });
const failure = (work) => work.then(() => null, (error) => error.message);
const seen = {};

if (step === "setup") {
  await sequelize.sync();
} else {
  const find = () => Tag.findOrCreate({ where: { name: "it's; new" }, defaults: { uses: 0 } });
  seen.created = await Promise.all([find(), find()]).then(
    (found) => found.map(([, created]) => created).sort(),
    (error) => error.message,
  );
  await sequelize.transaction(async (transaction) => {
    await Tag.bulkCreate([{ name: "a" }, { name: "b" }], { transaction });
    await Tag.upsert({ name: "a", uses: 5 }, { transaction });
    await Tag.destroy({ where: { name: "b" }, transaction });
  });
  seen.loneWrite = await failure(Tag.create({ name: "alone" }));
}
await sequelize.close();
console.log(JSON.stringify(seen));
