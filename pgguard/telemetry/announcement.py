"""What a webhook says of a request. An agent chooses its tables' names, so they stay text."""

import html
import json
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final
from urllib.parse import urlencode

from pgguard.approvals.text import one_line
from pgguard.session.record.events import Login

MAX_SENTENCE_LENGTH: Final = 500  # escaped, it still fits the 3,000 of a Slack block
_ZERO_WIDTH_SPACE: Final = "\u200b"
_WORD: Final = re.compile(r'(?:"[^"]*"?|[^\s"])+')  # a quoted name is one, spaces and all
_PLAIN: Final = re.compile(r"\w+(\.\w+)?[,:]?")  # at most SCHEMA.TABLE
_JOINT: Final = re.compile(r"[.:@#*~`\]]")  # of a URL, an address, a mention or markup


@dataclass(frozen=True)
class Ending:
    """How a try at applying a request ended. It holds no value from the database."""

    user: str
    database: str
    request: str
    headline: str | None
    receipt: str | None  # None if it failed
    cause: str  # a rule or a SQLSTATE

    def message_id(self) -> str:
        """Work commits once, but can fail many times."""
        return f"{self.request}_{'applied' if self.receipt else 'failed_' + secrets.token_hex(4)}"


def link_to(console_url: str | None, request: str, database: str) -> str | None:
    if not console_url:
        return None
    return f"{console_url}/requests/{request}?{urlencode({'database': database})}"


def ending_body(ending: Ending, console_url: str | None) -> bytes:
    request = ending.request
    link = link_to(console_url, request, ending.database)
    result = "was applied" if ending.receipt else f"failed ({ending.cause}), and kept nothing"
    sentence = f"Approved work of {ending.user} on {ending.database} {result}"
    fields = {
        "type": "approval.applied" if ending.receipt else "approval.failed",
        "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "id": request,
        "user": ending.user,
        "database": ending.database,
        "summary": ending.headline,
        "url": link,
        "receipt_id": ending.receipt,
        "cause": ending.cause or None,
    }
    sentence += f": {ending.headline}" if ending.headline else ""
    how = f"<{link}|See {request}>" if link else f"Run: pgguard approvals show {request}"
    return json.dumps(fields | _for_chat(sentence, how)).encode()


def body(login: Login, request: str, headline: str, console_url: str | None) -> bytes:
    link = link_to(console_url, request, login.database)
    asking = f"{login.user} on {login.database} asks: {headline}"
    how = f"<{link}|Review {request}>" if link else f"Run: pgguard approvals show {request}"
    fields = {
        "type": "approval.requested",
        "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "id": request,
        "user": login.user,
        "database": login.database,
        "summary": headline,
        "url": link,
    }
    return json.dumps(fields | _for_chat(asking, how)).encode()


def _for_chat(sentence: str, how: str) -> dict[str, object]:
    """Slack shows the blocks. Its notifications, and other chats, show the text."""
    sentence = one_line(sentence)[:MAX_SENTENCE_LENGTH]
    return {
        "blocks": [
            _section(type="plain_text", text=f"{_escaped(sentence)}.", emoji=False),
            _section(type="mrkdwn", text=how, verbatim=True),
        ],
        "text": f"{_escaped(_WORD.sub(_unlinked, sentence))}. {how}",
        "parse": "none",
        "unfurl_links": False,
    }


def _section(**text: str | bool) -> dict[str, object]:
    return {"type": "section", "text": text}


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _unlinked(word: re.Match[str]) -> str:
    """A chat makes a link of whatever looks like one, and has no escape that prevents it."""
    if _PLAIN.fullmatch(word[0]):
        return word[0]
    return _JOINT.sub(lambda joint: joint[0] + _ZERO_WIDTH_SPACE, word[0])
