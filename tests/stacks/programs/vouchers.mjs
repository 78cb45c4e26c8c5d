// A bulk job of Prisma Client's, which makes new keys and stamps on each run. Argument: the DSN.
import { PrismaPg } from "@prisma/adapter-pg";
import generated from "./generated/index.js";

const prisma = new generated.PrismaClient({ adapter: new PrismaPg({ connectionString: process.argv[2] }) });
const job = prisma.$transaction(
  async (tx) => {
    const { id } = await tx.campaigns.create({ data: { name: "Spring" } });
    await tx.vouchers.createMany({ data: Array.from({ length: 1500 }, (_, n) => ({ campaign: id, amount: n % 7 })) });
  },
  { timeout: 60_000 },
);
console.log(JSON.stringify(await job.then(() => "committed", (error) => error.cause?.message ?? error.message)));
await prisma.$disconnect();
