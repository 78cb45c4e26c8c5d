// Who waits for whom. All of it is Postgres's own word, from pg_blocking_pids.

import { button, counted, element, line } from "./parts.js";

const MAX_NAMED = 5;
const BACKUPS = ["pg_dump", "pg_dumpall"];
const ORDER = { blocking: 0, blocked: 1 };

// The sessions, and among them the other backends that hold or wait. Each of those gains `lock`.
export function rowsOf({ sessions, lock_waits: servers }) {
  const bySession = new Map(sessions.map((session) => [session.session, { ...session }]));
  const others = [];
  for (const { server, cut, backends } of servers) {
    const byPid = new Map(backends.map((backend) => [backend.pid, backend]));
    for (const backend of backends) {
      const lock = { ...backend, server, cut, byPid };
      const row = bySession.get(backend.session);
      if (row) row.lock = lock;
      else others.push(otherRow(lock));
    }
  }
  const place = (row) => ORDER[row.lock?.concern] ?? 2;
  const blocks = (row) => row.lock?.blocks ?? 0;
  return [...bySession.values(), ...others]
    .sort((a, b) => place(a) - place(b) || blocks(b) - blocks(a));
}

function otherRow(lock) {
  return {
    lock,
    isOther: true,
    session: `${lock.server}/${lock.pid}`,
    agent: { user: lock.user, database: lock.database },
    application_name: nameOf(lock),
    backend_pid: lock.pid || null,
    server: lock.server,
    concern: lock.concern,
    running: lock.concern === "blocked",
    state_seconds: lock.waiting_seconds,
    transaction_age_seconds: lock.transaction_age_seconds ?? 0,
  };
}

function nameOf({ pid, user, application_name: name }) {
  if (pid === 0) return "a prepared transaction";
  return name || (user ? "" : "a process of Postgres");
}

function named(pids, byPid) {
  const names = pids.slice(0, MAX_NAMED).map((pid) =>
    `${nameOf(byPid.get(pid)) || "unnamed"}${pid ? ` (pid ${pid})` : ""}`);
  const more = pids.length > MAX_NAMED ? ` and ${pids.length - MAX_NAMED} more` : "";
  return names.join(", ") + more;
}

export function lockVerdict({ concern, blocks, blocked_by: blockers, cut, byPid }) {
  if (concern === "blocking") return `Blocks ${cut ? "at least " : ""}${counted(blocks, "session")}.`;
  return blockers?.length ? `Waits for ${named(blockers, byPid)}.` : "Waits for a lock.";
}

// The clipboard's newer interface is absent over plain HTTP.
function copy(code, control) {
  getSelection().selectAllChildren(code);
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  control.textContent = "Copied";
}

function whyNoCommand({ pid, user, application_name: name }) {
  if (pid === 0) return "Find it in pg_prepared_xacts. Its transaction manager must settle it.";
  if (!user) return "It is no client's connection. It may be autovacuum, or a standby's recovery.";
  if (!BACKUPS.includes(name)) return null;
  return "By its name it is a backup, which would fail if ended. What waits for it can run later.";
}

// Only for the head of a queue: ending one who waits would not free the lock.
export function howToEnd({ session, lock }) {
  if (lock?.concern !== "blocking") return null;
  const reason = whyNoCommand(lock);
  if (reason) return line("end quiet", reason);
  const code = element("code", "", `SELECT pg_terminate_backend(${lock.pid});`);
  const control = button(`copy-${session}`, "Copy", (node) => copy(code, node));
  const label = element("span", "quiet label", `To roll it back and end it, run this at ${lock.server}.`);
  return line("end", label, code, control);
}

// What keeps the table from showing every wait.
export function lockNotes({ lock_waits: servers, sessions }) {
  if (!servers.length) {
    return ["Lock waits are not shown. That needs --probe-dsn, and a server that takes its login."];
  }
  const unknown = new Set(sessions
    .filter((each) => each.state !== "closed" && each.blocked_by === null)
    .map((each) => each.server));
  const notes = servers.flatMap(({ server, error, cut }) => {
    if (error || cut) unknown.delete(server);
    if (error) return [`Lock waits at ${server} are not shown: ${error}`];
    return cut ? [`Only the longest lock waits at ${server} are shown.`] : [];
  });
  const why = "a pooler hides their pids, or pgguard has no login at that address";
  return [...notes, ...[...unknown].map((server) =>
    `Sessions at ${server} cannot be matched to lock waits: ${why}.`)];
}
