"""What is sent: the statements of one transaction."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Settings by name, as set_config takes them: search_path, role, app.tenant.
Settings = Mapping[str, str]


@dataclass(frozen=True)
class Parameter:
    data: bytes | None  # None is NULL, and text is UTF-8
    type_oid: int = 0  # 0 leaves the type to the server
    is_binary: bool = False


@dataclass(frozen=True)
class Statement:
    """With no parameters it is a simple Query, so `sql` may hold several statements."""

    sql: str
    parameters: tuple[Parameter, ...] = ()
    copy_data: bytes | None = None  # for COPY FROM STDIN
    scope: Settings = field(default_factory=dict)  # for this statement, over the job's


@dataclass(frozen=True)
class Job:
    statements: tuple[Statement, ...]
    key: str = ""  # without one, a lost reply to COMMIT cannot be settled
    digest: str = ""  # identifies the work under `key`, in place of its first write
    reason: str = ""  # for the approver
    scope: Settings = field(default_factory=dict)
    modes: str = ""  # of its BEGIN, as SQL
    applies: str = ""  # a request: the job then commits under that approval, or not at all

    @property
    def begin(self) -> str:
        # Line comments, since nothing on one line can end one, as */ would end a block comment.
        lines = [f"BEGIN {self.modes}"]
        if self.key:
            digest = f" digest={_quoted(self.digest)}" if self.digest else ""
            lines[0] += f" -- pgguard key={_quoted(self.key)}{digest}"
        if reason := " ".join(self.reason.split()):
            lines.append(f"-- pgguard reason={_quoted(reason)}")
        if self.applies:
            lines.append(f"-- pgguard applies={_quoted(self.applies)}")
        return "\n".join(lines)

    def __post_init__(self) -> None:
        if {"\n", "\r"} & set(self.key + self.digest + self.applies):
            raise ValueError("a key or digest cannot hold a line break")
        if "\0" in self.begin or any("\0" in each.sql for each in self.statements):
            raise ValueError("SQL cannot hold a zero byte")  # libpq would cut the text there
        for statement in self.statements:
            if any(not p.is_binary and 0 in (p.data or b"") for p in statement.parameters):
                raise ValueError("a text parameter cannot hold a zero byte")


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
