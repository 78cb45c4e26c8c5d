"""What a page is given, and what it may answer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import psycopg
from aiohttp import web

from pgguard.approvals import requests
from pgguard.approvals.text import explain
from pgguard.console.logins import SignIn
from pgguard.console.rendering import render
from pgguard.schema.admin import LedgerError
from pgguard.undo.model import UndoError

FAILURES: Final = (psycopg.Error, LedgerError, UndoError)


@dataclass(frozen=True)
class Visit:
    login: SignIn
    root: str  # goes ahead of each link
    path: str
    fields: Mapping[str, str]  # from the path, the query and the form
    live: bool  # the page is refreshing itself, and needs only its parts that can change

    @property
    def connection(self) -> psycopg.Connection[Any]:
        return self.login.connection

    def get(self, name: str) -> str | None:
        return self.fields.get(name) or None

    def page(self, template: str, status: int = 200, **values: object) -> web.Response:
        notice = None
        if not self.live:
            notice, self.login.notice = self.login.notice, None
        waiting = requests.count_waiting(self.connection)
        return render(
            self.root, template, status, visit=self, notice=notice, waiting=waiting, **values
        )

    def missing(self, title: str, advice: str) -> web.Response:
        return self.page("problem.html", 404, title=title, advice=advice)

    def tell(self, text: str, tone: str = "good") -> None:
        self.login.notice = (tone, text)

    @contextmanager
    def trying(self, failure: str) -> Iterator[None]:
        """Turns a refusal into a notice on the next page."""
        try:
            yield
        except FAILURES as error:
            if self.connection.closed:
                raise
            self.tell(f"{failure}: {explain(error).removesuffix('.')}.", "bad")


Page = Callable[[Visit], web.Response]


def redirect(location: str) -> web.Response:
    """`protect` puts the root ahead of a path of the console's own."""
    return web.Response(status=303, headers={"Location": location})
