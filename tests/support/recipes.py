"""The policies in docs/recipes.md: a shipped file, and the lines that the page adds to it."""

import re
import tomllib

import tomli_w

from support import ROOT

_PAGE = (ROOT / "docs" / "recipes.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in _PAGE.split("\n## ")[1:])


def recipe(heading, **more):
    """The text of the policy under that heading."""
    ((base, lines),) = re.findall(r"```toml\n# (\S+)\n(.*?)```", SECTIONS[heading], re.DOTALL)
    policy = tomllib.loads((ROOT / base).read_text())
    policy["profile"][0] |= tomllib.loads(lines) | more
    return tomli_w.dumps(policy)
