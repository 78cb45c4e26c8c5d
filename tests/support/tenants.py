"""A schema that two tenants share, under an application's usual row policy."""

from click.testing import CliRunner

from pgguard.cli.policy import command

PINNED = {"settings": {"app.tenant": "{tenant}"}}
SCHEMA = """
    CREATE TABLE notes (id serial PRIMARY KEY, tenant text NOT NULL, body text NOT NULL);
    CREATE INDEX ON notes (tenant);
    INSERT INTO notes (tenant, body) VALUES ('acme', 'of acme'), ('globex', 'secret of globex');
    ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant', true));
    REVOKE TRUNCATE ON notes FROM agent;
    CREATE FUNCTION switch(name text, value text, is_local boolean DEFAULT true) RETURNS text
    LANGUAGE plpgsql AS 'BEGIN RETURN set_config(name, value, is_local); END';
"""


def grants(db, policy_file, user="agent"):
    """What `policy grants` prints."""
    arguments = ["grants", str(policy_file), "--dsn", db.admin_dsn, "--user", user]
    printed = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert printed.exit_code == 0, printed.output
    return printed.output


def share(db, policy_file):
    db.install_ledger()
    db.execute(SCHEMA)
    db.execute(grants(db, policy_file))
