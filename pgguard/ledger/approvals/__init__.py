"""Requests for approval, who decides them, and the stop switch. See docs/approvals.md."""
