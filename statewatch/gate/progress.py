"""What a client's current transaction has done, as far as its statements show."""

from dataclasses import dataclass, field

from statewatch.gate import wire
from statewatch.gate.effects import SessionEffects, effects_of_query
from statewatch.gate.obstacles import is_only_session_lock
from statewatch.gate.statements import ClientStatement, Nature
from statewatch.gate.states import Event, Machine, Writing, new_writing
from statewatch.gate.steps import RawStep
from statewatch.gate.tags import RunTag
from statewatch.runs.attribution import Claim

_MOST_FINGERPRINTS, _MOST_HISTORY = 100, 1000
_NO_EFFECTS = SessionEffects()


@dataclass(slots=True)
class Progress:
    claim: Claim
    # Its claim's run is from a statement's tag, so the next statement may name another.
    follows_tags: bool = False
    writing: Machine[Writing] = field(default_factory=new_writing)
    # It has written, or has locks, cursors or portals, so it stays where and whose it is.
    anchored: bool = False
    # A statement has failed, and the server ignores the rest.
    failed: bool = False
    # A statement of it has said FOR UPDATE or FOR SHARE.
    locks_rows: bool = False
    # A statement of it may have run the application's code, which can take locks unseen.
    may_have_run_code: bool = False
    # What is set by those of its statements that cannot be repeated, as they may write.
    effects: SessionEffects = _NO_EFFECTS
    # The statement that began it, and its modes if it has named them.
    begin: ClientStatement | None = None
    read_only: bool | None = None
    isolation: str | None = None
    # A read that runs beside its held run, and not in it; until the next ReadyForQuery.
    read_beside: ClientStatement | None = None
    # Its settings and savepoints, which are repeated if it moves to another backend.
    history: list[RawStep] = field(default_factory=list)
    has_settings: bool = False
    has_savepoints: bool = False
    # Of its writing statements, in order.
    fingerprints: dict[str, None] = field(default_factory=dict)

    @property
    def must_judge(self) -> bool:
        return self.writing.now is not Writing.NOTHING

    @property
    def suspected(self) -> bool:
        return self.writing.now is Writing.SUSPECTED

    @property
    def is_spent(self) -> bool:
        """It has failed, and nothing of it can be saved."""
        return self.failed and not self.has_savepoints

    @property
    def can_move(self) -> bool:
        """Whether it could be rolled back and begun again elsewhere, unless it has written."""
        return self.is_spent or not (self.anchored or self.failed)

    @property
    def has_changed_rows(self) -> bool:
        """As far as its statements show, so also in tables that are not captured."""
        return any(not text.lower().startswith("select") for text in self.fingerprints)

    def follow(self, tag: RunTag) -> None:
        """A pool may hand a connection on without ending its transaction."""
        claim = self.claim
        claim.is_tagged = True
        if claim.run_id and not self.follows_tags:  # its connection or a SET LOCAL has named it
            return
        if tag.run_id or self.follows_tags:
            claim.run_id, claim.trace_id = tag.run_id, tag.trace_id
            self.follows_tags = tag.run_id is not None

    def inherit_modes(self, ended: "Progress") -> None:
        """AND CHAIN keeps them, so they must hold wherever the new transaction moves."""
        self.begin, self.read_only, self.isolation = ended.begin, ended.read_only, ended.isolation

    def note_write(self, statement: ClientStatement) -> None:
        self.writing.on(Event.MAY_WRITE)
        self.locks_rows |= statement.traits.locks_rows
        self.may_have_run_code |= not is_only_session_lock(statement.traits)
        if len(self.fingerprints) < _MOST_FINGERPRINTS:
            self.fingerprints[statement.traits.fingerprint] = None

    def acquit(self) -> None:
        """The server says that it has written nothing, so it is nobody's yet."""
        self.writing.on(Event.WROTE_NOTHING)
        self.claim.live, self.claim.rivals, self.claim.writers = None, (), ()
        self.may_have_run_code = False
        self.fingerprints.clear()

    def note(
        self, statement: ClientStatement, replay: tuple[bytes, bytes] | None
    ) -> RawStep | None:
        """Returns the statement with its arguments, if they may name a setting."""
        traits = statement.traits
        if traits.anchors or len(self.history) >= _MOST_HISTORY:
            self.anchored = True
        if traits.kind is Nature.BEGIN:
            self.begin = self.begin or statement
        if traits.read_only is not None:
            self.read_only = traits.read_only
        self.isolation = traits.isolation or self.isolation
        if traits.kind is Nature.SAVEPOINT:
            self.has_savepoints = True
            self.failed &= traits.verb != b"rollback"
        elif traits.kind is not Nature.SETTING and not traits.calls_set_config:
            return None
        step = RawStep(*replay) if replay else RawStep(wire.definition(statement.text))
        if traits.kind not in (Nature.SAVEPOINT, Nature.SETTING):
            text, arguments = statement.text, step.arguments
            self.effects |= effects_of_query(text.decode("latin-1"), arguments.decode("latin-1"))
            return step
        if len(self.history) < _MOST_HISTORY:
            self.history.append(step)
        self.has_settings |= traits.kind is Nature.SETTING
        return step if traits.kind is Nature.SETTING else None
