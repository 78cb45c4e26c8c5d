"""Sessions: who blocks whom, and the stop switch."""

from collections import defaultdict
from typing import Final

from aiohttp import web

from pgguard.approvals import agents, subjects
from pgguard.approvals.agents import Session
from pgguard.console.logins import APPLICATION
from pgguard.console.rendering import count
from pgguard.console.visit import Visit, redirect


def listing(visit: Visit) -> web.Response:
    mine = (visit.login.user, APPLICATION)
    found = [s for s in agents.sessions(visit.connection) if (s.login, s.application) != mine]
    blocks = _blocks(found)
    roles: dict[str, list[Session]] = defaultdict(list)
    for session in sorted(
        found, key=lambda s: (not blocks[s.pid], not s.blocked_by, s.state == "idle")
    ):
        roles[session.login].append(session)
    return visit.page(
        "sessions.html",
        roles=roles,
        blocks=blocks,
        by_pid={each.pid: each for each in found},
        resting={each.pid for each in found if each.state == "idle" and not blocks[each.pid]},
        paused=agents.paused(visit.connection),
        paused_subjects=subjects.paused(visit.connection),
        history=agents.history(visit.connection),
    )


def _blocks(sessions: list[Session]) -> dict[int, list[Session]]:
    blocks: dict[int, list[Session]] = defaultdict(list)
    for session in sessions:
        for pid in set(session.blocked_by):
            blocks[pid].append(session)
    return blocks


def confirm_kill(visit: Visit) -> web.Response:
    chosen = (visit.get("role"), _pid(visit))
    for session in agents.sessions(visit.connection):
        if (session.login, session.pid) == chosen:
            return visit.page("kill.html", session=session)
    visit.tell("That session has already ended.")
    return redirect("/sessions")


def kill(visit: Visit) -> web.Response:
    role, pid = visit.fields.get("role", ""), _pid(visit)
    with visit.trying("The session was not ended"):
        agents.kill(visit.connection, role, pid, visit.get("note"))
        visit.tell(f"Ended session {pid}. {role} can connect again.")
    return redirect("/sessions")


def _pid(visit: Visit) -> int:
    return int(visit.fields["pid"])


def confirm_pause(visit: Visit) -> web.Response:
    role = visit.fields.get("role", "")
    sessions = [each for each in agents.sessions(visit.connection) if each.login == role]
    return visit.page("pause.html", role=role, sessions=sessions)


def pause(visit: Visit) -> web.Response:
    role = visit.fields.get("role", "")
    with visit.trying("The pause did not go through"):
        ended = agents.pause(visit.connection, role, visit.get("note"))
        visit.tell(f"Paused {role}, and ended {count(ended, 'session')}.")
    return redirect("/sessions")


def resume(visit: Visit) -> web.Response:
    if subject := visit.get("subject"):
        with visit.trying("The subject was not resumed"):
            subjects.resume(visit.connection, subject)
            visit.tell(f"The subject {subject} can work again.")
        return redirect("/sessions")
    role = visit.fields.get("role", "")
    with visit.trying("The role was not resumed"):
        agents.resume(visit.connection, role)
        visit.tell(f"{role} can log in again.")
    return redirect("/sessions")


ROUTES: Final = [
    ("GET", "/sessions", listing),
    ("GET", "/sessions/{pid:[0-9]{1,9}}/kill", confirm_kill),
    ("POST", "/sessions/{pid:[0-9]{1,9}}/kill", kill),
    ("GET", "/sessions/pause", confirm_pause),
    ("POST", "/sessions/pause", pause),
    ("GET", "/sessions/resume", lambda _: redirect("/sessions")),  # after signing in again
    ("POST", "/sessions/resume", resume),
]
