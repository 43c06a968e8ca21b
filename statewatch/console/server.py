"""Starting the console."""

import gc
import socket

import structlog
import uvicorn

from statewatch.config.settings import Address
from statewatch.console.access import Access
from statewatch.console.app import build_app
from statewatch.core.errors import BadInput
from statewatch.telemetry.logs import configure_logging


def serve_console(ledger: str, listen: Address, access: Access) -> None:
    """Until SIGINT or SIGTERM."""
    configure_logging("info")
    application = build_app(ledger, access)
    gc.freeze()  # or some page would pay for a collection over all that was imported
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        listener = socket.create_server(listen, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise BadInput(f"Cannot listen on {listen}: {cause}. Choose another --listen.") from None
    # Only Access may believe a forwarded header, so uvicorn is told to leave them alone.
    config = uvicorn.Config(
        application,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=5,
    )
    bound = Address(listen.host, listener.getsockname()[1])
    structlog.get_logger().info("ready", url=f"http://{bound}")
    uvicorn.Server(config).run([listener])
