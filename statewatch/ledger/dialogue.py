"""The `messages` entry: the dialogue from some utterance on, which replaces what stood there."""

from statewatch.core.documents import Document, utterance_document
from statewatch.core.model import Mask, Run, Utterance
from statewatch.core.redaction import Redaction


def dialogue_data(run: Run, unchanged: int, redaction: Redaction) -> Document:
    messages = [_stored(each, redaction) for each in run.messages[unchanged:]]
    return {"dialogue": {"after": unchanged, "messages": messages, "cut": run.dialogue_cut}}


def restore_dialogue(run: Run, document: Document) -> None:
    kept = [each for each in run.messages if each.seq <= document["after"]]
    entry_is_lost = len(kept) < document["after"]
    run.dialogue_cut = run.dialogue_cut or document["cut"] or entry_is_lost
    run.messages = [*kept, *map(_utterance, document["messages"])]


def _stored(utterance: Utterance, redaction: Redaction) -> Document:
    # As text, since nanoseconds are too many for a reader that takes numbers as doubles.
    document = utterance_document(utterance, redaction)
    document |= {"at": str(utterance.at), "span": utterance.span}
    return document | {"digest": utterance.mask.digest} if utterance.mask else document


def _utterance(document: Document) -> Utterance:
    said = (document["seq"], document["role"], document["text"])
    mask = Mask(document["text"], document["digest"]) if "digest" in document else None
    late = document.get("late", False)
    return Utterance(*said, int(document["at"]), document["span"], late, mask)
