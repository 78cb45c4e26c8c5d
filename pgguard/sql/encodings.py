"""Postgres's client encodings as Python codecs."""

import codecs
from typing import Final

from pgguard.sql.characters import PREFIX, find_codec

codecs.register(find_codec)

# Left out, so that only ASCII is readable in them: those that Python lacks (EUC_TW,
# MULE_INTERNAL), SHIFT_JIS_2004, where Python and Postgres disagree on which bytes are a backslash,
# and JOHAB, where a semicolon's byte can be half of a character.
CODECS: Final = {
    "UTF8": "utf-8",
    "UNICODE": "utf-8",
    # The server converts nothing, and no encoding of its own hides ASCII inside a character, so
    # any reading of the other bytes gives the same tokens.
    "SQL_ASCII": "utf-8",
    "BIG5": "cp950",
    "EUC_CN": "gb2312",
    "EUC_JIS_2004": "euc_jis_2004",
    "EUC_JP": f"{PREFIX}euc_jp",
    "EUC_KR": f"{PREFIX}cp949",
    "GB18030": "gb18030",
    "GBK": "gbk",
    "KOI8R": "koi8_r",
    "KOI8U": "koi8_u",
    "SJIS": "cp932",
    "UHC": f"{PREFIX}cp949",
    **{f"ISO_8859_{part}": f"iso8859_{part}" for part in (5, 6, 7, 8)},
    **{
        f"LATIN{number}": f"iso8859_{part}"
        for number, part in enumerate((1, 2, 3, 4, 9, 10, 13, 14, 15, 16), 1)
    },
    **{f"WIN{page}": f"cp{page}" for page in (866, 874, *range(1250, 1259))},
}


def _letters(name: str) -> str:
    return "".join([character for character in name.upper() if character.isalnum()])


_SPELLINGS: Final = {_letters(name): name for name in CODECS}


def canonical(encoding: str) -> str:
    """PgBouncer reports the client's own spelling, such as asyncpg's 'utf-8' with its quotes."""
    return _SPELLINGS.get(_letters(encoding), encoding)


def codec(encoding: str) -> str:
    """The codec for a client_encoding as the server reports it; "ascii" when there is none."""
    return CODECS.get(encoding, "ascii")
