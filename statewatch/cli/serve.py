"""`statewatch serve` and `statewatch wrap`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from statewatch.cli._shared import ConfigOption, GatedDatabaseOption, PoliciesOption, SidecarLedger

if TYPE_CHECKING:
    from statewatch.config.settings import Settings

WRAPPED = "wrapped"  # the name of the wrapped server, under `mcp` in the config
_LISTENERS = ("pg_listen", "http_listen", "metrics_listen")


def _text(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


ModeOption = Annotated[
    str | None, _text("observe", "The emergency switch: every policy only observes.")
]
CaptureOption = Annotated[
    str | None, _text("gate|wal", "Stand in the write path, or read the WAL.")
]
Agent = Annotated[str | None, _text("NAME", "The agent label of metrics and the ledger.")]
AttributionOption = Annotated[str | None, _text("serial|tagged", "How SQL is matched to its run.")]
Unattributed = Annotated[str | None, _text("judge|block", "What becomes of a write with no run.")]
PgListen = Annotated[str | None, _text("HOST:PORT", "For SQL; serve uses 127.0.0.1:6432.")]
HttpListen = Annotated[
    str | None, _text("HOST:PORT", "For MCP and runs; serve uses 127.0.0.1:8400.")
]
HttpTlsCert = Annotated[str | None, _text("FILE", "A PEM certificate chain, for HTTPS there.")]
HttpTlsKey = Annotated[str | None, _text("FILE", "Its private key, unless that file holds it.")]
MetricsListen = Annotated[str | None, _text("HOST:PORT", "For metrics; serve uses 127.0.0.1:9464.")]


def register(app: typer.Typer) -> None:
    app.command()(serve)
    app.command(context_settings={"allow_interspersed_args": False})(wrap)


def serve(
    context: typer.Context,
    config: ConfigOption = None,
    database: GatedDatabaseOption = None,
    ledger: SidecarLedger = None,
    capture: CaptureOption = None,
    policies: PoliciesOption = None,
    mode: ModeOption = None,
    mcp: Annotated[
        list[str] | None, _text("NAME=URL", "A tool server, served at /mcp/NAME. Repeatable.")
    ] = None,
    agent: Agent = None,
    attribution: AttributionOption = None,
    unattributed: Unattributed = None,
    pg_listen: PgListen = None,
    http_listen: HttpListen = None,
    http_tls_cert: HttpTlsCert = None,
    http_tls_key: HttpTlsKey = None,
    metrics_listen: MetricsListen = None,
) -> None:
    """Run the sidecar.

    Each flag is also a key of the config file and a STATEWATCH_* variable.
    """
    _run(_settings(config, context.params))


def wrap(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    config: ConfigOption = None,
    database: GatedDatabaseOption = None,
    ledger: SidecarLedger = None,
    capture: CaptureOption = None,
    policies: PoliciesOption = None,
    mode: ModeOption = None,
    workflow: Annotated[str | None, _text("NAME", "The workflow of calls that name none.")] = None,
    agent: Agent = None,
    attribution: AttributionOption = None,
    unattributed: Unattributed = None,
    pg_listen: PgListen = None,
    http_listen: HttpListen = None,
    http_tls_cert: HttpTlsCert = None,
    http_tls_key: HttpTlsKey = None,
    metrics_listen: MetricsListen = None,
) -> None:
    """Run the sidecar as a stdio MCP server around COMMAND.

    COMMAND gets the gate's address as DATABASE_URL. Listeners take free ports by default.
    """
    from statewatch.config.settings import Address

    server = {"command": command} | ({"workflow": workflow} if workflow else {})
    settings = _settings(config, {**context.params, "mcp": {WRAPPED: server}})
    free = {n: Address("127.0.0.1", 0) for n in _LISTENERS if n not in settings.model_fields_set}
    _run(settings.model_copy(update=free), wrapped=True)


def _settings(config: Path | None, flags: Mapping[str, Any]) -> "Settings":
    from statewatch.config.loading import load_settings

    own = ("config", "command", "workflow")
    return load_settings(config, {k: v for k, v in flags.items() if k not in own})


def _run(settings: "Settings", *, wrapped: bool = False) -> None:
    import uvloop

    from statewatch.mcp.wrap import serve_stdio
    from statewatch.sidecar import Sidecar
    from statewatch.telemetry.logs import configure_logging

    async def main() -> int:
        sidecar = Sidecar(settings)
        return await sidecar.run((lambda relay: serve_stdio(relay, WRAPPED)) if wrapped else None)

    configure_logging(settings.log_level)
    raise typer.Exit(uvloop.run(main()))
