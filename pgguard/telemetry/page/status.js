// Clients choose much of the text shown here, so it only ever enters the page as text nodes.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 5000;

const STATES = {
  active: ["good", "A request is running outside any transaction of the client's."],
  in_transaction: ["busy", "The client has a transaction open."],
  failed: ["bad", "The transaction has failed, and may still hold locks."],
  fenced: ["warn", "Rolled back. Writes are refused until the client ends the transaction."],
};
const RECOVERIES = {
  rolled_back: "The failed transaction was rolled back.",
  savepoint: "The failed read was undone, and its transaction goes on.",
  failed: "The rollback failed, so the connection was closed.",
};
const EVENTS = {
  refusal: ["refused", "warn"],
  observed_refusal: ["would refuse", "busy"],
  recovery: ["recovered", "good"],
};

const byId = (id) => document.getElementById(id);
let latest = null;
let paused = false;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const badge = (text, tone = "", title = "") =>
  Object.assign(element("span", `badge ${tone}`, text), { title });
const cell = (content, className = "") => element("td", className, content);
const count = (value, tone = "") =>
  cell(value.toLocaleString("en"), `number ${value ? tone : "quiet"}`);
const login = (agent) => `${agent.user}@${agent.database}`;
const application = (agent) =>
  agent.application_name ? cell(agent.application_name, "name") : cell("unnamed", "quiet");

function duration(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${Math.floor(seconds % 60)}s` : `${Math.floor(seconds)}s`;
}

// Measured on the proxy's clock, since the reader's may differ.
const since = (time) => duration(Math.max(0, Date.parse(latest.now) - Date.parse(time)) / 1000);

function showReadiness(text, tone, problems) {
  Object.assign(byId("readiness"), { textContent: text, className: `badge ${tone}` });
  document.title = `pgguard: ${text}`;
  byId("problems").replaceChildren(...problems.map((problem) => element("li", "", problem)));
}

function showTotals({ totals, sessions }) {
  const tiles = [
    ["Open sessions", totals.sessions],
    ["Stuck sessions", sessions.filter((session) => session.stuck).length, "warn"],
    ["Committed", totals.committed],
    ["Rolled back", totals.rolled_back],
    ["Refused", totals.refusals, "warn"],
    ["Would refuse", totals.observed_refusals, "busy"],
    ["Recoveries", totals.recoveries],
    ["Unknown outcomes", totals.unknown, "bad"],
  ];
  byId("totals").replaceChildren(
    ...tiles.map(([label, value, tone = ""]) =>
      element("div", "", element("dt", "", label),
        element("dd", value ? tone : "quiet", value.toLocaleString("en")))),
  );
}

function sessionRow(session) {
  const age = session.transaction_age_seconds;
  return element("tr", session.state === "closed" ? "closed" : "",
    cell(badge(session.state.replace("_", " "), ...(STATES[session.state] ?? []))),
    application(session.agent),
    cell(login(session.agent), "wraps"),
    cell(session.agent.address, "quiet"),
    cell(session.mode === "observe" ? `${session.profile} (observe)` : session.profile),
    cell(age ? duration(age) : "", `number ${session.stuck ? "warn" : ""}`),
    count(session.statements),
    count(session.refusals, "warn"),
    count(session.errors, "bad"),
    count(session.recoveries),
    count(session.rows_changed),
    cell(session.session, "code quiet"));
}

function eventRow(event) {
  const [text, tone] = event.name === "failed" ? ["not recovered", "bad"] : EVENTS[event.type];
  const when = cell(`${since(event.at)} ago`, "quiet");
  when.title = event.at;
  return element("tr", "", when,
    cell(badge(text, tone)),
    cell(event.name, "code"),
    application(event.agent),
    cell(login(event.agent), "wraps"),
    event.type === "recovery"
      ? cell(RECOVERIES[event.name], "quiet sql")
      : cell(event.sql ?? "", "code sql"),
    cell(event.session, "code quiet"));
}

function showRows(id, rows, whenEmpty) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const shown = rows.filter((row) => row.textContent.toLowerCase().includes(wanted));
  if (!shown.length) {
    const note = cell(rows.length ? "Nothing matches the filter." : whenEmpty, "quiet empty");
    note.colSpan = byId(id).previousElementSibling.rows[0].cells.length;
    shown.push(element("tr", "", note));
  }
  byId(id).replaceChildren(...shown);
}

function showTables() {
  if (!latest) return;
  showRows("sessions", latest.sessions.map(sessionRow), "No sessions in the last minute.");
  showRows("events", latest.events.map(eventRow), "None since this replica started.");
  const omitted = latest.sessions_omitted ? `; ${latest.sessions_omitted} more not shown` : "";
  byId("sessions-note").textContent = `troubled ones first; closed ones stay a minute${omitted}`;
}

function showPolicy({ policy_hash, policy_loaded_at, profiles }) {
  const textContent = `${policy_hash.slice(0, 12)}, loaded ${since(policy_loaded_at)} ago`;
  Object.assign(byId("policy-note"), { textContent, title: policy_hash });
  const topic = ([heading, sentences]) =>
    [element("dt", "", heading), element("dd", "", sentences.join(" "))];
  byId("profiles").replaceChildren(
    ...profiles.map((profile) =>
      element("article", "",
        element("h3", "", profile.name, " ",
          badge(profile.mode, profile.mode === "enforce" ? "good" : "busy")),
        element("dl", "", ...Object.entries(profile.description).flatMap(topic)))),
  );
}

async function refresh() {
  try {
    const reply = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    latest = await reply.json();
  } catch {
    const stale = latest ? ` What follows is as of ${latest.now}.` : "";
    showReadiness("no answer", "bad", [`This replica is not answering.${stale}`]);
    return;
  }
  if (!latest.ready) showReadiness("not ready", "bad", latest.problems);
  else if (latest.problems.length) showReadiness("needs attention", "warn", latest.problems);
  else showReadiness("ready", "good", []);
  byId("about").textContent = `version ${latest.pgguard}, up ${since(latest.started_at)}`;
  showTotals(latest);
  showTables();
  showPolicy(latest);
}

async function poll() {
  // Redrawing would clear a selection that the reader is about to copy.
  const selecting = getSelection().type === "Range" && document.activeElement === document.body;
  if (!latest || !(paused || selecting || document.hidden)) await refresh();
  setTimeout(poll, REFRESH_MS);
}

byId("filter").addEventListener("input", showTables);
byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
});
poll();
