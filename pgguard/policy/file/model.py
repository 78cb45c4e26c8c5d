"""The policy file's schema. The JSON Schema and the reference in the docs follow it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from pgguard.policy.file.check_queries import one_query
from pgguard.policy.file.identity import PLACEHOLDER, Claims, IssuerUrl, PinnedSettings, SettingName
from pgguard.policy.file.patterns import NAME_BYTES, denying, is_exact, split
from pgguard.policy.file.values import (
    ColumnName,
    ColumnPattern,
    Count,
    DeniedFunction,
    Duration,
    FunctionPattern,
    Label,
    LoginPattern,
    Many,
    MaskedColumn,
    SchemaName,
    SettingPattern,
    Size,
    Some,
    TableName,
    TablePattern,
)
from pgguard.wire.conninfo import parse_url


def _server_url(url: str) -> str:
    parse_url(url)
    return url


ServerUrl = Annotated[str, AfterValidator(_server_url)]
KindName = Literal["read", "write", "ddl", "admin", "maintenance"]
Query = Annotated[str, AfterValidator(one_query)]

ALL_KINDS: Final[tuple[KindName, ...]] = ("read", "write", "ddl", "admin", "maintenance")
CHECK_FORMS: Final = ("unchanged", "before", "after", "together", "conserves")


class Table(BaseModel):
    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
    )


def _require_distinct(names: Iterable[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{what} {name!r} appears {count} times")


class Check(Table):
    """A condition on the data, which a transaction must meet before it may commit."""

    name: Label
    """Shown to the agent when the check fails, and in receipts."""
    tables: Some[TableName]
    """The check applies to a transaction that changed one of these."""
    unchanged: Query | None = None
    """A query whose value must be the same before the first write and before COMMIT."""
    before: Query | None = None
    """A query that must be true before the first write."""
    after: Query | None = None
    """A query that must be true before COMMIT."""
    together: bool = False
    """Every table listed must be changed."""
    conserves: ColumnName | None = None
    """A numeric column whose sum over the tables must not change. Needs journal = true."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = [form for form in CHECK_FORMS if getattr(self, form)]
        if len(given) != 1:
            raise ValueError(
                "a check needs exactly one of unchanged, before, after, conserves and "
                f"together = true; this has {' and '.join(given) or 'none'}"
            )
        _require_distinct(self.tables, "the table")
        if self.together and len(self.tables) < 2:
            raise ValueError("together needs two or more tables; with one it could never fail")
        return self


class Issuer(Table):
    """Who signs the tokens that logins may give as their password."""

    name: Label
    """What a profile's issuer calls it. With no url, it is also the tokens' iss."""
    url: IssuerUrl | None = None
    """The tokens' iss. Unless keys is given, the keys come from its OpenID discovery."""
    keys: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")] | None = None
    """A file of PEM public keys or a JWKS, relative to the policy file."""
    audience: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=1000)]
    """What a token's aud must hold."""

    @property
    def iss(self) -> str:
        return self.url or self.name

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if not (self.url or self.keys):
            raise ValueError("an issuer needs a url, for OpenID discovery, or a file of keys")
        return self


