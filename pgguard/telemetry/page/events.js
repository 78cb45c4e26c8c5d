import { Table, badge, counted, duration, line, number, secondsSince } from "./parts.js";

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
  login_timeout: "The login took too long.",
  no_profile: "No profile matches the user and database.",
  no_suitable_host: "No host met target_session_attrs.",
  passwordless: "Postgres would have asked for no password.",
  plaintext: "The client did not use TLS.",
  protocol_error: "The client did not speak the Postgres protocol.",
  refused_by_server: "Postgres refused it. Its own log says why.",
  replication: "Replication must go to Postgres directly.",
  too_many_sessions: "The replica is at --max-sessions.",
  upstream_unreachable: "Postgres could not be reached.",
};

const kind = (group) => (group.name === "failed" ? ["not recovered", "bad"] : KINDS[group.type]);
const login = ({ agent }) => (agent.user ? `${agent.user}@${agent.database}` : "");

function story(group) {
  if (!group.type.endsWith("refusal")) return line("quiet", EFFECTS[group.name]);
  const facts = [
    group.check && `Check: ${group.check}.`,
    group.rows_changed !== null && `It had changed ${counted(group.rows_changed, "row")}.`,
  ].filter(Boolean);
  return [
    facts.length > 0 && line("verdict", facts.join(" ")),
    ...[...group.writes, group.sql].map((sql) => sql && line("code", sql)),
  ];
}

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
  {
    title: "Times",
    className: "number for",
    key: (group) => group.count,
    cell: ({ count, first_at, last_at }) => {
      const span = secondsSince(first_at, { now: last_at });
      return [`${number(count)}×`, span >= 1 && line("quiet small", `in ${duration(span)}`)];
    },
  },
  {
    title: "Last",
    className: "number age",
    key: (group) => Date.parse(group.last_at),
    cell: (group, status) => `${duration(secondsSince(group.last_at, status))} ago`,
  },
  {
    title: "Rule or reason",
    className: "rule",
    key: (group) => group.name,
    cell: (group) => [
      line("code name", group.name),
      group.first_cause && group.type.endsWith("refusal") && line("quiet small", "first cause"),
    ],
  },
  { title: "Statement or effect", className: "sql", key: (group) => group.sql ?? "", cell: story },
];

const words = (group) => [
  Object.values(group.agent), login(group), group.session, group.type, kind(group)[0], group.name,
  group.sql, group.writes, group.check,
];

export const eventTable = new Table("events", COLUMNS, words, "None since this replica started.");
