"""All that is known of some messages' text before any request. It is worked out once, while the drafter runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock

from pflash.compression.closure.chains import Steps
from pflash.compression.closure.code import Code
from pflash.compression.closure.concordance import Concordance
from pflash.compression.closure.definitions import Definitions
from pflash.compression.closure.document import Document
from pflash.compression.closure.entries import Entries
from pflash.compression.closure.mails import Mails
from pflash.compression.closure.outline import Outline
from pflash.compression.closure.prose import Prose
from pflash.compression.closure.revisions import Revisions
from pflash.compression.closure.sentences import Sentences
from pflash.compression.views.layout import Layout

_KEPT_READINGS = 4


class Reading:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.document = document = Document(layouts)
        self.code = Code(document)
        self.outline = Outline(document, self.code)
        self.sentences = Sentences(document, self.outline)
        self.concordance = concordance = Concordance(document, self.sentences)
        self.steps = Steps(self.sentences, concordance)
        self.definitions = Definitions(document, self.outline, self.sentences, concordance)
        self.prose = Prose(document, self.outline, self.sentences, concordance.citing(), self.steps.amends)
        self.entries = Entries(document, self.code)
        self.mails = Mails(document)
        self.revisions = Revisions(document, self.outline, self.sentences, concordance, self.steps.amends)


def reading_of(layouts: Sequence[Layout]) -> Reading:
    """Waits for one that is under way. The latest are kept for the next turns."""
    slot = _slot(tuple((layout.text, layout.kind) for layout in layouts))
    with slot.lock:
        slot.reading = slot.reading or Reading(layouts)
        return slot.reading


@dataclass
class _Slot:
    lock: Lock = field(default_factory=Lock)
    reading: Reading | None = None


@lru_cache(_KEPT_READINGS)
def _slot(texts: tuple[tuple[bytes, str], ...]) -> _Slot:
    return _Slot()
