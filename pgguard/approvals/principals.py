"""A stored principal in words."""

from typing import Any


def on_whose_behalf(principal: dict[str, Any] | None) -> str:
    """Such as `subject ann, app.tenant = 7`. Empty for a bare role."""
    if principal is None:
        return ""
    parts = [f"subject {principal['subject']}"] if principal["subject"] else []
    for name, value in sorted(principal["settings"].items()):
        parts.append(
            f"{name} = {value}" + " (the agent's word)" * (name not in principal["pinned"])
        )
    return ", ".join(parts)
