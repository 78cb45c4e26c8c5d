// The header is always live. What is below it stands still when asked to, and says how old it is.

import { eventTable, lossTable, totalsOf } from "./events.js";
import { lockNotes, rowsOf } from "./locks.js";
import { badge, byId, duration, element, number, secondsSince } from "./parts.js";
import { isStuck, sessionTable } from "./sessions.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 5000;
const OVERDUE_MS = 2 * REFRESH_MS + TIMEOUT_MS; // such as after the computer has slept
const HOST_TONES = { primary: "good", up: "good", standby: "busy", down: "bad" };

let latest = null; // each is {status, at}
let drawn = null;
let answering = true;
let paused = false;
let pressing = false;

// Writing the same text again would clear a selection of it.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function health() {
  if (!answering) {
    const stale = drawn ? ` What follows is as of ${new Date(drawn.at).toLocaleString()}.` : "";
    return ["no answer", "bad", [`This replica is not answering.${stale}`]];
  }
  if (!latest || Date.now() - latest.at > OVERDUE_MS) return ["checking", "", []];
  const { ready, problems } = latest.status;
  if (!ready) return ["not ready", "bad", problems];
  return problems.length ? ["needs attention", "warn", problems] : ["ready", "good", []];
}

function whyFrozen() {
  if (paused) return "paused";
  const selection = getSelection();
  const main = document.querySelector("main");
  return !selection.isCollapsed && selection.containsNode(main, true) ? "text selected" : "";
}

function showHeader() {
  const [text, tone, problems] = health();
  setText(byId("readiness"), text);
  byId("readiness").className = `badge ${tone}`;
  document.title = `pgguard: ${text}`;
  if (byId("problems").textContent !== problems.join("")) {
    byId("problems").replaceChildren(...problems.map((problem) => element("li", "", problem)));
  }
  if (!drawn) return;
  const age = Date.now() - drawn.at;
  const frozen = whyFrozen();
  const isOld = Boolean(frozen) || !answering || age > OVERDUE_MS;
  setText(byId("age"), `${frozen ? `${frozen}: tables` : "tables"} ${duration(age / 1000)} old`);
  byId("age").className = isOld ? "warn name" : "quiet";
  document.body.classList.toggle("old", isOld);
}

function showTotals({ totals }, rows) {
  const tiles = [
    ["Open sessions", totals.sessions],
    ["Stuck", rows.filter(isStuck).length, "warn"],
    ["Committed", totals.committed],
    ["Rolled back", totals.rolled_back],
    ["Refused", totals.refusals, "warn"],
    ["Would refuse", totals.observed_refusals, "busy"],
    ["Rejected logins", totals.rejected_logins, "warn"],
    ["Lost connections", totals.lost_connections, "warn"],
    ["Unknown outcomes", totals.unknown, "bad"],
  ];
  byId("totals").replaceChildren(
    ...tiles.map(([label, value, tone = ""]) =>
      element("div", "card", element("dt", "", label),
        element("dd", value ? tone : "quiet", number(value)))),
  );
}

function showHosts({ upstreams }) {
  const entry = ({ host, state, cause }) =>
    element("li", "", badge(state, HOST_TONES[state]), element("span", "code", host), cause);
  byId("hosts").replaceChildren(...upstreams.flatMap(({ hosts }) => hosts.map(entry)));
}

function showPolicy(status) {
  const loaded = duration(secondsSince(status.policy_loaded_at, status));
  setText(byId("policy-note"), `${status.policy_hash.slice(0, 12)}, loaded ${loaded} ago`);
  const topic = ([heading, sentences]) =>
    [element("dt", "", heading), element("dd", "", sentences.join(" "))];
  byId("profiles").replaceChildren(
    ...status.profiles.map((profile) =>
      element("article", "card",
        element("h3", "", profile.name, " ",
          badge(profile.mode, profile.mode === "enforce" ? "good" : "busy")),
        element("dl", "", ...Object.entries(profile.description).flatMap(topic)))),
  );
}

function showBody(status) {
  const rows = rowsOf(status);
  showTotals(status, rows);
  sessionTable.show(rows, status);
  setText(byId("lock-notes"), lockNotes(status).join("\n"));
  eventTable.show(totalsOf(status), status);
  lossTable.show(status.lost_connections, status);
  byId("lost-section").hidden = !status.lost_connections.length;
  showHosts(status);
  showPolicy(status);
  const omitted = status.sessions_omitted ? `; ${status.sessions_omitted} more not shown` : "";
  setText(byId("sessions-note"), `most urgent first${omitted}`);
  const up = duration(secondsSince(status.started_at, status));
  setText(byId("about"), `version ${status.pgguard}, up ${up}`);
  Object.assign(byId("console"), { hidden: !status.console_url, href: status.console_url ?? "" });
}

function show() {
  // Redrawing under a finger would swallow its click.
  if (latest !== drawn && !(drawn && (whyFrozen() || pressing))) {
    drawn = latest;
    showBody(drawn.status);
  }
  showHeader();
}

async function poll() {
  try {
    const reply = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok) throw new Error("something in between has answered for it");
    latest = { status: await reply.json(), at: Date.now() };
    answering = true;
  } catch {
    answering = false;
  }
  setTimeout(poll, REFRESH_MS);
  show();
}

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  show();
});
for (const name of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(name, () => (pressing = name === "pointerdown"));
}
document.addEventListener("visibilitychange", showHeader);
setInterval(show, 1000);
poll();
