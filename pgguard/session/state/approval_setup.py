"""What sessions need to know of how their proxy deals with requests for approval."""

from collections.abc import Callable

# From a request and its database to its page in the console, if there is a console.
Linker = Callable[[str, str], str | None]


class ApprovalSetup:
    def __init__(self, link: Linker | None = None) -> None:
        self._link = link
        self._applied_logins: frozenset[tuple[str, str]] = frozenset()

    def apply_for(self, logins: frozenset[tuple[str, str]]) -> None:
        """Each is a role and a database, for which the proxy's own login works."""
        self._applied_logins = logins

    def applies_for(self, user: str, database: str) -> bool:
        return (user, database) in self._applied_logins

    def link(self, request: str, database: str) -> str | None:
        return None if self._link is None else self._link(request, database)
