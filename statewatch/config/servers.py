"""The settings of one tool server."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from statewatch.config.units import Seconds, is_http_url

ErrorClass = Literal["transient", "precondition", "not_found", "invalid_arguments", "other"]

# Where a client asks, before it has logged in, how to log in to a tool server (RFC 9728).
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"

# The types of a probed column, and PostgreSQL's own name for each.
COLUMN_TYPES = {
    "text": "text",
    "integer": "int4",
    "int": "int4",
    "bigint": "int8",
    "numeric": "numeric",
    "boolean": "bool",
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "timestamptz",
    "uuid": "uuid",
    "jsonb": "jsonb",
    "text[]": "_text",
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _column_type(name: str) -> str:
    if name not in COLUMN_TYPES:
        raise ValueError(f"{name!r} is no column type; use one of {', '.join(COLUMN_TYPES)}")
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None
    return text


def _expression(text: str) -> str:
    import jmespath

    try:
        jmespath.compile(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is no JMESPath expression; write one like arguments.id or result.items"
        ) from None
    return text


def _endpoint(url: str) -> str:
    if not is_http_url(url):
        raise ValueError("write an http or https URL, such as http://127.0.0.1:8000/mcp")
    return url


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("write the command as a list, such as [python, server.py]")
    return value


NameList = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
Patterns = Annotated[list[Annotated[str, AfterValidator(_pattern)]], BeforeValidator(_listed)]
Endpoint = Annotated[str, AfterValidator(_endpoint)]
JmesPath = Annotated[str, AfterValidator(_expression)]


class _ServerSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class VirtualTable(_ServerSection):
    key: NameList
    """The column or columns that identify a record."""
    columns: dict[str, Annotated[str, AfterValidator(_column_type)]]
    """The fields of a record that are watched, and the SQL type of each."""

    @model_validator(mode="after")
    def _key_is_among_columns(self) -> Self:
        for name in self.key:
            if name not in self.columns:
                raise ValueError(f"the key {name!r} is not under `columns`; add it with its type")
        return self


class Probe(_ServerSection):
    tool: NameList
    """The writing tool or tools; globs are allowed."""
    when: JmesPath | None = None
    """A JMESPath over the call's `arguments`. The probe covers only calls for which it is true."""
    table: str
    """The entry of `tables` that the records belong to."""
    read: str
    """The tool that fetches the affected records."""
    arguments: dict[str, JmesPath] = {}
    """The read tool's arguments, each a JMESPath over the call's `arguments` and `result`."""
    records: JmesPath = "@"
    """A JMESPath from the read tool's result to a record or a list of them."""


class ServerSettings(_ServerSection):
    url: Endpoint | None = Field(None, repr=False)
    """A Streamable HTTP endpoint."""
    command: Annotated[list[str], BeforeValidator(_words), Field(min_length=1)] | None = None
    """A stdio server to start, with `DATABASE_URL` pointing at the gate."""
    workers: int = Field(1, ge=1, le=1000)
    """How many processes of `command` may run. Each takes its own turns."""
    replicas: Annotated[list[Endpoint], Field(min_length=1)] | None = Field(None, repr=False)
    """Instead of `url`: the endpoint of each replica. The Nth logs in at the gate as NAME.N."""
    sticky: bool = False
    """A run waits for the worker or replica that it had first, though another is free."""
    env: dict[str, str] = Field({}, repr=False)
    """More environment variables for `command`."""
    database_env: NameList = ["DATABASE_URL", "DATABASE_URI"]
    """The variables in which `command` is given the gate's URL."""
    workflow: str | None = None
    """The workflow of requests that name none."""
    uses_database: bool = True
    """False for a server that never reaches the gate: its calls take no turns."""
    read_only: Annotated[list[str], BeforeValidator(_listed)] | None = None
    """Globs of the tools that change nothing. Once given, every other call needs a probe."""
    cancel_delay_seconds: Seconds | None = None
    """How long the server may finish a cancelled or timed-out call before it is told to stop."""
    errors: dict[ErrorClass, Patterns] = {}
    """For each outcome, regular expressions that mark the text of a result as that error."""
    tables: dict[str, VirtualTable] = {}
    """The virtual tables that `probes` fill."""
    probes: list[Probe] = []
    """How to read, before and after a call, the state that it changes behind an API."""

    @property
    def pool_size(self) -> int:
        """How many workers with turns of their own it has; 0 if it shares its turns."""
        if self.replicas:
            return len(self.replicas)
        return self.workers if self.workers > 1 else 0

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.replicas and (self.url or self.command):
            raise ValueError("`replicas` stands instead of `url` or `command`; keep one")
        if not self.replicas and (self.url is None) == (self.command is None):
            raise ValueError("give a tool server either `url` or `command`")
        if self.replicas and len(set(self.replicas)) < len(self.replicas):
            raise ValueError("`replicas` has a URL twice; each must lead to a replica of its own")
        if self.workers > 1 and not self.command:
            raise ValueError("`workers` is for `command`; list a URL for each under `replicas`")
        if self.env and not self.command:
            raise ValueError("`env` is for a server that is started by `command`; remove it")
        for probe in self.probes:
            if probe.table not in self.tables:
                raise ValueError(
                    f"a probe names the table {probe.table!r}; "
                    "give its key and columns under this server's `tables`"
                )
        return self
