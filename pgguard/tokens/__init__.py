"""Signed tokens (JWTs): issuers' keys, verifying a token, and the principal that it names."""
