import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support.proxy import policy_toml


@pytest.fixture
def grants(db, tmp_path):
    """What `policy grants` prints for a role, under a writing profile with these keys."""

    def run(role, *flags, **keys):
        policy = tmp_path / "grants.toml"
        policy.write_text(policy_toml(**{"allow": ["read", "write"], **keys}))
        arguments = ["policy", "grants", str(policy), "--dsn", db.admin_dsn, "--user", role]
        done = CliRunner().invoke(main, [*arguments, *flags], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run
