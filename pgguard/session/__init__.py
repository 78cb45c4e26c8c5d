"""One client's session, with no I/O and no clock: bytes and times in, bytes and events out.

`machine` is the way in. The client's messages drive one generator, which yields whenever it must
wait; the server's replies are matched against the queue in `expected`. One request is in flight at
a time, so every verdict rests on what the server has confirmed.
"""