class Profile(Table):
    """The rules for the logins that it matches."""

    name: Label
    """Names the profile in refusals, metrics and the audit log."""
    users: Some[LoginPattern] = ("*",)
    """Login roles that it applies to, as patterns with * and ?."""
    databases: Some[LoginPattern] = ("*",)
    """Databases that it applies to, as patterns with * and ?."""
    mode: Literal["enforce", "observe"] = "enforce"
    """With observe, nothing is changed, and what would be refused is counted and logged."""
    upstream: ServerUrl | None = None
    """The server for these logins, as postgresql://HOST:PORT, in place of --upstream."""
    issuer: Label | None = None
    """The password must be a token from this [[issuer]]. pgguard then logs in from --passfile."""
    claims: Claims | None = None
    """What the token must hold. Without it, the token's role must be the login's."""
    settings: PinnedSettings | None = None
    """Custom settings that the client cannot change, each as fixed text or with a {claim}."""
    audit_settings: Many[SettingName] = ()
    """Custom settings whose values are recorded, such as "app.end_user"."""
    autocommit_writes: Literal["refuse", "single", "allow"] = "refuse"
    """Writes outside BEGIN: refuse all, run one per request, or run all."""
    routines: Many[FunctionPattern] = ()
    """Functions and procedures that are a whole unit of work, so that they need no BEGIN."""
    autocommit_tables: Many[TablePattern] = ()
    """A framework's own tables, whose statements need no BEGIN or key and spend no retries."""
    phantom_transactions: Literal["refuse", "allow"] = "refuse"
    """Whether to refuse a COMMIT right after a second BEGIN, as a tool that wraps calls sends."""
    isolation: Literal["repeatable read", "serializable"] | None = None
    """The least isolation level of a transaction. Without it, the client's is never changed."""
    recovery: Literal["rollback", "savepoint", "off"] = "rollback"
    """What pgguard does about a failed transaction."""
    savepoint_grace: Duration = Field(default="10s")  # type: ignore[assignment]
    """How long a client with a savepoint open has to recover by itself."""
    failed_commit: Literal["error", "silent"] = "error"
    """Whether COMMIT of a failed writing transaction is an error, or Postgres's ROLLBACK tag."""
    annotate_errors: bool = True
    """Add to each error from Postgres what was kept and what to do next."""
    require_key: bool = False
    """Refuse a writing transaction that has no idempotency key."""
    duplicate_window: Duration | None = None
    """Roll back the same text, sent again within this time, if it would compound its effect."""
    scope_settings: Many[SettingPattern] = ("*.*",)
    """Custom settings, such as a tenant's id, whose values make the same SQL different work."""
    journal: bool = False
    """Record the rows that this profile changes in watched tables, so that work can be undone."""
    max_rows_changed: Count | None = None
    """The most rows that a transaction may change, triggers and cascades included."""
    destructive: Literal["allow", "approve", "refuse"] = "allow"
    """What happens to a drop, a truncation, a change of type, or UPDATE or DELETE with no WHERE."""
    irreversible: Literal["allow", "approve", "refuse"] = "allow"
    """What happens to work that overwrites or removes data which pgguard cannot bring back."""
    keep_destroyed: Size = Field(default="256MB")  # type: ignore[assignment]
    """The most that a transaction has copied ahead of a DROP, TRUNCATE or change of type."""
    approve_above_rows: Count | None = None
    """A transaction that changes more rows needs approval, triggers and cascades included."""
    approve_above_rows_per_hour: Count | None = None
    """The most rows that a role may change in an hour without approval."""
    approve_additions: bool = True
    """Whether inserts, and updates that fill a new column, count towards those two limits."""
    approve_tables: Many[TablePattern] = ()
    """Any change to one of these tables, by any route, needs approval."""
    approval_expires: Duration = Field(default="24h")  # type: ignore[assignment]
    """How long a request can be decided, and its approval used."""
    approval_ignores: Many[ColumnPattern] = ()
    """Columns whose new values may differ when approved work is sent again, as table.column."""
    apply_approved: bool = False
    """pgguard itself runs approved work, where its --passfile has the role's login."""
    allow: Many[KindName] = ALL_KINDS
    """The kinds of statement that may run."""
    temporary_objects: bool = False
    """Admit temporary tables, views and functions, even without "ddl"."""
    search_path: Some[SchemaName] | None = None
    """The schemas in which bare names are looked up, whatever the role or client sets."""
    tables: Some[TablePattern] | None = None
    """The only tables that statements may name, as schema.table patterns."""
    write_tables: Many[TablePattern] | None = None
    """The only tables that statements may write to, among those that they may name."""
    deny_tables: Many[TablePattern] = ()
    """Tables that no statement may name, as schema.table patterns."""
    deny_functions: Many[DeniedFunction] = ()
    """Functions and procedures that no statement may call."""
    mask: Many[MaskedColumn] = ()
    """Columns whose values the agent never sees, as schema.table.column patterns."""
    mask_lookup: Many[MaskedColumn] = ()
    """Those of the masked columns that may be searched for an exact value."""
    require_where: bool = False
    """UPDATE and DELETE need a WHERE that is not a constant."""
    max_rows_returned: Count | None = None
    """A larger result is an error; it is never silently shortened."""
    max_bytes_returned: Size | None = None
    """A result of more bytes is an error, however few its rows."""
    lock_timeout: Duration | None = None
    """The longest that a statement may wait for a lock. SET can shorten it, but not lift it."""
    statement_timeout: Duration | None = None
    """The longest that a statement may run. SET cannot lift it."""
    idle_in_transaction_timeout: Duration | None = None
    """The longest that a transaction may sit idle. SET cannot lift it."""
    transaction_timeout: Duration | None = None
    """The longest that a transaction may stay open. SET cannot lift it."""
    retry_attempts: Count | None = None
    """The most consecutive failed attempts that an agent may make."""
    retry_elapsed: Duration | None = None
    """The longest that an agent may keep failing, from the first of its failed attempts."""
    retry_cooldown: Duration = Field(default="1m")  # type: ignore[assignment]
    """How long an agent is refused once its retry budget is spent."""
    retry_scope: Literal["agent", "session"] = "agent"
    """Whether an agent's connections share one retry budget, or each has its own."""
    checks: Many[Check] = Field(default=(), alias="check")
    """Conditions on the data, each in its own [[profile.check]] table."""

    @property
    def read_only(self) -> bool:
        return {"write", "ddl", "admin"}.isdisjoint(self.allow)

    @property
    def asks(self) -> bool:
        """Whether some work needs a person's approval."""
        by_size = self.approve_above_rows or self.approve_above_rows_per_hour
        wanted = (
            by_size or self.approve_tables or "approve" in (self.destructive, self.irreversible)
        )
        return bool(wanted) and not self.read_only

    @model_validator(mode="after")
    def _identifies(self) -> Self:
        if self.claims is not None and not self.claims:
            raise ValueError(
                "claims is empty; leave it out, and a token's role must be the login's"
            )
        if self.issuer is None and self.claims:
            raise ValueError("claims are a token's; add issuer")
        if self.issuer is None and any(map(PLACEHOLDER.search, (self.settings or {}).values())):
            raise ValueError("settings takes a {claim} from a token; add issuer")
        if self.mode == "observe" and (self.settings or self.audit_settings):
            key = "settings" if self.settings else "audit_settings"
            raise ValueError(f'{key} needs statements of pgguard\'s own, so mode must be "enforce"')
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_distinct((check.name for check in self.checks), "the check name")
        _require_distinct(self.search_path or (), "in search_path, the schema")
        for key in ("tables", "write_tables", "autocommit_tables"):
            _require_undenied(key, getattr(self, key) or (), "deny_tables", self.deny_tables)
        _require_undenied("routines", self.routines, "deny_functions", self.deny_functions)
        for entry in filter(is_exact, self.mask_lookup):
            if not any(fnmatchcase(entry.lower(), each.lower()) for each in self.mask):
                raise ValueError(f"mask_lookup lists {entry!r}, which mask does not; add it there")
        if self.mask_lookup and not self.mask:
            raise ValueError("mask_lookup names masked columns, but mask lists none")
        if self.read_only:
            for key in (
                "routines",
                "write_tables",
                "autocommit_tables",
                "temporary_objects",
                "require_key",
                "duplicate_window",
                "journal",
                "max_rows_changed",
                "approve_above_rows",
                "approve_above_rows_per_hour",
                "approve_tables",
                "checks",
            ):
                if getattr(self, key):
                    raise ValueError(
                        f"{file_key(key)} governs writes, but allow permits none; "
                        'remove it, or add "write" to allow'
                    )
        if self.irreversible != "allow" and not self.journal:
            raise ValueError(
                "irreversible goes by what the journal keeps; add journal = true, or remove it"
            )
        for check in self.checks:
            if check.conserves and not self.journal:
                raise ValueError(
                    f"the check {check.name!r} has conserves, which reads the journal; "
                    "add journal = true"
                )
        return self


