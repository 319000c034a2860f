"""The last tokens of a prompt, on their way through a decode step."""

from collections.abc import Callable
from queue import SimpleQueue

from pflash import _native
from pflash.engine.hand_over import received
from pflash.engine.stream import Logits
from pflash.models.tokenizer import Tokens


class Ending:
    def __init__(
        self, sequence: _native.Sequence, tokens: Tokens, mark: int, reached: Callable[[Logits | None], None]
    ) -> None:
        """`reached` is called with the device: after `mark` of the tokens unless that is 0, and with the logits after
        all of them."""
        self._sequence, self.tokens, self.mark, self.reached = sequence, tokens, mark, reached
        self._published = SimpleQueue[Logits | Exception]()

    def feed(self) -> _native.Feed:
        return _native.Feed(self._sequence, self.tokens, 1, tentative=self.mark > 0)

    def publish(self, outcome: Logits | Exception) -> None:
        del self._sequence, self.reached  # their memory is the request's to give back
        self._published.put(outcome)

    def logits(self) -> Logits:
        """For the request's own thread, which waits here."""
        return received(self._published)
