"""A client's names as they appear in labels, logs and pages."""

from typing import Final

from pgguard.session.record.events import Login

MAX_NAME_LENGTH: Final = 63  # where Postgres cuts them too


def shown(name: str) -> str:
    return name[:MAX_NAME_LENGTH].encode(errors="replace").decode()


def agent(login: Login) -> dict[str, str]:
    return {
        "user": shown(login.user),
        "database": shown(login.database),
        "application_name": shown(login.application_name),
        "address": login.address,
    }
