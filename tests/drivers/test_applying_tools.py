"""Through unmodified tools, work is held, the agent leaves, and pgguard gets the job done."""

from drivers.test_asking_tools import (
    through_dbhub,
    through_langchain,
    through_postgres_mcp,
    through_psql,
)

from support import ROOT, wait_until
from support.approvals import Desk, request_in
from support.journal import undo, watch
from support.tokens import passfile

TOOLS = [through_psql, through_langchain, through_postgres_mcp, through_dbhub]
ROWS = 1100


async def test_approved_work_commits_once_with_a_receipt_and_can_be_undone(db, guard, tmp_path):
    desk = Desk(db, ROWS * len(TOOLS))
    watch(db)
    proxy = guard((ROOT / "config/writer.toml").read_text(), flags=passfile(tmp_path, db.server))
    held = []
    for share, through in enumerate(TOOLS):
        job = f"UPDATE items SET n = n + 1 WHERE id % {len(TOOLS)} = {share}"
        [said] = await through(proxy, tmp_path, f"/* pgguard reason='{through.__name__}' */ {job}")
        assert "do not send it again" in said
        held.append(request_in(said))
    assert [desk.find(each).reason for each in held] == [each.__name__ for each in TOOLS]
    assert desk.total() == 0

    for request in held:
        desk.approve(request)
    wait_until(lambda: "approved" not in [desk.find(each).status for each in held])
    assert db.rows("SELECT n, count(*) FROM items GROUP BY n") == [(1, ROWS * len(TOOLS))]
    for request in held:
        undo(db, desk.find(request).receipt_id)
    assert desk.total() == 0
