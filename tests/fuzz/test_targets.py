"""The fuzz targets in short: their seeds and seeded mutations of them, with no atheris."""

import os
import random
import re
import sys
from importlib import import_module

import pytest

from fuzz import TARGETS, session
from fuzz.server import Server
from support import ROOT, run, wire

MUTANTS = 150


def mutate(seed, generator):
    data = bytearray(seed)
    for _ in range(generator.randint(1, 4)):
        start = generator.randrange(len(data) + 1)
        length = generator.randrange(4)
        data[start : start + generator.choice((length, length, 0, 8))] = generator.randbytes(length)
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_survives_its_seeds_and_their_mutants(name):
    target = import_module(f"fuzz.{name}")
    generator = random.Random(name)
    seeds = list(target.seeds())
    for data in seeds + [mutate(generator.choice(seeds), generator) for _ in range(MUTANTS)]:
        target.test_one(data)


def test_the_session_target_notices_a_hang(monkeypatch):
    receive = Server.receive

    def lose_each_flush(server, data):
        receive(server, data.replace(wire.Flush, b""))

    monkeypatch.setattr(Server, "receive", lose_each_flush)
    with pytest.raises(AssertionError, match=r"ROLLBACK got|hang"):
        list(map(session.test_one, session.seeds()))


def test_the_runner_reports_executions_and_coverage(tmp_path):
    pytest.importorskip("atheris")
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    env = {**os.environ, "PYTHONPATH": path, "FUZZ_FOLDER": str(tmp_path)}
    result = run(sys.executable, "-P", "-m", "fuzz.run", "frontend", 1, env=env)
    assert result.returncode == 0, result.stderr
    assert re.search(r"[1-9][\d,]* executions .* coverage [1-9]\d* edges", result.stdout)
