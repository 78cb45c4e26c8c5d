"""The policies that the benchmark runs under. Each is the keys of one profile."""

import re
from pathlib import Path

CONFIG = Path(__file__).parent.parent / "config"
CHECKS = """
[[profile.check]]
name = "every change is recorded"
tables = ["public.pgbench_accounts", "public.pgbench_history"]
together = true
[[profile.check]]
name = "the first branch exists"
tables = ["public.pgbench_branches"]
after = "SELECT EXISTS (SELECT FROM public.pgbench_branches WHERE bid = 1)"
"""
CAP = "max_rows_changed = 1000\n"
KEY = "require_key = true\n"
LIMITS = """
max_rows_returned = 10000
statement_timeout = "30s"
idle_in_transaction_timeout = "1m"
transaction_timeout = "5m"
"""
_NAMES = """
allow = ["read", "write"]
tables = ["public.*", "*.pgbench_*"]
deny_functions = ["pg_terminate_backend", "pg_cancel_backend"]
require_where = true
"""
# Checks come last, as they open tables of their own.
ALL_BUT_CHECKS = f'{_NAMES}{KEY}{CAP}{LIMITS}duplicate_window = "10m"\n'
EVERY_GUARD = ALL_BUT_CHECKS + CHECKS


def shipped(name: str, hourly: str = "") -> str:
    """A benchmark would use up the hourly limit in a second."""
    keys = (CONFIG / f"{name}.toml").read_text().partition(f'name = "{name}"\n')[2]
    return re.sub(r"(?m)^approve_above_rows_per_hour = .*", hourly, keys)
