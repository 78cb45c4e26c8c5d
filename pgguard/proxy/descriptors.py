"""Reads and writes of a plain, non-blocking socket. A compiled build has descriptors.c instead."""

import os

READ_BYTES = 65_536


def receive(descriptor: int) -> bytes:
    return os.read(descriptor, READ_BYTES)


def send(descriptor: int, data: bytes | memoryview) -> int:
    return os.write(descriptor, data)
