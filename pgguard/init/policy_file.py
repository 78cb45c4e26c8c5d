"""The agent's profile. A file that is already there only ever gains a profile, at its end."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from pgguard.init.plan import Caveat, Change, Item, Obstacle, Site, quoted
from pgguard.policy.file.loading import PolicyError, load, parse
from pgguard.policy.file.model import Profile
from pgguard.policy.file.shipped import shipped_path

NAME: Final = "policy.toml"
_HEAD: Final = (
    f"# Edit this as you need. Review it with: pgguard policy check {NAME}\nversion = 1\n"
)
_LOGINS: Final = re.compile(r"^name = .*\n(?:#.*\n)*users = .*\ndatabases = .*\n", re.MULTILINE)


def choose_profile(file: Path, shipped: str, agent: str, database: str) -> tuple[Profile, str]:
    """The agent's profile, and the text that the file lacks for it. Raises PolicyError."""
    policy = load(file) if file.exists() else None
    if profile := policy and policy.match(agent, database):
        return profile, ""
    if {"*", "?"} & set(agent + database):
        raise PolicyError(f"{file}: a policy would read * or ? in a name as a wildcard")
    taken = [each.name for each in policy.profiles] if policy else []
    name = agent if agent not in taken else f"{agent} in {database}"
    keys = {"name": name, "users": [agent], "databases": [database]}
    logins = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in keys.items())
    text = shipped_path(shipped).read_text(encoding="utf-8")
    text = _LOGINS.sub(lambda _: logins, text[text.index("\n[[profile]]") :], count=1)
    addition = f"{'' if policy else _HEAD}\n# From the shipped policy {shipped}.toml.{text}"
    before = file.read_bytes() if policy else b""
    return parse(before + addition.encode(), str(file)).profiles[-1], addition


def write(site: Site) -> Iterator[Item]:
    file, agent = site.policy_file, quoted(site.agent)
    if not site.policy_addition:
        yield Caveat(f'{file} stays as it is. {agent} has its profile "{site.profile.name}".')
    elif not _is_writable(file):
        yield Obstacle(f"{file} cannot be written. Choose another folder with --dir.")
    else:

        def make() -> list[Caveat]:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a", encoding="utf-8") as stream:
                stream.write(site.policy_addition)
            return []

        summary = f"Add a profile for {agent} to {file}." if file.exists() else f"Write {file}."
        yield Change(summary, make, list)


def _is_writable(file: Path) -> bool:
    nearest = next(each for each in (file, *file.absolute().parents) if each.exists())
    return (nearest == file or nearest.is_dir()) and os.access(nearest, os.W_OK)
