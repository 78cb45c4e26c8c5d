import fcntl
import socket
import sys
from contextlib import suppress

import pytest

from support.postgres import start_server
from support.proxy import Guard, Process, policy_toml

SIOCGIFADDR = 0x8915
HBA = [
    "host all by_md5 127.0.0.1/32 md5",
    "host all by_password 127.0.0.1/32 password",
    "host all trusted 127.0.0.1/32 trust",
    "hostnossl all only_tls 127.0.0.1/32 reject",
    "hostssl all never_tls 127.0.0.1/32 reject",
]


@pytest.fixture(scope="session")
def varied_postgres(certificates):
    """It speaks TLS, and has a role for each line of HBA."""
    with start_server(hba=HBA, tls=(certificates.cert, certificates.key)) as server:
        for line in HBA:
            server.create_role(line.split()[2])
        server.execute(
            "SET password_encryption = md5;"
            f"ALTER ROLE by_md5 PASSWORD '{server.password('by_md5')}'"
        )
        yield server


@pytest.fixture
def tls_db(new_db, varied_postgres):
    return new_db(varied_postgres)


@pytest.fixture(scope="session")
def processes():
    running = {}
    yield running
    for process in running.values():
        process.close()


@pytest.fixture
def serve(processes, tmp_path_factory):
    """`serve(db, *flags)` is like `guard`, but tests that ask for the same flags share one."""
    used = []

    def lend(db, *flags, query=""):
        key = (db.server.url + query, *flags)
        if key not in processes:
            audit_file = tmp_path_factory.mktemp("proxy") / "audit.jsonl"
            audit_file.touch()
            processes[key] = Process(
                key[0], policy=policy_toml(), flags=flags, audit_file=audit_file
            )
        used.append(processes[key])
        return Guard(processes[key], db, True, processes[key].log_size())

    yield lend
    for process in used:
        assert process.child.running
        assert not process.crashes()


@pytest.fixture
def either(certificates):
    """The flags of a proxy that takes clients with TLS and without."""
    return (*certificates.flags, "--allow-plaintext-clients")


@pytest.fixture
def own_address():
    """An address of this machine that is not loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if answer[20] != 127:
                    return socket.inet_ntoa(answer[20:24])
    return pytest.skip("this machine has only loopback addresses")


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]
