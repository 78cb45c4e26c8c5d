"""One client's session, with no I/O and no clock: bytes and times in, bytes and events out.

`machine` is the way in. The client's messages drive one generator, which yields whenever it must
wait; the server's replies are matched against a queue of those that are due. One request is in
flight at a time, so every plan rests on what the server has confirmed.

`context` lists the objects that hold state. Only the module that declares a field changes it.
"""
