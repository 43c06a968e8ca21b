import resource

import pytest

from benchmarks.drill.proxy import Proxy

MEMORY_CAP = 512 << 20


@pytest.fixture(scope="module")
def proxy(cluster):
    with Proxy(cluster.port) as started:
        yield started


@pytest.fixture(scope="module")
def serve_capped(serve_module):
    """Like `serve_module`, but an allocation past the cap fails, and with it the test."""

    def serve(app, *policies, **config):
        sidecar = serve_module(app, *policies, **config)
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        return sidecar

    return serve
