"""What a role can do that its profile cannot stop, read from a real database."""
