import dataclasses
import re
from pathlib import Path

from pgguard.sql.analysis import analyze
from pgguard.sql.copying import replace
from pgguard.sql.facts import Dialect, Kind, Statement, copy_of

SQL = b"""
    BEGIN READ ONLY /* pgguard key='k' digest='d' */; COMMIT AND CHAIN; PREPARE p AS DELETE FROM t;
    SELECT set_config($1, t.a, true), f() FROM t FOR UPDATE; TRUNCATE t; CREATE TEMP TABLE u ();
    COPY t FROM STDIN; DO 'COMMIT'; SET search_path = a; SHOW pgguard.receipt; VACUUM"""


def test_a_copy_has_every_field_of_its_original():
    for statement in analyze(SQL, Dialect()).statements:
        assert copy_of(statement) == dataclasses.replace(statement)
    for field in dataclasses.fields(Statement):
        if type(field.default) in (bool, str):
            value = True if field.default is False else "changed"
            original = Statement(Kind.READ, "SELECT", **{field.name: value})
            assert copy_of(original) == original, field.name


def test_each_field_is_copied_by_name_whatever_its_type():
    source = (Path(__file__).parents[2] / "pgguard/sql/facts.py").read_text()
    copied = re.findall(r"copy\.(\w+) = original\.\1$", source, re.MULTILINE)
    assert copied == [field.name for field in dataclasses.fields(Statement)]


def test_replace_leaves_the_original_alone():
    original = Statement(Kind.READ, "SELECT")
    assert replace(original, key="k") == Statement(Kind.READ, "SELECT", key="k")
    assert original == Statement(Kind.READ, "SELECT")