def file_key(attribute: str) -> str:
    """How the file spells an attribute of `Profile`."""
    return Profile.model_fields[attribute].alias or attribute


def _require_undenied(key: str, entries: Iterable[str], deny_key: str, deny: Sequence[str]) -> None:
    denied = denying(deny)
    # An entry's own wildcards are matched as text. A * covers them, but a ? would by accident.
    only_stars = not any("?" in pattern for pattern in deny)
    for entry in entries:
        if (only_stars or is_exact(entry)) and denied.surely(*split(entry.lower())):
            raise ValueError(f"{key} lists {entry!r}, but {deny_key} denies all of it")


class PolicyFile(Table):
    """A pgguard policy. The first profile that matches a login applies."""

    version: Annotated[int, Field(ge=1, le=1)]
    """The version of the file format."""
    profiles: Some[Profile] = Field(alias="profile")
    """Each in its own [[profile]] table. A login that matches none is refused."""
    issuers: Many[Issuer] = Field(default=(), alias="issuer")
    """Each in its own [[issuer]] table."""

    def issuer_of(self, profile: Profile) -> Issuer | None:
        return next((each for each in self.issuers if each.name == profile.issuer), None)

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        _require_distinct((issuer.name for issuer in self.issuers), "the issuer name")
        for profile in self.profiles:
            if profile.issuer is not None and self.issuer_of(profile) is None:
                raise ValueError(
                    f"the profile {profile.name!r} has issuer = {profile.issuer!r}, but no "
                    "[[issuer]] has that name"
                )
        _require_distinct((profile.name for profile in self.profiles), "the profile name")
        return self

    def match(self, user: str, database: str) -> Profile | None:
        user, database = _as_postgres_reads(user), _as_postgres_reads(database)
        for profile in self.profiles:
            if _any_match(user, profile.users) and _any_match(database, profile.databases):
                return profile
        return None


class Policy(PolicyFile):
    hash: str
    """The file's SHA-256 in hexadecimal, or "default" when there is no file."""


def _as_postgres_reads(name: str) -> str:
    """Without this, a login could miss its profile by padding a name of full length."""
    return name.encode(errors="replace")[:NAME_BYTES].decode(errors="ignore")


def _any_match(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
