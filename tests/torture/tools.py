"""Programs as agents' tools send them: each call is one Query, inside the tool's own wrapper."""

from hypothesis import strategies as st
from torture.forms import FORMS
from torture.programs import Program, Step, sentences

# What each sends before and after a call of that many statements.
WRAPPERS = {
    "LangChain": lambda count: (["begin"], ["commit_or_rollback"]),
    "postgres-mcp": lambda count: (["begin"], ["commit_if_open"]),
    "restricted postgres-mcp": lambda count: (["begin", "begin_read_only"], ["rollback"]),
    "dbhub": lambda count: (["begin"], ["commit_or_rollback"]) if count > 1 else ([], []),
}
TOOLS = st.sampled_from([*WRAPPERS, "LangChain", "postgres-mcp", "dbhub"])
CALL_LENGTHS = st.sampled_from([1, 2, 3, 4, 6])


def _fits_a_call(word):
    form = FORMS[word.partition("@")[0]]
    return not (form.alone or form.portal or word.startswith("copy"))


@st.composite
def tool_programs(draw):
    wrap = WRAPPERS[draw(TOOLS)]
    words = list(filter(_fits_a_call, draw(sentences())))
    steps = []
    while words:
        length = draw(CALL_LENGTHS)
        (first, *rest), words = words[:length], words[length:]
        before, after = wrap(1 + len(rest))
        steps += map(Step, [*before, first])
        steps += [Step(word, "join") for word in rest]
        steps += map(Step, after)
    return Program(tuple(steps))
