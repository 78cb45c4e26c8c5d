"""Turns a program's steps into the requests that carry them."""

from dataclasses import dataclass, field

from torture.forms import BULK, FORMS, Statement

# Words that are no statement. What each does is settled as the program runs.
EVENTS = ("reload", "commit_or_rollback", "commit_if_open")


@dataclass
class Request:
    simple: bool = True
    waits: bool = True  # it is sent only when every earlier request has been answered
    statements: list[Statement] = field(default_factory=list)
    prepares: list[Statement] = field(default_factory=list)
    event: str = ""

    @property
    def is_probe(self):
        return any(each.name in ("receipt", "history") for each in self.statements)

    @property
    def is_cancelled(self):
        return any(each.name == "gate" for each in self.statements)

    @property
    def stands_apart(self):
        """Postgres signals a cancel twice, so the second can hit a request pipelined behind."""
        return bool(self.event) or self.is_cancelled

    def __repr__(self):
        texts = [f"prepare {each}" for each in self.prepares]
        texts += [s.text if self.simple else f"{s.style}: {s.template}" for s in self.statements]
        text = "; ".join(texts).replace(BULK, "...")
        return self.event or f"{'' if self.waits else '+ '}{'Q' if self.simple else 'X'}({text})"


def lone(name, waits=True):
    return Request(waits=waits, statements=[Statement(name)])


def requests_for(program, first_tag, client_name, profile):
    """The same `first_tag` gives the same writes and keys again."""
    keys = {"": "", "z": client_name} | {k: f"{client_name}-{first_tag}{k}" for k in "ab"}
    prelude = Request(simple=False)
    requests = []
    tag = reserved = first_tag
    joinable = False
    for word, joint, style in program.steps:
        name, _, key = word.partition("@")
        if name in EVENTS:
            requests.append(Request(event=name))
            joinable = False
            continue
        form = FORMS[name]
        if name == "receipt" and not profile.enforces:
            continue
        tag += bool(form.rows) and form.portal != "rest"
        own_tag = reserved if form.portal == "rest" else tag
        if form.portal == "first":
            reserved = tag = tag + 1
        if form.portal:
            style = "portal"
            joinable = joinable and not requests[-1].simple
        statement = Statement(name, own_tag, keys[key], style, 5 if profile.impatient else 0)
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
