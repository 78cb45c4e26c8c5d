"""Messages that a client sends once it has started up."""

from construct import Bytes, GreedyBytes, If, Int16ub, Int32sb, Int32ub, PrefixedArray, Struct, this

from pgguard.wire.layout import Message, String

# A length of -1 is NULL.
Value = Struct("length" / Int32sb, "data" / If(this.length >= 0, Bytes(this.length)))

Parse = Message("Parse", b"P", name=String, sql=String, types=PrefixedArray(Int16ub, Int32ub))
Bind = Message(
    "Bind",
    b"B",
    portal=String,
    statement=String,
    formats=PrefixedArray(Int16ub, Int16ub),
    values=PrefixedArray(Int16ub, Value),
    result_formats=PrefixedArray(Int16ub, Int16ub),
)
Execute = Message("Execute", b"E", portal=String, max_rows=Int32ub)
Close = Message("Close", b"C", target=Bytes(1), name=String)
Flush = Message("Flush", b"H")
Sync = Message("Sync", b"S")
CopyFail = Message("CopyFail", b"f", reason=String)
Terminate = Message("Terminate", b"X")

Password = Message("PasswordMessage", b"p", password=String)
SaslInitialResponse = Message(
    "SASLInitialResponse", b"p", mechanism=String, length=Int32sb, data=GreedyBytes
)
SaslResponse = Message("SASLResponse", b"p", data=GreedyBytes)
