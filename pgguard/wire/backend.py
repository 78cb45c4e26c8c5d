"""Messages that a server sends."""

from construct import (
    Bytes,
    Const,
    GreedyBytes,
    GreedyRange,
    Int16sb,
    Int16ub,
    Int32sb,
    Int32ub,
    NoneOf,
    PrefixedArray,
    Struct,
)

from pgguard.wire.frames import frame
from pgguard.wire.layout import Message, String
from pgguard.wire.tags import PARAMETER_STATUS

AUTHENTICATION_OK = 0
AUTHENTICATION_CLEARTEXT = 3
AUTHENTICATION_MD5 = 5
AUTHENTICATION_GSS = 7
AUTHENTICATION_GSS_CONTINUE = 8
AUTHENTICATION_SSPI = 9
AUTHENTICATION_SASL = 10
AUTHENTICATION_SASL_CONTINUE = 11
AUTHENTICATION_SASL_FINAL = 12
TEXT_OID = 25

Field = Struct("code" / NoneOf(Bytes(1), [b"\0"]), "value" / String)
Column = Struct(
    "name" / String,
    "table" / Int32ub,
    "column" / Int16sb,
    "type" / Int32ub,
    "size" / Int16sb,
    "modifier" / Int32sb,
    "format" / Int16ub,
)

Authentication = Message("Authentication", b"R", method=Int32ub, data=GreedyBytes)
BackendKeyData = Message("BackendKeyData", b"K", key=GreedyBytes)
ParameterStatus = Message("ParameterStatus", b"S", name=String, value=String)
ReadyForQuery = Message("ReadyForQuery", b"Z", status=Bytes(1))
ErrorResponse = Message("ErrorResponse", b"E", fields=GreedyRange(Field), end=Const(b"\0"))
NoticeResponse = Message("NoticeResponse", b"N", fields=GreedyRange(Field), end=Const(b"\0"))
BindComplete = Message("BindComplete", b"2")
ParameterDescription = Message("ParameterDescription", b"t", types=PrefixedArray(Int16ub, Int32ub))
RowDescription = Message("RowDescription", b"T", columns=PrefixedArray(Int16ub, Column))
CommandComplete = Message("CommandComplete", b"C", tag=String)


def parameter_status(name: bytes, value: bytes) -> bytes:
    """Every login sends some, and construct would take a tenth of its time for them."""
    return frame(PARAMETER_STATUS, b"%b\0%b\0" % (name, value))


def text_column(name: bytes, format_code: int) -> bytes:
    """The RowDescription of a result with one column of text."""
    column = {"name": name, "table": 0, "column": 0, "type": TEXT_OID, "size": -1, "modifier": -1}
    return RowDescription.build(columns=[{**column, "format": format_code}])
