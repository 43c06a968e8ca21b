"""Settings from their three sources: flags, then `STATEWATCH_*` variables, then the file."""

import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import BaseModel, ValidationError

from statewatch.config.settings import Settings
from statewatch.core import yamlfile
from statewatch.core.errors import BadInput
from statewatch.core.yamlfile import Location, Mistakes, YamlDocument

_PATHS = ("pg_tls_cert", "pg_tls_key", "http_tls_cert", "http_tls_key", "signing_key")


def load_settings(
    config: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ
) -> Settings:
    """Merge the sources. A flag or variable that is None or empty is not given."""
    document = _read(config) if config else None
    merged = _from_file(document, config.parent) if document and config else {}
    origins: dict[Location, str] = {}  # of what did not come from the file
    for location, value, origin in (*_from_environment(environ), *_from_flags(flags)):
        if location == ("mcp",):
            for name, server in _servers(value, origin).items():
                _put_server(merged, name, server)
                origins["mcp", name] = origin
        else:
            _put(merged, location, value)
            origins[location] = origin
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        found = yamlfile.explain(error, Settings)
        raise Mistakes(_placed(at, text, origins, document) for at, text in found) from None


def _placed(
    at: Location, text: str, origins: dict[Location, str], file: YamlDocument | None
) -> str:
    if at == ("ledger",) and text.endswith("is missing"):
        return (
            "no ledger is named; give --ledger URL (or STATEWATCH_LEDGER, or `ledger` in the "
            "config file): the application's database, as statewatch_ledger"
        )
    if origin := origins.get(at[:2]) or origins.get(at[:1]):
        return f"{origin}: {text}"
    return f"{file.where(*_as_written(file.value, at))}: {text}" if file and at else text


def _as_written(value: Any, location: Location) -> Iterator[str | int]:
    for part in location:
        if isinstance(value, dict):
            part = part if part in value else str(part).replace("_", "-")
            value = value.get(part)
        yield part


def _read(path: Path) -> YamlDocument | None:
    documents = yamlfile.read_documents(path)
    if len(documents) > 1:
        raise BadInput(f"{documents[1].where()}: a config file holds one document; remove `---`")
    if documents and not isinstance(documents[0].value, dict):
        raise BadInput(f"{documents[0].where()}: the config must be a mapping of `key: value`")
    return documents[0] if documents else None


def _from_file(document: YamlDocument, folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = _section(document, _plain(document.value), (), Settings)
    if isinstance(servers := settings.get("mcp"), list):
        settings["mcp"] = _servers(servers, document.where("mcp"))
    elif isinstance(servers, dict):
        settings["mcp"] = {
            name: {"url": server}
            if isinstance(server, str)
            else _section(document, server, ("mcp", name))
            for name, server in servers.items()
        }

    def located(path: Any) -> Any:
        if not isinstance(path, str) or not path:
            return path
        return Path(path).expanduser() if path.startswith("~/") else folder / path

    if isinstance(settings.get("policies"), list):
        settings["policies"] = [located(path) for path in settings["policies"]]
    if isinstance(review := settings.get("review"), dict) and isinstance(
        review.get("instructions"), list
    ):
        review["instructions"] = [located(path) for path in review["instructions"]]
    return settings | {key: located(settings[key]) for key in _PATHS if key in settings}


def _section(
    document: YamlDocument, value: Any, at: Location, model: type[BaseModel] | None = None
) -> Any:
    """A mapping with `-` in its keys read as `_`, empty keys left out and lone items as lists."""
    if not isinstance(value, dict):
        return value
    section: dict[str, Any] = {}
    for written, item in value.items():
        key = written.replace("-", "_")
        if key in section:
            raise BadInput(f"{document.where(*at, written)}: `{key}` is given twice; keep one")
        if isinstance(item, str) and re.fullmatch(r"\$\{\w+\}", item):  # must not become a password
            variable = "_".join(["STATEWATCH", *map(str, at), key]).upper()
            fix = f"leave `{key}` out and set {variable}" if model else "write the value itself"
            raise BadInput(f"{document.where(*at, written)}: variables are not expanded; {fix}")
        spec = model.model_fields.get(key) if model else None
        if spec and _is_section(spec.annotation):
            item = _section(document, item, (*at, written), spec.annotation)
        elif spec and _is_list(spec.annotation) and isinstance(item, str):
            item = [item]
        if item is not None or (model and not spec):
            section[key] = item
    return section


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else str(value)


def _is_section(annotation: Any) -> TypeGuard[type[BaseModel]]:
    return not typing.get_args(annotation) and issubclass(annotation, BaseModel)


def _is_list(annotation: Any) -> bool:
    return typing.get_origin(annotation) is list


def _from_environment(
    environ: Mapping[str, str], model: type[BaseModel] = Settings, at: Location = ()
) -> Iterator[tuple[Location, Any, str]]:
    for key, spec in model.model_fields.items():
        location = (*at, key)
        variable = "_".join(["STATEWATCH", *map(str, location)]).upper()
        if _is_section(spec.annotation):
            yield from _from_environment(environ, spec.annotation, location)
        elif text := environ.get(variable, "").strip():
            if key == "mcp":  # a URL may hold commas
                yield location, re.split(r"[,\s]+(?=[\w.-]+=)", text), variable
            elif _is_list(spec.annotation):
                yield location, [item.strip() for item in text.split(",") if item.strip()], variable
            else:
                yield location, text, variable


def _from_flags(flags: Mapping[str, Any]) -> Iterator[tuple[Location, Any, str]]:
    for name, value in flags.items():
        if value not in (None, "", [], (), {}):
            yield (name.replace("-", "_"),), value, "--" + name.replace("_", "-")


def _servers(given: Any, origin: str) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    servers = {}
    for entry in given:
        match = re.fullmatch(r"([\w.-]+)=(.+)", str(entry).strip())
        if not match:
            raise BadInput(f"{origin}: write NAME=URL, such as desk=http://127.0.0.1:8000/mcp")
        if match[1] in servers:
            raise BadInput(f"{origin}: two servers are named `{match[1]}`; rename one")
        servers[match[1]] = {"url": match[2]}
    return servers


def _put(settings: dict[str, Any], location: Location, value: Any) -> None:
    *sections, key = map(str, location)
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            return  # validation reports the file's mistake
    settings[key] = value


def _put_server(settings: dict[str, Any], name: str, server: Any) -> None:
    """Say where a server is, keeping what else the file says about it."""
    servers = settings.get("mcp")
    known = servers.get(name) if isinstance(servers, dict) else None
    if isinstance(known, dict) and isinstance(server, Mapping):
        replaced: tuple[str, ...] = ("url", "replicas") * ("command" in server)
        if "url" in server:
            replaced = ("command", "env", "workers", "replicas")
        server = {key: value for key, value in known.items() if key not in replaced} | {**server}
    _put(settings, ("mcp", name), server)
