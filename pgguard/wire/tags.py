"""Message tags as numbers, for the scanners. The two directions reuse letters."""

from typing import Final

QUERY: Final = 0x51  # Q
PARSE: Final = 0x50  # P
BIND: Final = 0x42  # B
DESCRIBE: Final = 0x44  # D
EXECUTE: Final = 0x45  # E
CLOSE: Final = 0x43  # C
FLUSH: Final = 0x48  # H
SYNC: Final = 0x53  # S
FUNCTION_CALL: Final = 0x46  # F
COPY_FAIL: Final = 0x66  # f
TERMINATE: Final = 0x58  # X

COPY_DATA: Final = 0x64  # d
COPY_DONE: Final = 0x63  # c

PARSE_COMPLETE: Final = 0x31  # 1
BIND_COMPLETE: Final = 0x32  # 2
CLOSE_COMPLETE: Final = 0x33  # 3
PARAMETER_DESCRIPTION: Final = 0x74  # t
ROW_DESCRIPTION: Final = 0x54  # T
NO_DATA: Final = 0x6E  # n
DATA_ROW: Final = 0x44  # D
COMMAND_COMPLETE: Final = 0x43  # C
EMPTY_QUERY: Final = 0x49  # I
PORTAL_SUSPENDED: Final = 0x73  # s
FUNCTION_RESULT: Final = 0x56  # V
COPY_IN: Final = 0x47  # G
COPY_OUT: Final = 0x48  # H
ERROR: Final = 0x45  # E
NOTICE: Final = 0x4E  # N
NOTIFICATION: Final = 0x41  # A
PARAMETER_STATUS: Final = 0x53  # S
READY: Final = 0x5A  # Z

# What Describe and Close apply to.
STATEMENT: Final = 0x53  # S
PORTAL: Final = 0x50  # P

# The transaction status in ReadyForQuery.
IDLE: Final = 0x49  # I
IN_TRANSACTION: Final = 0x54  # T
IN_FAILED_TRANSACTION: Final = 0x45  # E
