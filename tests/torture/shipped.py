"""The policies in config/ that admit writes, read as their users get them."""

import tomllib

from support import ROOT

NAMES = ("writer", "migrations")
# A long run changes more rows than writer.toml allows in an hour.
LET_AN_HOUR_PASS = (
    "DELETE FROM pgguard.approval_tally_unsettled; DELETE FROM pgguard.approval_tally"
)


def text_of(name):
    return (ROOT / "config" / f"{name}.toml").read_text()


def settings_of(name):
    (profile,) = tomllib.loads(text_of(name))["profile"]
    return profile
