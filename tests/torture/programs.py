"""Hypothesis strategies for client programs: what is said, and how it is put on the wire."""

from typing import NamedTuple

from hypothesis import strategies as st
from torture import chores


def weighted(**weights):
    """Choices shrink toward the first."""
    return st.sampled_from([name for name, weight in weights.items() for _ in range(weight)])


def phrases(weights):
    return weighted(**weights).map(str.split)


# A word is a form's name, with a key's name after "@". Keys a and b belong to one program, and
# key z to all the programs of a client.
SOUND = {
    "write": 26,
    "read": 7,
    "copy": 3,
    "copy_out": 1,
    "hidden_write": 3,
    "routine": 1,
    "do": 1,
    **dict.fromkeys(chores.CHORES, 1),
    "set_local_role": 2,
    "set_config_role": 1,
    "hidden_role": 1,
    "set_role": 1,
    "set_local_path": 1,
    "set_config_custom": 1,
    "savepoint_a": 2,
    "savepoint_b write release_b": 1,
    "savepoint_a write rollback_to_a": 2,
    "savepoint_a set_local_role rollback_to_a": 1,
    "savepoint_a write_amount rollback_to_a": 1,
    "empty": 1,
    "receipt": 1,
}
TROUBLE = {
    "read_failing": 4,
    "read_misspelt": 2,
    "read_failing read": 6,
    "set_local_role read_misspelt read": 2,
    "set_config_role read_failing read": 1,
    "read_failing begin": 2,
    "read_failing forbidden": 1,
    "read_misspelt read_many": 1,
    "write_failing": 5,
    "write_failing_late": 4,
    "copy_failing": 2,
    "write_amount": 4,
    "hidden_amount": 2,
    "write_returning": 2,
    "read_many": 2,
    "read_slow": 1,
    "do_commit_and_fail": 2,
    "forbidden": 3,
    "delete_all": 2,
    "garbled": 2,
    "savepoint_a write_failing rollback_to_a": 5,
    "savepoint_b read_failing rollback_to_b": 2,
    "savepoint_a garbled rollback_to_a": 2,
    "savepoint_a forbidden rollback_to_a": 1,
    "set_role_failing read": 1,
    "set_isolation": 1,
    "rollback_to_a": 2,
    "release_a": 1,
    "begin": 2,
    "write@b": 1,
    "set_key@b": 1,
    "preview": 2,
    "savepoint_a write preview rollback_to_a": 1,
}
OPENINGS = phrases(
    {
        "begin": 10,
        "begin@a": 5,
        "begin@z": 1,
        "begin set_key@a": 2,
        "begin write@a": 2,
        "begin@b set_isolation": 1,
        "begin_repeatable": 1,
        "begin_repeatable@b": 1,
        "set_local_role read begin": 1,
        "read set_config_role begin": 1,
        "begin read_failing begin": 1,
        "": 4,
        "write@a": 1,
        "write@b": 1,
        "write write": 2,
    }
)
CLOSINGS = phrases(
    {"commit": 14, "end": 1, "rollback": 3, "commit_chain": 2, "rollback_chain": 1, "": 2}
    | {"preview commit": 1, "delete_all commit": 1}
)
SOUND_PHRASES = phrases(SOUND)
MIXED_PHRASES = phrases({key: SOUND.get(key, 0) + TROUBLE.get(key, 0) for key in SOUND | TROUBLE})
PORTALS = st.sampled_from([None] * 15 + ["", "_many", "_amount"])
WHILE_SUSPENDED = st.lists(
    MIXED_PHRASES | phrases({key: 1 for key in SOUND | TROUBLE if key.startswith("savepoint")}),
    max_size=2,
)
LOOPS = st.sampled_from([()] * 50 + chores.LOOPS)
RELOADS = st.sampled_from([0] * 7 + [1, 1, 2])
RECOVERS_ANEW = st.sampled_from([False] * 29 + [True])
UNIT_COUNTS = st.sampled_from([1, 1, 2, 2, 3])
BODY_LENGTHS = st.sampled_from([1, 2, 2, 3, 3, 4, 0])
BODIES = st.sampled_from([SOUND_PHRASES, MIXED_PHRASES, MIXED_PHRASES])

# Before each statement: wait for all replies, start a request at once, or go on in this one.
JOINTS = st.sampled_from(
    [
        st.just("wait"),
        weighted(wait=2, pipeline=1, join=2),
        weighted(wait=1, pipeline=1, join=1),
        weighted(wait=1, join=5),
        weighted(pipeline=3, join=1),
    ]
)
EXTENDED = {"unnamed": 3, "described": 1, "named": 1, "prepared": 2, "flushed": 1}
STYLES = st.sampled_from([st.just("simple"), weighted(**EXTENDED), weighted(simple=8, **EXTENDED)])
# Not st.integers, which draws constants from the source under test, and so changes with it.
CUTS = (
    st.just(())
    | st.just(())
    | st.lists(st.sampled_from(range(1, 401)), min_size=1, max_size=4).map(tuple)
)


class Step(NamedTuple):
    word: str
    joint: str = "wait"
    style: str = "simple"  # a request is a simple Query when its first statement says so


class Program(NamedTuple):
    steps: tuple[Step, ...]
    cuts: tuple[int, ...] = ()  # byte offsets at which every write to the socket is split

    @property
    def may_end_midway(self):
        closings = ("commit", "end", "rollback", "commit_or_rollback", "commit_if_open")
        return any(step.word not in closings for step in self.steps[-1:])

    def __repr__(self):
        return f"spell({' '.join('/'.join(step) for step in self.steps)!r}, {self.cuts})"


def spell(text, cuts=()):
    """The program that `repr` printed. A step's joint and style may be left out."""
    return Program(tuple(Step(*step.split("/")) for step in text.split()), cuts)


@st.composite
def sentences(draw):
    """The words of a few units of work."""
    words = []
    for _ in range(draw(UNIT_COUNTS)):
        # A chained transaction needs no BEGIN.
        if not (words and words[-1].endswith("chain") and draw(st.booleans())):
            words += draw(OPENINGS)
        body = draw(BODIES)
        parts = [draw(body) for _ in range(draw(BODY_LENGTHS))]
        if (portal := draw(PORTALS)) is not None:
            inside = [word for phrase in draw(WHILE_SUSPENDED) for word in phrase]
            place = draw(st.sampled_from(range(len(parts) + 1)))
            parts[place : place + 1] = [[f"suspend{portal}", *inside, f"resume{portal}"]]
        words += [word for part in parts for word in part] + draw(CLOSINGS)
    return [word for chore in draw(LOOPS) for word in ("begin", chore, "commit")] + words


@st.composite
def programs(draw):
    words = draw(sentences())
    if draw(RECOVERS_ANEW):
        words = ["begin", "read_failing", "reload", "read", "rollback", *words]
    for _ in range(draw(RELOADS)):
        # A policy is most easily kept too long where a transaction fails or is chained.
        turns = [at + 1 for at, word in enumerate(words) if word.startswith("read_")]
        turns += [at for at, word in enumerate(words) if word.endswith("chain")]
        words.insert(draw(st.sampled_from([*turns * 5, *range(len(words) + 1)])), "reload")
    joints, styles = draw(JOINTS), draw(STYLES)
    return Program(tuple(Step(word, draw(joints), draw(styles)) for word in words), draw(CUTS))
