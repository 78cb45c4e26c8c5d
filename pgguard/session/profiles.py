"""Compiles a profile to its rules and its tuple of guards."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Final

from pgguard.policy.decide.rules import Coverage, Rules
from pgguard.policy.file.model import Profile, file_key
from pgguard.session import guards
from pgguard.session.guards.base import Guard


def _find_guards() -> list[type[Guard]]:
    for module in iter_modules(guards.__path__):
        import_module(f"{guards.__name__}.{module.name}")
    return sorted(Guard.__subclasses__(), key=lambda guard: (guard.order, guard.__name__))


GUARDS: Final = _find_guards()


def keys_that_hold_commits(profile: Profile) -> list[str]:
    """The profile's keys that, each by itself, make some guard watch every write's commit."""
    keys: list[str] = []
    for name in sorted(profile.model_fields_set):
        alone = Profile(name=profile.name).model_copy(update={name: getattr(profile, name)})
        if any(guard.coverage(alone) >= Coverage.WRITES for guard in GUARDS):
            keys.append(file_key(name))
    return keys


class CompiledProfile(Rules):
    def __init__(self, profile: Profile, policy_hash: str = "") -> None:
        used = {guard for guard in GUARDS if guard.coverage(profile) is not Coverage.NONE}
        for guard in reversed(GUARDS):
            if guard in used:
                used.update(guard.needs)
        coverage = max([guard.coverage(profile) for guard in GUARDS])
        super().__init__(profile, coverage, policy_hash)
        self.guards: tuple[type[Guard], ...] = tuple([each for each in GUARDS if each in used])
        self.compares_work: bool = any(guard.compares_work for guard in used)
        self.reads_work: bool = any(guard.reads_work for guard in used)
        needs_each = self.intervenes or self.saves_reads or self.compares_work or self.reads_work
        self.express: bool = self.enforcing and not needs_each  # see client/express.py
