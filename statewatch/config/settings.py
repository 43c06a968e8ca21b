"""Every setting of the sidecar: its meaning, values and default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from statewatch.config.review import ReviewSettings
from statewatch.config.servers import ServerSettings
from statewatch.config.units import Bytes, Seconds


class Address(NamedTuple):
    host: str
    port: int  # 0 picks a free one

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d{1,3}){3}", self.host))


def parse_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]*):)?(\d{1,5})", str(value).strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{value!r} is no address; write HOST:PORT, such as 127.0.0.1:6432")
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))


Listen = Annotated[Address, BeforeValidator(parse_address)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Limits(_Section):
    policy_bytes: Bytes = 1 << 20
    """A policy file, also once its aliases are expanded."""
    api_body_bytes: Bytes = 4 << 20
    """The body of a run API request."""
    otlp_bytes: Bytes = 32 << 20
    """The body of a request with spans or log events, also once it is unzipped."""
    mcp_message_bytes: Bytes = 16 << 20
    """One MCP message, in either direction."""
    sql_message_bytes: Bytes = 64 << 20
    """One message from a SQL client: a query, its parameters or a piece of COPY data."""
    run_records: int = Field(default=100_000, gt=0)
    """Changed records in one run."""
    commit_bytes: Bytes = 64 << 20
    """The row images of one commit, before and after."""
    dialogue_bytes: Bytes = 2 << 20
    """The dialogue of one run."""
    result_bytes: Bytes = 2 << 20
    """The tool results that one run keeps."""
    run_bytes: Bytes = 96 << 20
    """The memory of one run: its rows, also those of refused commits, and its calls' arguments."""
    open_bytes: Bytes = 160 << 20
    """The memory of all open runs together."""
    judge_seconds: Seconds = 5
    """Judging one commit."""
    turn_seconds: Seconds = 60
    """A call's wait for its run's turn."""
    call_seconds: Seconds = 300
    """One tool call."""
    grace_seconds: Seconds = 10
    """How long a cancelled or timed-out call keeps the turn while its server has not answered."""
    late_seconds: Seconds = 120
    """How long after that such a call may still write, so that other runs' writes are in doubt."""
    idle_seconds: Seconds = 1800
    """Quiet time, with nothing in flight, before a run ends."""
    held_seconds: Seconds = 120
    """The life of a held run's transaction."""
    held_transactions: int = Field(default=20, gt=0)
    """Held runs at once."""
    held_wait_seconds: Seconds = 5
    """How long gated SQL waits on a held run before it gets 55P03."""
    login_seconds: Seconds = 10
    """How long a client may take to log in, or to send an HTTP request."""
    label_values: int = Field(default=100, gt=0)
    """Values of one metric label; later ones become `other`."""
    lease_seconds: Seconds = 30
    """How long a silent sidecar keeps its locks, and its runs, which then end as `abandoned`."""
    lag_seconds: Seconds = 30
    """How far the WAL's reader may fall behind before open runs end as `error`."""
    drain_seconds: Seconds = 20
    """How long calls in flight may take to finish after SIGTERM."""


class Redact(_Section):
    key: SecretStr | None = None
    """The key of the hashes. Needed once anything is named; the same on every sidecar."""
    columns: list[str] = []
    """Globs of `table.column`."""
    arguments: list[str] = []
    """Globs of argument names, at any depth, or of `tool.name`."""
    params: list[str] = []
    """Globs of param names and metadata keys."""
    keep_columns: list[str] = []
    """Globs of `table.column` that are stored although they look like secrets."""
    dialogue: Literal["hashed", "masked"] = "hashed"
    """`masked` keeps an ended run's dialogue and reply readable, but for the redacted values."""

    @property
    def hides_dialogue(self) -> bool:
        return self.dialogue == "hashed" and bool(self.columns or self.arguments or self.params)


class Approvals(_Section):
    expire_seconds: Seconds = 3600
    """How long a request waits for an answer, and a yes for its retry."""
    webhook: SecretStr | None = None
    """A URL that is sent each new request as JSON."""


class Alarms(_Section):
    webhook: SecretStr | None = None
    """A URL that is sent each silent failure and suspect run as JSON."""
    console_url: str | None = None
    """The console's address, for the link to the run."""


class Settings(_Section):
    database: SecretStr | None = None
    """The application's database, as the gated role or the WAL's reader. Probes need none."""
    ledger: SecretStr
    """Required: the ledger, as `statewatch_ledger`. Behind the gate, it is the same database."""
    capture: Literal["gate", "wal"] = "gate"
    """`wal` reads commits after they have happened, and keeps the ledger in another database."""
    policies: list[Path] = []
    """Policy files or folders."""
    mode: Literal["observe", "enforce"] = "enforce"
    """`observe` makes every policy observe; `enforce` leaves each its own mode."""
    mcp: dict[str, ServerSettings] = {}
    """Tool servers, each served at /mcp/NAME."""
    agent: str = Field("default", min_length=1)
    """The agent's name in metrics and the ledger."""
    workflows: list[str] = []
    """Workflows that are accepted although no policy names them."""
    attribution: Literal["serial", "tagged"] = "serial"
    """`serial` finds a write's run by whose turn it is; `tagged` by the tag in its SQL."""
    unattributed: Literal["judge", "block"] = "judge"
    """`judge` or `block` a write that belongs to no run."""
    runs_by_trace: bool = False
    """Let the trace id stand for the run of an MCP request that names none."""
    check_tool: bool = False
    """Offer the agent the tool `statewatch_check`."""
    record_results: bool = False
    """Keep what tools answer, as `result` in `run.calls`."""

    pg_listen: Listen = Address("127.0.0.1", 6432)
    """Where tool servers connect instead of PostgreSQL."""
    pg_password: SecretStr | None = None
    """The SCRAM password of that listener. Needed off loopback."""
    pg_tls_cert: Path | None = None
    """A PEM certificate chain; with it the SQL listener demands TLS."""
    pg_tls_key: Path | None = None
    """Its private key, unless the certificate's file holds it."""
    http_listen: Listen = Address("127.0.0.1", 8400)
    """MCP and the run API."""
    http_token: SecretStr | None = None
    """The bearer token of that listener. Needed off loopback."""
    http_tls_cert: Path | None = None
    """A PEM certificate chain; with it that listener speaks HTTPS only."""
    http_tls_key: Path | None = None
    """Its private key, unless the certificate's file holds it."""
    allowed_origins: list[str] = []
    """Browser origins that may call that listener, besides loopback ones."""
    metrics_listen: Listen = Address("127.0.0.1", 9464)
    """/metrics, /healthz and /readyz."""

    signing_key: Path | None = None
    """A PEM Ed25519 private key that signs the ledger's checkpoints."""
    trace_content: bool = False
    """Put arguments and finding messages, which hold row values, into spans."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`. At `debug`, a logged fault can quote row values."""
    redact: Redact = Redact()
    approvals: Approvals = Approvals()
    alarms: Alarms = Alarms()
    review: ReviewSettings = ReviewSettings()
    limits: Limits = Limits()

    @property
    def has_gate(self) -> bool:
        return self.database is not None and self.capture == "gate"

    @property
    def shares_runs(self) -> bool:
        """Whether its runs take writes through other gates from the start, or only once asked."""
        return self.attribution == "tagged" and self.has_gate
