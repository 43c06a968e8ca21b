"""A PgBouncer in front of a test cluster."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from statewatch.database.cluster import free_port
from tests.support.application import PASSWORD
from tests.support.sidecar import eventually

CONFIG = """
[databases]
{databases}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
"""


@contextmanager
def pgbouncer(cluster, databases, logins):
    """Yields its port. `databases` are the lines of that section of its config."""
    program, port = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"), free_port()
    assert program, "PgBouncer is not installed; `make test-all` installs it"
    passwords = "".join(f'"{login}" "{PASSWORD}"\n' for login in logins)
    users = cluster.write_file(f"pgbouncer-{port}.users", passwords.encode())
    config = CONFIG.format(databases=databases, port=port, users=users)
    path = cluster.write_file(f"pgbouncer-{port}.ini", config.encode())
    account = {"user": "nobody"} if os.geteuid() == 0 else {}

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-q", path], **account) as process:
        try:
            eventually(listens)
            yield port
        finally:
            process.kill()
