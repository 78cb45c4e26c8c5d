"""An ErrorResponse by the names of its fields."""

from pgguard.wire.backend import ErrorResponse, NoticeResponse

SEVERITY = b"S"
PORTABLE_SEVERITY = b"V"
SQLSTATE = b"C"
MESSAGE = b"M"
DETAIL = b"D"
POSITION = b"P"
CONSTRAINT = b"n"
ROUTINE = b"R"


def warning(sqlstate: bytes, message: bytes) -> bytes:
    fields = {
        SEVERITY: b"WARNING",
        PORTABLE_SEVERITY: b"WARNING",
        SQLSTATE: sqlstate,
        MESSAGE: message,
    }
    return NoticeResponse.build(fields=[{"code": code, "value": fields[code]} for code in fields])


class Error:
    def __init__(self, fields: dict[bytes, bytes]) -> None:
        self.fields = fields

    @classmethod
    def parse(cls, frame: bytes) -> "Error":
        return cls({field.code: field.value for field in ErrorResponse.parse(frame).fields})

    @classmethod
    def new(cls, sqlstate: str, message: bytes, *, fatal: bool) -> "Error":
        severity = b"FATAL" if fatal else b"ERROR"
        return cls(
            {
                SEVERITY: severity,
                PORTABLE_SEVERITY: severity,
                SQLSTATE: sqlstate.encode(),
                MESSAGE: message,
            }
        )

    @property
    def sqlstate(self) -> str:
        return self.fields.get(SQLSTATE, b"").decode("ascii", "replace")[:5]

    @property
    def message(self) -> bytes:
        return self.fields.get(MESSAGE, b"")

    @property
    def fatal(self) -> bool:
        severity = self.fields.get(PORTABLE_SEVERITY) or self.fields.get(SEVERITY)
        # A pooler that has lost its server may say ERROR; unlike Postgres, it names no routine.
        from_pooler = self.sqlstate.startswith("08") and ROUTINE not in self.fields
        return severity in (b"FATAL", b"PANIC") or from_pooler

    def field(self, code: bytes) -> bytes:
        return self.fields.get(code, b"")

    def set_field(self, code: bytes, value: bytes) -> None:
        self.fields[code] = value

    def drop_field(self, code: bytes) -> None:
        self.fields.pop(code, None)

    def append(self, suffix: bytes) -> None:
        self.fields[MESSAGE] = self.message + suffix

    def shift(self, characters: int) -> None:
        """Move the cursor position, when the server was sent only a later part of the text."""
        position = self.fields.get(POSITION, b"")
        if position.isdigit() and len(position) < 12:
            self.fields[POSITION] = b"%d" % (int(position) + characters)

    def build(self) -> bytes:
        # A NUL would end the field early and let the rest pose as other fields.
        return ErrorResponse.build(
            fields=[
                {"code": code, "value": value.replace(b"\0", b"?")}
                for code, value in self.fields.items()
            ]
        )
