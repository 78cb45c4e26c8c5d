"""Refuses a login whose role can read a masked column: Postgres is what keeps the values in."""

from typing import Final

from pgguard.masking.exposure import SAFE_SETTINGS, exposure_query, read_exposure
from pgguard.masking.patterns import patterns_of
from pgguard.policy.decide.refusal import Rule
from pgguard.proxy.server_login import ServerConnection, ask
from pgguard.proxy.startup import refused

MAX_NAMED: Final = 10
MAX_STATEMENTS: Final = 40


async def require_masked(connection: ServerConnection, mask: tuple[str, ...]) -> None:
    """Raises Rejected."""
    (answer,) = await ask(connection, f"{SAFE_SETTINGS}; {exposure_query(patterns_of(mask))}")
    exposure = read_exposure(answer or b"")
    exposed = [str(each) for each in exposure.exposed()]
    if not exposed:
        return
    more = f" and {len(exposed) - MAX_NAMED} more" * (len(exposed) > MAX_NAMED)
    remedy = exposure.remedy()
    advice = "Tell the user to run what `pgguard policy grants` prints"
    if 0 < len(remedy) <= MAX_STATEMENTS:
        advice += f", or at the least: {' '.join(remedy)}"
    raise refused(
        "masked_column",
        Rule.MASKED_COLUMN,
        f"The profile masks columns that this role can still read, in "
        f"{', '.join(exposed[:MAX_NAMED])}{more}.",
        advice if advice.endswith(";") else f"{advice}.",
    )
