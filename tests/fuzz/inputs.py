"""Turns the fuzzer's bytes into decisions, and output into messages."""

import struct


class Choices:
    """Once the bytes run out, every choice is the first one."""

    def __init__(self, data):
        self._data = data
        self._position = 0

    @property
    def exhausted(self):
        return self._position >= len(self._data)

    def take(self, count):
        self._position += count
        return self._data[self._position - count : self._position]

    def rest(self):
        return self.take(len(self._data))

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 2)) % limit

    def pick(self, options):
        return options[self.below(len(options))]


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Frames:
    """Cuts a stream into messages, with none of pgguard's code."""

    def __init__(self):
        self.partial = bytearray()

    def feed(self, data):
        self.partial += data
        while len(self.partial) >= 5:
            (length,) = struct.unpack_from("!I", self.partial, 1)
            assert 4 <= length <= 1 << 30, f"a frame has the length {length}"
            if len(self.partial) <= length:
                return
            kind, body = chr(self.partial[0]), bytes(self.partial[5 : length + 1])
            del self.partial[: length + 1]
            yield kind, body
