"""Masking beside `init`, `mcp` and pinned tenants."""

import json

from pgguard.client.client import Client
from pgguard.mcp.tools import Tools
from support.masking import KEYS, REAL, TOKEN


def test_init_installs_the_masks_of_the_agents_profile(shop, guard):
    db = shop.db
    shop.policy = shop.policy.with_name("policy.toml")
    roles = ["--agent", shop.role, "--approver", db.create_role()]
    init = ["init", "--dsn", db.admin_dsn, *roles, "--dir", shop.policy.parent]
    assert "REVOKE SELECT, UPDATE" in shop.command(*init, "--print").stdout

    db.execute("GRANT SELECT ON leads TO PUBLIC")
    stopped = shop.command(*init, "--yes")
    assert stopped.exit_code == 1
    assert "REVOKE SELECT, TRIGGER ON public.leads FROM PUBLIC;" in stopped.output
    assert db.value("SELECT has_table_privilege(%s, 'customers', 'SELECT')", [shop.role])

    db.execute("REVOKE SELECT ON leads FROM PUBLIC")
    done = shop.command(*init, "--yes")
    assert done.exit_code == 0, done.output
    assert "Nothing to do" in shop.command(*init).stdout
    agent = shop.client(guard(**KEYS))
    assert TOKEN.fullmatch(agent.sql("SELECT email FROM customers WHERE id = 1").value)


def test_the_mcp_tools_mark_masked_columns_and_show_no_value(shop, proxy):
    shop.db.install_ledger()
    tools = Tools(Client(proxy.dsn_for(shop.role)))
    (table,) = json.loads(tools.call("schema", {"pattern": "customers"}).text)["tables"]
    marked = [each.split()[0] for each in table["columns"] if "MASKED" in each]
    assert marked == ["email", "phone", "born", "salary"]
    lookup = {"sql": "SELECT * FROM customers WHERE email = $1", "params": ["secret-bob@x.org"]}
    delete = {"statements": ["DELETE FROM customers WHERE id = 1 RETURNING *"]}
    answers = [tools.call("query", lookup), tools.call("preview", delete)]
    answers.append(tools.call("commit", {**delete, "key": "k"}))
    assert not any(each.is_error or REAL.search(each.text.encode()) for each in answers), answers
    assert TOKEN.search(answers[0].text)
    assert len(shop.customers()) == 4


def test_a_pinned_tenant_holds_inside_the_masks(shop, guard):
    keys = {"settings": {"app.tenant": "b"}}
    shop.db.install_ledger()
    shop.db.execute("ALTER POLICY own ON customers USING (tenant = current_setting('app.tenant'))")
    agent = shop.install(**keys).client(guard(**KEYS, **keys))
    ((key, token),) = agent.sql(
        "SELECT id, email FROM customers WHERE email = 'secret-ann@x.org'"
    ).rows
    assert key == "5"
    assert TOKEN.fullmatch(token)
