"""`statewatch console`"""

import os
import re
from typing import Annotated, Any

import typer

from statewatch.cli._shared import LedgerOption
from statewatch.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command(short_help="Serve the web console over the ledger.")(console)


def _option(variable: str, metavar: str | None, help_text: str, *names: str) -> Any:
    envvar = f"STATEWATCH_CONSOLE_{variable}"
    return typer.Option(*names, envvar=envvar, metavar=metavar, help=help_text)


def _people(context: typer.Context, option: str, variable: str) -> list[str]:
    """Typer splits a variable at every space, also inside a name, so it is read again here."""
    source = context.get_parameter_source(option)
    if not source or source.name != "ENVIRONMENT":
        return list(context.params[option] or ())
    text = os.environ[f"STATEWATCH_CONSOLE_{variable}"]
    return re.sub(r"(=[^\s,]+)\s", r"\1,", text).splitlines()  # a space after a token separates


def console(
    context: typer.Context,
    ledger: LedgerOption,
    listen: Annotated[
        str, _option("LISTEN", "HOST:PORT", "Port 0 picks a free one.")
    ] = "127.0.0.1:8480",
    viewer: Annotated[
        list[str] | None,
        _option("VIEWERS", "NAME=TOKEN", "A person who may read. Repeatable."),
    ] = None,
    approver: Annotated[
        list[str] | None,
        _option("APPROVERS", "NAME=TOKEN", "A person who may also approve and deny. Repeatable."),
    ] = None,
    trusted_proxy: Annotated[
        list[str] | None,
        _option("TRUSTED_PROXIES", "NETWORK", "A proxy that names its users. Repeatable."),
    ] = None,
    identity_header: Annotated[
        str, _option("IDENTITY_HEADER", "HEADER", "Where that proxy puts the name.")
    ] = "X-Forwarded-User",
    proxy_approver: Annotated[
        list[str] | None,
        _option("PROXY_APPROVERS", "GLOB", "Its users who may approve; the rest are viewers."),
    ] = None,
    anonymous: Annotated[
        bool,
        _option("ANONYMOUS", None, "On loopback, let anyone read without a token.", "--anonymous"),
    ] = False,
) -> None:
    """Serve the web console: runs, blocked commits, approvals, reliability and the chain.

    With no token and no proxy it is read-only, and listens on loopback alone.
    """
    from statewatch.config.settings import parse_address
    from statewatch.console.access import Access, AccessOptions

    try:
        address = parse_address(listen)
    except ValueError as error:
        raise BadInput(f"--listen: {error}.") from None
    options = AccessOptions(
        viewers=_people(context, "viewer", "VIEWERS"),
        approvers=_people(context, "approver", "APPROVERS"),
        trusted_proxies=trusted_proxy or (),
        identity_header=identity_header,
        proxy_approvers=_people(context, "proxy_approver", "PROXY_APPROVERS"),
        anonymous=anonymous,
    )
    access = Access(options, address)

    from statewatch.console.server import serve_console

    serve_console(ledger, address, access)
