"""The policies that come with the package. In a checkout, their folder is a link to config/."""

import tomllib
from pathlib import Path
from typing import Any, Final

_FOLDER: Final = Path(__file__).parents[1] / "shipped"


def shipped_path(name: str) -> Path:
    return _FOLDER / f"{name}.toml"


def shipped_keys(name: str) -> dict[str, Any]:
    """Those of its one profile, as the file spells them."""
    [profile] = tomllib.loads(shipped_path(name).read_text(encoding="utf-8"))["profile"]
    return dict(profile)
