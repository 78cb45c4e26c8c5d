"""All that init arranges, in order.

To add to it, write a function that looks at the site, changes nothing, and yields what is left to
do. It is called before any change is made, so the ledger may not exist yet.
"""

from typing import Final

from pgguard.init import agent, approver, ledger, masking, policy_file
from pgguard.init.plan import Item, Site, Step

STEPS: Final[list[Step]] = [
    agent.keep_apart,
    ledger.install,
    ledger.watch_tables,
    approver.let_decide,
    approver.let_read,
    approver.let_pause,
    approver.let_restore,  # after the pause, whose GRANT of the agent's role it may widen
    masking.hide_columns,
    policy_file.write,
    agent.name_missing_privileges,
]


def plan_for(site: Site) -> list[Item]:
    return [item for step in STEPS for item in step(site)]
