import { Table, badge, button, counted, duration, element, line, number } from "./parts.js";

const HOLDS = {
  writes: "uncommitted writes",
  locks: "locks",
  possible_writes: "a function's work, which may have written",
};
const MEANINGS = {
  failed: "Its transaction has failed, and may still hold locks.",
  fenced: "Rolled back. Writes are refused until the client ends the transaction.",
};
const opened = new Set();

export const isStuck = (session) =>
  session.stuck || session.concern === "blocking" || session.concern === "blocked";
const login = ({ agent }) => `${agent.user}@${agent.database}`;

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

function verdict(session, status) {
  const holding = session.holds && `${session.running ? "Has" : "Sits on"} ${HOLDS[session.holds]}.`;
  if (session.concern === "blocking") {
    const what = holding || (session.running ? "Runs a long statement." : "Sits in a transaction.");
    return `${what} Likely blocks ${counted(session.likely_blocks, "session")}.`;
  }
  if (session.concern === "blocked") {
    const blocker = status.sessions.find((other) => other.session === session.likely_blocked_by);
    const name = blocker?.application_name || "a session";
    const pid = blocker?.backend_pid ? ` (pid ${blocker.backend_pid})` : "";
    return `Waits on this statement, likely behind ${name}${pid}.`;
  }
  if (session.concern === "waiting") return "Waits on this statement. No blocker is in sight here.";
  return MEANINGS[session.state] ?? holding;
}

// The clipboard's newer interface is absent over plain HTTP.
function copy(code, control) {
  getSelection().selectAllChildren(code);
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  control.textContent = "Copied";
}

function howToEnd(session, status) {
  if (session.state === "closed") return null;
  const link = status.console_url &&
    Object.assign(element("a", "", "Console"), { href: `${status.console_url}/sessions` });
  if (!session.backend_pid) return line("end quiet", "A pooler hides its backend's pid.", link);
  const code = element("code", "", `SELECT pg_terminate_backend(${session.backend_pid});`);
  const control = button(`copy-${session.session}`, "Copy", (node) => copy(code, node));
  const label = element("span", "quiet label", `To end it, run this at ${session.server}. `, link);
  return line("end", label, code, control);
}

function more(session, extra) {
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
  const summary = Object.assign(element("summary", "", "more"), { id: `more-${session.session}` });
  const body = line("quiet", `${facts.filter(Boolean).join(", ")}.`);
  const details = element("details", "", summary, body, extra);
  details.open = opened.has(session.session);
  summary.addEventListener("click", () => opened[details.open ? "delete" : "add"](session.session));
  return details;
}

function doing(session, status) {
  const { last_statement: statement, last_write: write, concern } = session;
  const isCulprit = concern === "blocking" || concern === "holding";
  const end = howToEnd(session, status);
  const said = verdict(session, status);
  return [
    said && line(concern === "blocking" ? "verdict bad" : "verdict", said),
    write && write !== statement && line("code", write),
    element("span", statement ? "code" : "quiet", statement ?? "Nothing sent yet."),
    more(session, !isCulprit && end),
    isCulprit && end,
  ];
}

const tally = (title, name, tone) => ({
  title,
  className: "number wide",
  key: (session) => session[name],
  cell: (session) => element("span", session[name] ? tone : "quiet", number(session[name])),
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
    key: (session) => session.state_seconds,
    cell: (session) => [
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
    title: "Last statement",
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
  session.state !== "closed" && (session.running ? "running" : "idle"), HOLDS[session.holds],
  session.rules, session.last_statement, session.last_write,
];

export const sessionTable = new Table("sessions", COLUMNS, words, "No sessions in the last minute.",
  (session) => (session.state === "closed" ? "closed" : session.concern ?? ""));
