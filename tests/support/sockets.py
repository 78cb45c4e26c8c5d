"""What the kernel knows of a loopback connection."""

from pathlib import Path

from support import wait_until


def wait_until_read(client):
    """Wait until the process at the other end has read all that a `wire.Client` sent."""
    ours, theirs = (f":{end[1]:04X}" for end in (client.socket.getsockname(), client.address))

    def unread():
        total = 0
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, remote, _, queues, *_ = line.split()
            unsent, received = (int(queue, 16) for queue in queues.split(":"))
            total += unsent * (local.endswith(ours) and remote.endswith(theirs))
            total += received * (local.endswith(theirs) and remote.endswith(ours))
        return total

    wait_until(lambda: not unread(), "the request to be read")
