import { howToEnd, lockVerdict } from "./locks.js";
import { Table, badge, counted, disclosure, duration, element, line, number } from "./parts.js";

const WRITES_IN_VIEW = 10;
const HOLDS = {
  writes: "uncommitted writes",
  locks: "locks",
  possible_writes: "a function's work, which may have written",
};
const MEANINGS = {
  failed: "Its transaction has failed, and may still hold locks.",
  fenced: "Rolled back. Writes are refused until the client ends the transaction.",
};

export const isStuck = (session) => Boolean(session.stuck || session.lock);
const login = ({ agent }) => (agent.user ? `${agent.user}@${agent.database}` : "");

function state(session) {
  const { concern, running } = session;
  if (concern === "blocking") return ["blocking", "bad"];
  if (concern === "blocked") return ["blocked", "warn"];
  if (session.state === "closed") return ["closed", ""];
  if (running) return ["running", concern ? "warn" : "good"];
  if (session.state === "failed") return ["failed", "bad"];
  if (session.state === "fenced") return ["fenced", "warn"];
  if (session.state === "idle") return ["idle", ""];
  return ["idle in transaction", concern ? "warn" : "busy"];
}

function verdict(session) {
  const holding = session.holds && `${session.running ? "Has" : "Sits on"} ${HOLDS[session.holds]}.`;
  if (session.lock) return [holding, lockVerdict(session.lock)].filter(Boolean).join(" ");
  if (session.concern === "waiting") return "Its statement is still running.";
  return MEANINGS[session.state] ?? holding;
}

function writes(session) {
  const lines = session.writes.map(({ sql, count, rows }) => {
    const facts = [count > 1 && `${number(count)}×`, rows !== null && counted(rows, "row")];
    return line("write", element("span", "code", sql), " ",
      element("span", "quiet small", facts.filter(Boolean).join(", ")));
  });
  const rest = lines.splice(WRITES_IN_VIEW);
  const omitted = session.writes_omitted;
  return [
    ...lines,
    rest.length > 0 && disclosure(`writes-${session.session}`, `${rest.length} more`, ...rest),
    omitted > 0 && line("quiet small", `${counted(omitted, "write")} not listed.`),
  ];
}

function more(session, status) {
  const facts = [
    `Session ${session.session} from ${session.agent.address}`,
    session.backend_pid && `pid ${session.backend_pid}`,
    session.application_name !== session.agent.application_name &&
      `logged in as ${session.agent.application_name || "unnamed"}`,
    `profile ${session.profile}${session.mode === "observe" ? " (observe)" : ""}`,
    counted(session.statements, "statement"),
    `${counted(session.refusals, "refusal")} ${session.rules.join(" ")}`.trim(),
    counted(session.errors, "error"),
    `${number(session.recoveries)} recovered`,
    `${counted(session.rows_changed, "row")} changed`,
  ];
  const link = status.console_url && session.state !== "closed" &&
    Object.assign(element("a", "", "Console"),
      { id: `console-${session.session}`, href: `${status.console_url}/sessions` });
  const body = line("quiet", `${facts.filter(Boolean).join(", ")}.`);
  const details = disclosure(`more-${session.session}`, "more", body);
  return line("more", link, details);
}

function doing(session, status) {
  const said = verdict(session);
  const first = said && line(session.concern === "blocking" ? "verdict bad" : "verdict", said);
  if (session.isOther) {
    const state = session.lock.state ? ` Postgres shows it as ${session.lock.state}.` : "";
    const note = `Not matched to a session of this replica, so its statements are unknown.${state}`;
    return [first, session.lock.user && line("quiet small", note), howToEnd(session)];
  }
  const { last_statement: statement, last_write: held } = session;
  const isListed = (sql) => session.writes.some((write) => write.sql === sql);
  const isLast = !session.running && session.writes.at(-1)?.sql === statement;
  return [
    more(session, status),
    first,
    ...writes(session),
    held && held !== statement && !isListed(held) && line("code", held),
    !isLast && line(statement ? "code" : "quiet", statement ?? "Nothing sent yet."),
    howToEnd(session),
  ];
}

const tally = (title, name, tone) => ({
  title,
  className: "number wide",
  key: (session) => session[name] ?? 0,
  cell: (session) =>
    !session.isOther && element("span", session[name] ? tone : "quiet", number(session[name])),
});

const COLUMNS = [
  {
    title: "State",
    className: "state",
    key: (session) => state(session)[0],
    cell: (session) => badge(...state(session)),
  },
  {
    title: "Agent",
    className: "agent",
    key: (session) => `${session.application_name} ${login(session)}`,
    cell: (session) => [
      line(session.application_name ? "name" : "quiet", session.application_name || "unnamed"),
      line("quiet small", login(session)),
    ],
  },
  {
    title: "For",
    className: "number for",
    key: (session) => session.state_seconds ?? 0,
    cell: (session) => session.state_seconds !== null && [
      duration(session.state_seconds),
      session.state !== "closed" && line("quiet small", session.running ? "running" : "idle"),
    ],
  },
  {
    title: "Transaction",
    className: "number age",
    key: (session) => session.transaction_age_seconds,
    cell: ({ transaction_age_seconds: age, stuck }) =>
      age > 0 && element("span", stuck ? "warn" : "", duration(age)),
  },
  {
    title: "Writes and last statement",
    className: "sql",
    key: (session) => session.last_statement ?? "",
    cell: doing,
  },
  {
    title: "Pid",
    className: "number wide",
    key: (session) => session.backend_pid ?? 0,
    cell: (session) => `${session.backend_pid ?? ""}`,
  },
  tally("Refusals", "refusals", "warn"),
  tally("Errors", "errors", "bad"),
  tally("Rows", "rows_changed", ""),
];

const words = (session) => [
  Object.values(session.agent), login(session), session.application_name, session.session,
  session.backend_pid, session.server, session.profile, session.mode,
  session.state, state(session)[0], session.concern, isStuck(session) && "stuck",
  session.state !== "closed" && !session.isOther && (session.running ? "running" : "idle"),
  HOLDS[session.holds], session.rules, session.last_statement, session.last_write,
  session.writes?.map((write) => write.sql),
];

export const sessionTable = new Table("sessions", COLUMNS, words, "No sessions in the last minute.",
  (session) => (session.state === "closed" ? "closed" : session.concern ?? ""));
