"""What a tool answered, as the value that `record_results` keeps."""

from typing import Any

from statewatch.core import jsontext
from statewatch.mcp.messages import Reply, member
from statewatch.mcp.outcomes import text_of


def result_of(reply: Reply) -> Any:
    """Its structured content; or else its text, as the JSON that this spells if it does."""
    result = member(reply.message, "result")
    if (structured := result.get("structuredContent")) is not None:
        return structured
    text = text_of(result)
    try:
        return jsontext.loads(text)
    except ValueError:
        return text or None
