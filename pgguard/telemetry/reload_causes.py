"""Why a reload failed, fit for a page with no login. A check's SQL or a URL may hold a secret."""

import re
from typing import Final

MAX_LENGTH: Final = 10_000
_ABOUT_SECRETS: Final = re.compile(r"(:\d+)?: profile(\[\d+\])?(:|\.check|\.upstream)")
# The parser quotes a token as it stands, with any quotes and line ends that it holds.
_TOKEN: Final = re.compile(r'(?<=at or near )(?!"[A-Za-z_,;()]+"\Z).*', re.DOTALL)
# As repr() writes a string, which may then have been cut short.
_STRING: Final = re.compile(r"""(?<!\w)(['"])((?:\\.|(?!\1).)*)(?:\1|$)""")
_NAME: Final = re.compile(r"[\w.*?,;()-]*")


def without_secrets(message: str, policy_file: str) -> str:
    """`message` has an entry for each mistake in the policy, which begins with the file's name."""
    entries = re.split(f"\n(?={re.escape(policy_file)}:)", message)
    text = "\n".join(
        _unquoted(entry) if _ABOUT_SECRETS.match(entry.removeprefix(policy_file)) else entry
        for entry in entries
    )
    return text if len(text) <= MAX_LENGTH else f"{text[:MAX_LENGTH]}… (the log has the rest)"


def _unquoted(entry: str) -> str:
    entry = _TOKEN.sub("…", entry)
    return _STRING.sub(lambda found: found[0] if _NAME.fullmatch(found[2]) else "…", entry)
