"""What a webhook says of a request. An agent chooses its tables' names, so they stay text."""

import html
import json
import re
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


def body(login: Login, request: str, headline: str, console_url: str | None) -> bytes:
    link = None
    if console_url:
        link = f"{console_url}/requests/{request}?{urlencode({'database': login.database})}"
    asking = one_line(f"{login.user} on {login.database} asks: {headline}")[:MAX_SENTENCE_LENGTH]
    how = f"<{link}|Review {request}>" if link else f"Run: pgguard approvals show {request}"
    fields = {
        "type": "approval.requested",
        "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "id": request,
        "user": login.user,
        "database": login.database,
        "summary": headline,
        "url": link,
        # Slack shows the blocks. Its notifications, and other chats, show the text.
        "blocks": [
            _section(type="plain_text", text=f"{_escaped(asking)}.", emoji=False),
            _section(type="mrkdwn", text=how, verbatim=True),
        ],
        "text": f"{_escaped(_WORD.sub(_unlinked, asking))}. {how}",
        "parse": "none",
        "unfurl_links": False,
    }
    return json.dumps(fields).encode()


def _section(**text: str | bool) -> dict[str, object]:
    return {"type": "section", "text": text}


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _unlinked(word: re.Match[str]) -> str:
    """A chat makes a link of whatever looks like one, and has no escape that prevents it."""
    if _PLAIN.fullmatch(word[0]):
        return word[0]
    return _JOINT.sub(lambda joint: joint[0] + _ZERO_WIDTH_SPACE, word[0])
