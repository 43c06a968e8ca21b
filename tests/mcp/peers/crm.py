"""A stdio server whose state is only in memory."""

import asyncio
import itertools

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("crm", log_level="CRITICAL")
contacts, notes, note_ids = {}, {}, itertools.count(1)


@server.tool()
def reset() -> str:
    notes.clear()
    contacts.clear()
    for id in (1, 2):
        contacts[id] = {"id": id, "tier": "basic", "credit": 10.10, "seen": "2025-10-01T12:00:00Z"}
    return "reset"


@server.tool()
def get_contact(id: int) -> dict:
    if id == 13:
        raise ToolError("the backend is down")
    if id not in contacts:
        raise ToolError("no such contact")
    return contacts[id]


@server.tool()
async def update_contact(contact_id: int, fields: dict, pause: float = 0) -> str:
    contacts.setdefault(contact_id, {"id": contact_id}).update(fields)
    await asyncio.sleep(pause)
    return "updated"


@server.tool()
def delete_contact(contact_id: int) -> str:
    del contacts[contact_id]
    return "deleted"


@server.tool()
def add_note(text: str) -> dict:
    if not text:
        raise ToolError("a note needs text")
    id = next(note_ids)
    notes[id] = {"id": id, "text": text}
    return {"note_id": id}


@server.tool()
def find_notes(id: int) -> dict:
    return {"notes": [notes[id]]}


@server.tool()
def touch_notes() -> dict:
    return {"note_id": add_note("touched")["note_id"]}


def records_of(table):
    if table not in ("contacts", "notes"):
        raise ToolError(f"there is no table {table}")
    return contacts if table == "contacts" else notes


@server.tool()
def get_item(table: str, id: int) -> dict:
    return get_contact(id) if records_of(table) is contacts else notes.get(id, {})


@server.tool()
def update_item(table: str, id: int, fields: dict) -> dict:
    records_of(table).setdefault(id, {"id": id}).update(fields)
    return get_item(table, id)


@server.tool()
def rename_contact(contact_id: str, name: str) -> str:
    raise ToolError("that is no valid id" if name else "the name is empty")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count_contacts() -> int:
    return len(contacts)


server.run()
