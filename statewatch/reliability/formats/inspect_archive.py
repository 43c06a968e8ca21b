"""Inspect's `.eval`: a zip archive of JSON, compressed with deflate or with Zstandard."""

import io
import json
import sys
import zlib
from typing import Any

from statewatch.core.errors import BadInput

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_HEADERS = ("header.json", "_journal/start.json")  # a log that was never closed has the second
_TRANSCRIPT = ("messages", "events", "events_data", "attachments")  # too large to keep


def unpack(name: str, data: bytes) -> dict[str, Any] | None:
    """An `.eval` in the shape of a `.json` log, or None for another kind of archive."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = dict.fromkeys(archive.namelist())  # a rewritten member is listed twice
            header = next((member for member in _HEADERS if member in members), None)
            if not header:
                return None
            log = dict(json.loads(archive.read(header)))
            # The summaries spare reading each transcript, but do not say what was invalidated.
            if "summaries.json" in members and not log.get("invalidated"):
                return log | {"samples": json.loads(archive.read("summaries.json"))}
            log["samples"] = []
            for member in members:
                if member.startswith("samples/") and member.endswith(".json"):
                    sample = dict(json.loads(archive.read(member)))
                    log["samples"].append(sample | dict.fromkeys(_TRANSCRIPT))
            return log
    except (
        zipfile.BadZipFile,
        zlib.error,
        ZstdError,
        EOFError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise BadInput(f"{name} is an archive that is damaged or cut off ({error}).") from None
