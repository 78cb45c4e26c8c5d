"""The web console for approvers. It talks only to Postgres. See docs/console.md."""
