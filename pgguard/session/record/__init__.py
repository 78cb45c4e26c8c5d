"""What is remembered of a session's work: attempts, agents and events."""
