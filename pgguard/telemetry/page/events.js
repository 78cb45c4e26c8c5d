import { Table, badge, counted, disclosure, duration, line, number, secondsSince } from "./parts.js";

const KINDS = {
  refusal: ["refused", "warn"],
  observed_refusal: ["would refuse", "busy"],
  recovery: ["recovered", "good"],
  rejected_login: ["login rejected", "bad"],
};
const EFFECTS = {
  rolled_back: "The failed transaction was rolled back.",
  savepoint: "The failed read was undone, and its transaction goes on.",
  failed: "The rollback failed, so the connection was closed.",
  authentication_failed: "Postgres did not accept the credentials.",
  bad_key: "The key in the DSN is unusable.",
  internal_error: "A bug in pgguard, which its log shows.",
  invalid_token: "Its token was refused. pgguard's log says why.",
  pinned_setting: "Its DSN sets a setting that the profile pins.",
  upstream_login_failed: "pgguard could not log in with its passfile. Its log says why.",
  login_timeout: "The login took too long.",
  no_profile: "No profile matches the user and database.",
  no_suitable_host: "No host met target_session_attrs.",
  passwordless: "Postgres would have asked for no password.",
  search_path: "Its search_path does not fit the one that the profile pins.",
  plaintext: "The client did not use TLS.",
  protocol_error: "The client did not speak the Postgres protocol.",
  refused_by_server: "Postgres refused it. Its own log says why.",
  replication: "Replication must go to Postgres directly.",
  too_many_sessions: "The replica is at --max-sessions.",
  upstream_unreachable: "Postgres could not be reached.",
};
const LOSSES = {
  ended_by_server: "Postgres ended them, as in a shutdown or by pg_terminate_backend.",
  upstream_lost: "The connection broke. No commit was on its way.",
  outcome_unknown: "A commit may have reached Postgres. The runbook says how to find out.",
  recovery_failed: "A rollback or cancel was not confirmed, so pgguard closed the connection.",
};

const identity = ({ agent, type, name }) => JSON.stringify([agent, type, name]);

// Each total with its latest examples: the first cause, and then the newest.
export function totalsOf({ event_totals: totals, event_groups: groups }) {
  const rows = new Map(totals.map((total) => [identity(total), { ...total, examples: [] }]));
  for (const group of groups) {
    rows.get(identity(group))?.examples[group.first_cause ? "unshift" : "push"](group);
  }
  return [...rows.values()];
}

const kind = (group) => (group.name === "failed" ? ["not recovered", "bad"] : KINDS[group.type]);
const login = ({ agent }) => (agent.user ? `${agent.user}@${agent.database}` : "");

function example(group) {
  const facts = [
    group.check && `Check: ${group.check}.`,
    group.rows_changed !== null && `It had changed ${counted(group.rows_changed, "row")}.`,
  ].filter(Boolean);
  return line("example",
    facts.length > 0 && line("verdict", facts.join(" ")),
    ...[...group.writes, group.sql].map((sql) => sql && line("code", sql)));
}

function story(total) {
  if (!total.type.endsWith("refusal")) return line("quiet", EFFECTS[total.name]);
  const [first, ...others] = total.examples.map(example);
  const label = counted(others.length, "other example");
  return [first, others.length > 0 && disclosure(`examples-${identity(total)}`, label, ...others)];
}

const TIMES = {
  title: "Times",
  className: "number for",
  key: (group) => group.count,
  cell: ({ count, first_at, last_at }) => {
    const span = secondsSince(first_at, { now: last_at });
    return [`${number(count)}×`, span >= 1 && line("quiet small", `in ${duration(span)}`)];
  },
};
const LAST = {
  title: "Last",
  className: "number age",
  key: (group) => Date.parse(group.last_at),
  cell: (group, status) => `${duration(secondsSince(group.last_at, status))} ago`,
};

const COLUMNS = [
  {
    title: "What",
    className: "state",
    key: (group) => kind(group)[0],
    cell: (group) => badge(...kind(group)),
  },
  {
    title: "Agent",
    className: "agent",
    key: (group) => `${group.agent.application_name} ${login(group)}`,
    cell: (group) => [
      line("name", group.agent.application_name || group.agent.address),
      line("quiet small", login(group)),
    ],
  },
  TIMES,
  LAST,
  {
    title: "Rule or reason",
    className: "rule",
    key: (total) => total.name,
    cell: (total) => [
      line("code name", total.name),
      total.examples[0]?.first_cause && total.type.endsWith("refusal") &&
        line("quiet small", "first cause"),
    ],
  },
  {
    title: "Statement or effect",
    className: "sql",
    key: (total) => total.examples[0]?.sql ?? "",
    cell: story,
  },
];

const words = (total) => [
  Object.values(total.agent), login(total), total.type, kind(total)[0], total.name,
  ...total.examples.map((group) => [group.session, group.sql, ...group.writes, group.check]),
];

export const eventTable = new Table("events", COLUMNS, words, "None since this replica started.");

const LOSS_COLUMNS = [
  {
    title: "What",
    className: "state",
    key: (loss) => loss.cause,
    cell: ({ cause }) => (cause === "outcome_unknown" ? badge("in doubt", "bad") : badge("lost")),
  },
  { title: "Server", className: "agent", key: (loss) => loss.server, cell: (loss) => line("name", loss.server) },
  TIMES,
  LAST,
  { title: "Cause", className: "rule", key: (loss) => loss.cause, cell: (loss) => line("code name", loss.cause) },
  {
    title: "Effect",
    className: "sql",
    key: (loss) => loss.cause,
    cell: (loss) => [line("", LOSSES[loss.cause]), line("quiet small", `Latest: ${loss.agents.join(", ")}`)],
  },
];

export const lossTable =
  new Table("lost", LOSS_COLUMNS, (loss) => ["lost", loss.server, loss.cause, loss.agents], "None.");
