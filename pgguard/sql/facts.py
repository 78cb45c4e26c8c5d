"""What pgguard knows about a statement. Every decision is made from these facts, never the text."""

from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Final

# The major versions of Postgres whose built-in functions and keywords are known.
OLDEST_VERSION: Final = 14
NEWEST_VERSION: Final = 18
ANY_COLUMN: Final = "*"


class Kind(StrEnum):
    READ = "read"
    WRITE = "write"
    DDL = "ddl"
    ADMIN = "admin"
    MAINTENANCE = "maintenance"
    TRANSACTION = "transaction"
    SESSION = "session"


class Control(Enum):
    """How a statement moves the transaction."""

    NONE = "none"
    BEGIN = "begin"
    COMMIT = "commit"
    ROLLBACK = "rollback"
    SAVEPOINT = "savepoint"
    RELEASE = "release"
    ROLLBACK_TO = "rollback_to"
    PREPARE_TRANSACTION = "prepare_transaction"


class Setting(Enum):
    """How long a setting that the statement makes is meant to last."""

    NONE = "none"
    LOCAL = "local"  # SET LOCAL, SET TRANSACTION, set_config(..., true); DO and CALL, which may
    LASTING = "lasting"  # SET, RESET, DISCARD, any other set_config


class Naming(Enum):
    """What a statement does with the prepared statement or cursor in `Statement.name`."""

    NONE = "none"
    PREPARE = "prepare"
    EXECUTE = "execute"  # also under EXPLAIN and CREATE TABLE AS
    DEALLOCATE = "deallocate"
    DEALLOCATE_ALL = "deallocate_all"  # also DISCARD ALL
    FETCH = "fetch"  # also MOVE


@dataclass(frozen=True)
class Name:
    """A table or function as the statement spells it; `schema` is empty when unqualified."""

    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class SetConfig:
    """Two arguments of a set_config: each a constant, the n of $n, or None if it is computed."""

    name: str | int | None
    value: str | int | None


@dataclass(frozen=True)
class Setval:
    """Two arguments of a setval. Each is empty if it is computed."""

    name: str  # of the sequence, or of the table that owns it
    value: str


@dataclass(frozen=True)
class Sweep:
    """An UPDATE, DELETE, MERGE or TRUNCATE that reaches every row of its table."""

    verb: str  # in lower case
    table: Name
    columns: tuple[str, ...]  # that an UPDATE sets
    descends: bool = True  # into partitions and children


@dataclass(frozen=True)
class Doomed:
    """Something that a statement names to be destroyed, as pgguard.kept_resolve() takes it."""

    verb: str  # drop, truncate or retype
    kind: str
    name: str  # quoted. For a column or constraint its table's, and for a routine its bare schema
    part: str = ""  # the bare name of a column, constraint, routine or extension
    descends: bool = True
    type: str = ""  # a column's new type, if its values are only cast
    modifiers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Doom:
    doomed: tuple[Doomed, ...]
    cascades: bool
    restarts: bool  # RESTART IDENTITY


