"""What is to be said of a call that no probe covers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from statewatch.config.servers import ServerSettings
from statewatch.core.model import RunWarning
from statewatch.mcp.messages import Message, member

_LONGEST_NAME = 128  # of a tool, which the agent may have made up
_MOST_HINTS = 10_000


class Coverage:
    def __init__(self, name: str, server: ServerSettings) -> None:
        self._name, self._read_only, self._probes = name, server.read_only, server.probes
        self._hinted: set[str] = set()  # tools that the server itself has listed as read-only

    def note_hints(self, listed: Iterable[tuple[str, Message]]) -> None:
        for name, tool in listed:
            self._hinted.discard(name)
            is_hinted = member(tool, "annotations").get("readOnlyHint") is True
            if is_hinted and self._probes and len(self._hinted) < _MOST_HINTS:
                self._hinted.add(name)

    def is_read_only(self, tool: str) -> bool:
        """By the operator's word. The server's own hint only ever spares a warning."""
        return any(fnmatchcase(tool, glob) for glob in self._read_only or ())

    def gap(self, tool: str) -> str | None:
        """Why the call makes its run's verdict `error`, if it does."""
        if self._read_only is None or self.is_read_only(tool):
            return None
        return (
            f"what {tool[:_LONGEST_NAME]} changed was not seen: no probe covers this call, "
            f"and mcp.{self._name}.read_only does not list the tool"
        )

    def warning(self, tool: str) -> RunWarning | None:
        if self._read_only is not None or not self._probes:
            return None
        writes = any(fnmatchcase(tool, glob) for probe in self._probes for glob in probe.tool)
        reads = tool in self._hinted or any(probe.read == tool for probe in self._probes)
        if reads and not writes:
            return None
        tool = tool[:_LONGEST_NAME]
        message = (
            f"No probe covers a call of {tool} on the tool server {self._name}, so what it "
            "changed was not seen. Give it a probe, or list it under `read_only`."
        )
        return RunWarning("unprobed_tool", message, self._name, tool)

    def unread_failure(self, tool: str) -> RunWarning:
        tool = tool[:_LONGEST_NAME]
        message = (
            f"A call of {tool} on the tool server {self._name} failed over an argument with "
            "which its probe could not read either. It is taken to have changed nothing."
        )
        return RunWarning("unread_failure", message, self._name, tool)
