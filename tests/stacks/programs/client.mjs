// Prisma Client, generated from schema.prisma. Argument: the DSN.
import { PrismaPg } from "@prisma/adapter-pg";
import generated from "./generated/index.js";

const prisma = new generated.PrismaClient({ adapter: new PrismaPg({ connectionString: process.argv[2] }) });
const failure = (work) => work.then(() => null, (error) => error.message);
const credit = (client, id, increment) => client.customers.update({ where: { id }, data: { credit: { increment } } });
const seen = {};

await prisma.$transaction([credit(prisma, 1, -3), credit(prisma, 2, 3)]);
seen.broken = await failure(
  prisma.$transaction(async (tx) => {
    await credit(tx, 1, -5);
    await tx.customers.create({ data: { email: "b@example.com" } });
  }),
);
await prisma.customers.create({ data: { email: "c@example.com", refunds: { create: [{ amount: 4 }] } } });
seen.loneWrite = await failure(credit(prisma, 1, 100));
seen.listOfOne = await failure(prisma.$transaction([credit(prisma, 1, 100)]));
await prisma.$transaction((tx) => credit(tx, 1, 100));
seen.loneCreate = await failure(prisma.customers.create({ data: { email: "d@example.com" } }));
await prisma.$executeRaw`/* pgguard key='bonus-1' */ UPDATE customers SET credit = credit + ${1} WHERE id = 2`;
const refunded = await prisma.customers.findMany({ where: { refunds: { some: {} } }, include: { refunds: true } });
seen.refunded = refunded.map((each) => [each.email, each.refunds[0].amount]);
await prisma.$disconnect();
console.log(JSON.stringify(seen));