# Sessions share Statements and Scripts, so none may be changed. Frozen ones are far slower to make.
@dataclass(unsafe_hash=True)
class Statement:
    kind: Kind
    # The leading keywords, such as UPDATE or CREATE TABLE, for receipts and messages.
    command: str
    # The text without constants and comments, cut to a stated length: safe to log.
    redacted: str = ""

    # A read or DML statement that calls only known harmless built-in functions.
    plain: bool = False
    # A read that calls a function which might write. set_config and advisory locks cannot.
    may_write: bool = False
    # Runs no query and takes no snapshot: SET, RESET, SHOW, LOCK, LISTEN, UNLISTEN.
    inert: bool = False
    # Cannot run in a transaction block: maintenance, ALTER SYSTEM, DISCARD ALL, COMMIT PREPARED.
    standalone: bool = False
    # DO and CALL, which can commit inside themselves when no block is open.
    may_commit: bool = False
    likely_commits: bool = False  # CALL, and a DO that speaks of COMMIT, ROLLBACK or CALL
    # The row count in its command tag is the number of rows that it changed.
    counts_rows: bool = False
    frames_rows: bool = False  # COPY TO with a header or trailer, which comes as one more row
    copies_in: bool = False  # COPY FROM STDIN
    truncates: bool = False
    # It may truncate, rewrite, drop, rename or redefine a relation or function that is not in
    # `tables`. The partitions of those tables, and what a routine does inside, do not count.
    restructures: bool = False
    # The loss of data that its text shows, such as "drops table orders"; empty when there is none.
    destroys: str = ""
    doom: Doom | None = None
    may_truncate: bool = False  # a DO that speaks of TRUNCATE, or calls other code
    # The columns that a change of type computes anew, by USING. For a DO that may, ANY_COLUMN.
    recomputes: tuple[str, ...] = ()
    assigns: tuple[str, ...] = ()  # the columns that it sets, if it is one UPDATE
    # It updates a column to something other than a constant, so a second run may go further.
    accumulates: bool = False
    locks_rows: bool = False  # FOR UPDATE and its kin
    holds_cursor: bool = False  # DECLARE ... WITH HOLD, whose query runs during COMMIT
    two_phase: bool = False  # PREPARE TRANSACTION, COMMIT PREPARED, ROLLBACK PREPARED
    # An UPDATE or DELETE, at any depth, whose WHERE is missing or constant.
    missing_where: bool = False
    sweeps: tuple[Sweep, ...] = ()  # each of those that it runs, and each table that it truncates
    setvals: tuple[Setval, ...] = ()  # those that it calls, or that the body of its DO does
    # What hides SQL from the parser, such as "DO" or "query_to_xml"; empty when nothing does.
    hides_sql: str = ""
    # What lifts READ ONLY, or has effects that READ ONLY lets through, such as "lo_unlink".
    escapes_read_only: str = ""

    control: Control = Control.NONE
    chain: bool = False  # AND CHAIN
    # BEGIN's modes as SQL, such as "ISOLATION LEVEL SERIALIZABLE, READ ONLY".
    modes: str = ""
    setting: Setting = Setting.NONE
    # May change client_encoding or standard_conforming_strings.
    changes_dialect: bool = False
    # The settings that it visibly sets or resets, in lower case, but for pgguard.key.
    # "*" stands for all of them, and "?" for one whose name is computed or not yet bound.
    settings: tuple[str, ...] = ()
    set_to: tuple[SetConfig, ...] = ()  # each of them that gets a value, with that value
    # The values that it gives to search_path, as set_config takes them; "?" for one not known.
    search_paths: tuple[str, ...] = ()
    # The n of each $n that gives a set_config its name, or search_path its value: see
    # `prepared.with_bound_settings`.
    setting_parameters: tuple[int, ...] = ()
    # Every call of set_config, when there are such parameters.
    set_configs: tuple[SetConfig, ...] = ()

    naming: Naming = Naming.NONE
    # The savepoint, prepared statement or cursor that it names.
    name: str = ""
    # What PREPARE prepares.
    body: "Statement | None" = None
    # Identifies the text, constants included, that a prepared statement was made from.
    origin: bytes = b""

    tables: tuple[Name, ...] = ()  # every table named, at any depth
    targets: tuple[Name, ...] = ()  # those that it changes
    functions: tuple[Name, ...] = ()  # every function and procedure called
    # Bare names among those that a built-in has too, but not with these arguments in this version.
    namesakes: tuple[str, ...] = ()
    # The last part of every dotted column name, since `t.f` can also be a call of f(t).
    fields: tuple[str, ...] = ()
    # The one routine that it calls, when it does nothing else.
    routine: Name | None = None
    # Set when it creates a temporary relation, or creates or drops only temporary functions.
    temporary: "Temporary | None" = None

    # From a key comment or SET LOCAL pgguard.key.
    key: str = ""
    # The key comment's optional digest, which identifies the work in place of its first write.
    digest: str = ""
    # Why the key that it gives is unusable; such a statement is refused.
    key_problem: str = ""
    # From other comments: the agent's words for an approver, and the request that a replay is of.
    reason: str = ""
    applies: str = ""
    # "receipt", "history" or "preview" for SHOW pgguard.*, which pgguard answers itself.
    shows: str = ""

    @property
    def defines(self) -> bool:
        """It is DDL, administration or maintenance that its text spells out, as a DO's does not."""
        is_utility = self.kind in (Kind.DDL, Kind.ADMIN, Kind.MAINTENANCE)
        return is_utility and not self.may_commit


