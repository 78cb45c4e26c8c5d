"""What a reviewer asks of a policy file, answered with no database."""
