"""The step that sets masking up, for a profile that has `mask`."""

from collections.abc import Iterator

import psycopg

from pgguard.doctor.grants import GrantsError, script_for
from pgguard.init.plan import Caveat, Change, Item, Obstacle, Site, quoted, some
from pgguard.masking.exposure import exposure_query, read_exposure
from pgguard.masking.patterns import Patterns
from pgguard.policy.file.model import Profile


def hide_columns(site: Site) -> Iterator[Item]:
    """Of what `policy grants` would print, only what the masks need."""
    profile, connection, agent = site.profile, site.connection, quoted(site.agent)
    if not profile.mask:
        return
    masks = Profile(name=profile.name, mask=profile.mask, mask_lookup=profile.mask_lookup)
    try:
        script = script_for(connection, site.agent, masks)
        statements = [*script.memberships, *script.revokes, *script.grants, *script.masking]
        # A REVOKE that has no effect is only a warning, so the outcome is tried out.
        with connection.transaction(force_rollback=True):
            connection.execute("\n".join(statements))
            [(answer,)] = connection.execute(exposure_query(Patterns(profile.mask), site.agent))
    except (GrantsError, psycopg.Error) as error:
        yield Obstacle(
            f"{site.admin} cannot mask columns for {agent}: {str(error).splitlines()[0]}."
            f" That takes the tables' owner, CREATEROLE, and from version 16 ADMIN on {agent}."
        )
        return
    yield from map(Caveat, script.notes)
    exposure = read_exposure(answer)
    if exposed := [str(each) for each in exposure.exposed()]:
        yield Obstacle(
            f"{agent} could still read masked columns in {some(exposed)}, so its logins would be"
            f" refused. This would end that: {' '.join(exposure.remedy())}"
        )
    elif statements:

        def make() -> list[Caveat]:
            with connection.transaction():
                connection.execute("\n".join(statements))
            return []

        leaves = f" It runs {' '.join(script.memberships)}" * bool(script.memberships)
        summary = f"Take the masked columns from {agent}, and install their masks.{leaves}"
        yield Change(summary, make, lambda: statements)