def copy_of(original: Statement) -> Statement:
    """Compiled, this is far faster than a dataclass's __init__."""
    copy = Statement.__new__(Statement)
    copy.kind = original.kind
    copy.command = original.command
    copy.redacted = original.redacted
    copy.plain = original.plain
    copy.may_write = original.may_write
    copy.inert = original.inert
    copy.standalone = original.standalone
    copy.may_commit = original.may_commit
    copy.likely_commits = original.likely_commits
    copy.counts_rows = original.counts_rows
    copy.frames_rows = original.frames_rows
    copy.copies_in = original.copies_in
    copy.truncates = original.truncates
    copy.restructures = original.restructures
    copy.destroys = original.destroys
    copy.doom = original.doom
    copy.may_truncate = original.may_truncate
    copy.recomputes = original.recomputes
    copy.assigns = original.assigns
    copy.accumulates = original.accumulates
    copy.locks_rows = original.locks_rows
    copy.holds_cursor = original.holds_cursor
    copy.two_phase = original.two_phase
    copy.missing_where = original.missing_where
    copy.sweeps = original.sweeps
    copy.setvals = original.setvals
    copy.hides_sql = original.hides_sql
    copy.escapes_read_only = original.escapes_read_only
    copy.control = original.control
    copy.chain = original.chain
    copy.modes = original.modes
    copy.setting = original.setting
    copy.changes_dialect = original.changes_dialect
    copy.settings = original.settings
    copy.set_to = original.set_to
    copy.search_paths = original.search_paths
    copy.setting_parameters = original.setting_parameters
    copy.set_configs = original.set_configs
    copy.naming = original.naming
    copy.name = original.name
    copy.body = original.body
    copy.origin = original.origin
    copy.tables = original.tables
    copy.targets = original.targets
    copy.functions = original.functions
    copy.namesakes = original.namesakes
    copy.fields = original.fields
    copy.routine = original.routine
    copy.temporary = original.temporary
    copy.key = original.key
    copy.digest = original.digest
    copy.key_problem = original.key_problem
    copy.reason = original.reason
    copy.applies = original.applies
    copy.shows = original.shows
    return copy


@dataclass(frozen=True)
class Temporary:
    """What a statement that defines a temporary object does besides."""

    relation: str = ""  # the name of the one that it creates
    tables: tuple[Name, ...] = ()  # the others that it names, which may have the same name
    targets: tuple[Name, ...] = ()
    # A function's statements; None when they cannot all be read.
    body: tuple[Statement, ...] | None = ()


@dataclass(frozen=True)
class Problem:
    """Why a text cannot be judged."""

    too_large: bool
    detail: str  # for the client alone: it may quote the text
    position: int = 0  # in characters from 1; 0 when there is none


@dataclass(unsafe_hash=True)
class Script:
    """The text of one Query or Parse message.

    With a `problem`, the statements are guesses from leading keywords. They never run; they tell
    whether the text meant to write, make a setting or leave a transaction open.
    """

    statements: tuple[Statement, ...]
    # With two or more statements, the byte offset at which each ends. The pieces tile the text.
    ends: tuple[int, ...] = ()
    problem: Problem | None = None


@dataclass(frozen=True)
class Dialect:
    """What decides how the server reads text."""

    encoding: str = "UTF8"  # as ParameterStatus reports client_encoding
    standard_strings: bool = True
    version: int = NEWEST_VERSION  # from `versions.major_version`
