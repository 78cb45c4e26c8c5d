"""Hypothesis strategies for client programs: what is said, and how it is put on the wire."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hypothesis import strategies as st
from torture.forms import FORMS, Statement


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
    "set_local_role": 2,
    "set_config_role": 1,
    "hidden_role": 1,
    "set_role": 1,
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
        "": 4,
        "write@a": 1,
        "write@b": 1,
    }
)
CLOSINGS = phrases(
    {"commit": 14, "end": 1, "rollback": 3, "commit_chain": 2, "rollback_chain": 1, "": 2}
)
SOUND_PHRASES = phrases(SOUND)
MIXED_PHRASES = phrases({key: SOUND.get(key, 0) + TROUBLE.get(key, 0) for key in SOUND | TROUBLE})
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
CUTS = st.just(()) | st.just(()) | st.lists(st.integers(1, 400), min_size=1, max_size=4).map(tuple)


class Step(NamedTuple):
    word: str
    joint: str = "wait"
    style: str = "simple"  # a request is a simple Query when its first statement says so


class Program(NamedTuple):
    steps: tuple[Step, ...]
    cuts: tuple[int, ...] = ()  # byte offsets at which every write to the socket is split

    def __repr__(self):
        return f"spell({' '.join('/'.join(step) for step in self.steps)!r}, {self.cuts})"


def spell(text, cuts=()):
    """The program that `repr` printed. A step's joint and style may be left out."""
    return Program(tuple(Step(*step.split("/")) for step in text.split()), cuts)


@st.composite
def programs(draw):
    words = []
    for _ in range(draw(UNIT_COUNTS)):
        words += draw(OPENINGS)
        body = draw(BODIES)
        for _ in range(draw(BODY_LENGTHS)):
            words += draw(body)
        words += draw(CLOSINGS)
    joints, styles = draw(JOINTS), draw(STYLES)
    return Program(tuple(Step(word, draw(joints), draw(styles)) for word in words), draw(CUTS))


@dataclass
class Request:
    simple: bool = True
    waits: bool = True  # it is sent only when every earlier request has been answered
    statements: list[Statement] = field(default_factory=list)
    prepares: list[Statement] = field(default_factory=list)

    @property
    def is_probe(self):
        return any(each.name in ("receipt", "history") for each in self.statements)

    def __repr__(self):
        texts = [f"prepare {each}" for each in self.prepares]
        texts += [s.text if self.simple else f"{s.style}: {s.template}" for s in self.statements]
        return f"{'' if self.waits else '+ '}{'Q' if self.simple else 'X'}({'; '.join(texts)})"


def lone(name, waits=True):
    return Request(waits=waits, statements=[Statement(name)])


def requests_for(program, first_tag, client_name, profile):
    """The same `first_tag` gives the same writes and keys again."""
    keys = {"": "", "z": client_name} | {k: f"{client_name}-{first_tag}{k}" for k in "ab"}
    prelude = Request(simple=False)
    requests = []
    tag = first_tag
    joinable = False
    for word, joint, style in program.steps:
        name, _, key = word.partition("@")
        form = FORMS[name]
        if name == "receipt" and not profile.enforces:
            continue
        tag += bool(form.rows)
        statement = Statement(name, tag, keys[key], style, 5 if profile.impatient else 0)
        if joint != "join" or form.alone or not joinable:
            requests.append(Request(style == "simple", joint == "wait"))
        requests[-1].statements.append(statement)
        joinable = not form.alone
        if style == "prepared" and not requests[-1].simple:
            refused = form.earns or (name.startswith("do") and profile["deny_tables"])
            if refused or name in ("read_misspelt", "receipt"):
                statement.style = "named"
            else:
                statement.prepared_as = f"prepared{len(prelude.prepares)}"
                prelude.prepares.append(statement)
    return [prelude, *requests] if prelude.prepares else requests
