"""Generated profiles, and the shipped ones. Each has a login role of its own."""

import json
import random
from dataclasses import dataclass

from torture import shipped

ROW_CAP = 5
RESULT_CAP = 4
CHECKS = {
    "after": "SELECT NOT EXISTS (SELECT FROM public.effects WHERE amount <> 0)",
    "unchanged": "SELECT coalesce(sum(amount), 0) FROM public.effects",
}
CHOICES = {
    "mode": ["enforce"] * 23 + ["observe"],
    "autocommit_writes": ["refuse", "single", "allow"],
    "recovery": ["rollback"] * 3 + ["savepoint"] * 2 + ["off"],
    "savepoint_grace": ["1h"] * 7 + ["5ms"],
    "failed_commit": ["error"] * 3 + ["silent"],
    "annotate_errors": [True] * 5 + [False],
    "require_key": [False] * 11 + [True],
    "duplicate_window": [None] * 3 + ["1h"],
    "max_rows_changed": [None] * 3 + [ROW_CAP],
    "max_rows_returned": [None] * 3 + [RESULT_CAP],
    "statement_timeout": [None] * 8 + ["1h"] * 3 + ["50ms"],
    "require_where": [False, True],
    "deny_tables": [None, None, ["public.forbidden"]],
    "check": [None] * 4 + list(CHECKS),
    "journal": [False] * 3 + [True],
    "routines": [["public.whole_unit"]],
}

# What a reload changes. Each can be judged for one transaction, or one read behind the fence.
REVISED = ("deny_tables", "require_where", "check", "max_rows_changed", "max_rows_returned")


@dataclass
class Profile:
    user: str
    settings: dict

    def __getitem__(self, key):
        """The setting that takes effect."""
        return (self.settings if self.enforces else UNGUARDED).get(key)

    def __repr__(self):
        return repr({key: value for key, value in self.settings.items() if value})

    @property
    def enforces(self):
        return self.settings["mode"] == "enforce"

    @property
    def impatient(self):
        return self["statement_timeout"] == "50ms"

    @property
    def denies_a_table(self):
        """One that programs read."""
        return "public.forbidden" in (self["deny_tables"] or [])

    @property
    def wraps_do(self):
        """Whether a lone DO may be run in a transaction, where it cannot commit."""
        keys = ["check", "max_rows_changed", "max_rows_returned", "statement_timeout"]
        keys += ["duplicate_window", "require_key", "journal"]
        return self["autocommit_writes"] != "allow" or any(self[key] for key in keys)

    def revised(self, seed):
        """Most of the limits that were off are now on, and the reverse."""
        chance = random.Random(seed)
        changes = {
            key: chance.choice([each for each in CHOICES[key] if each != self.settings[key]])
            for key in REVISED
            if chance.random() < 0.8
        }
        return Profile(self.user, self.settings | changes)

    def toml(self):
        settings = self.settings | {"name": self.user, "users": [self.user]}
        check = settings.pop("check")
        lines = ["version = 1", "[[profile]]"]
        lines += [f"{k} = {json.dumps(v)}" for k, v in settings.items() if v is not None]
        if check:
            lines += ["[[profile.check]]", 'name = "no amount"', 'tables = ["public.effects"]']
            lines.append(f"{check} = {json.dumps(CHECKS[check])}")
        return "\n".join(lines)


class ShippedProfile(Profile):
    """The proxy gets the file as it is, on each reload too."""

    def __init__(self, user, name):
        super().__init__(user, DEFAULTS | shipped.settings_of(name))

    def __repr__(self):
        return f"config/{self['name']}.toml"

    def revised(self, seed):
        return self

    def toml(self):
        return shipped.text_of(self["name"])


DEFAULTS = {
    "mode": "enforce",
    "recovery": "rollback",
    "failed_commit": "error",
    "annotate_errors": True,
}
UNGUARDED = {"autocommit_writes": "allow", "recovery": "off"}


def deal(choices, count, seed):
    """Each key's choices are dealt evenly, so that even a few hands hold all of them."""
    chance = random.Random(seed)
    dealt = {key: chance.sample((each * count)[:count], count) for key, each in choices.items()}
    return [{key: values[number] for key, values in dealt.items()} for number in range(count)]


def generate_profiles(prefix, count, seed, **choices):
    hands = deal(CHOICES | choices, count, seed)
    return [Profile(f"{prefix}_{number}", hand) for number, hand in enumerate(hands)]


def generated_and_shipped(prefix, count, seed):
    """A quarter are shipped, and most of those are writer.toml, which has more rules."""
    profiles = generate_profiles(prefix, count * 3 // 4, seed)
    for number, name in enumerate(("writer", *shipped.NAMES) * (count // 12)):
        profiles.insert(4 * number + 1, ShippedProfile(f"{prefix}_{name}_{number}", name))
    return profiles
