"""pg_repack's trigger copies each write to the table that it builds, so it must not be off."""

import subprocess

import pytest

from support import wait_until
from support.journal import Journaled, undo, watch


def test_an_undo_waits_for_pg_repack_and_then_works(db):
    program = db.server.binaries / "pg_repack"
    if not program.exists():
        pytest.skip("this server has no pg_repack")
    db.execute("""
        CREATE EXTENSION pg_repack; CREATE TABLE gate ();
        CREATE FUNCTION held(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
            IF current_setting('application_name') = 'pg_repack' THEN
                PERFORM FROM public.gate;
            END IF;
            RETURN $1;
        END $$;
        CREATE INDEX ON t (held(id)); INSERT INTO t SELECT generate_series(1, 100)
    """)
    watch(db, "t")
    receipt = Journaled(db.connect()).commit("DELETE FROM t WHERE id > 1")["id"]
    gate = db.connect("postgres")
    gate.execute("BEGIN; LOCK gate")
    server = [f"--host={db.server.folder}", f"--port={db.server.port}", "--username=postgres"]
    with subprocess.Popen([program, "--table=t", *server, db.name]) as repack:
        try:
            wait_until(db.blocked, "pg_repack to build the index")
            result = undo(db, receipt, despite=["repack_trigger"])
        finally:
            gate.execute("ROLLBACK")
    assert (repack.returncode, db.ids()) == (0, [1])
    assert result.conflicts[0].step == "Undo again when pg_repack has finished."
    assert (undo(db, receipt).state, len(db.ids())) == ("undone", 100)
