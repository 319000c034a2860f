"""A prompt in the drafter's tokens, where those are not the target's."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from pflash.models.tokenizer import Bounds, Tokenizer
from pflash.prompt.prompt import Prompt, Rendering
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

_LEAST_BYTES = 1 << 16  # less is encoded in a few milliseconds


class SecondEncoding:
    """For one request. A long prompt's is begun on a thread while the target's is made. Closing it stops that."""

    def __init__(self, tokenizer: Tokenizer, cancellation: Cancellation) -> None:
        self._tokenizer, self._cancellation, self._stop = tokenizer, cancellation, Cancellation()
        self._begun: tuple[Rendering, Future[Prompt]] | None = None

    def begin(self, rendering: Rendering) -> None:
        if len(rendering.text) >= _LEAST_BYTES:
            thread, bounds = ThreadPoolExecutor(1, "tokenising"), Bounds(cancellation=self._stop)
            self._begun = rendering, thread.submit(Prompt.of_text, rendering, self._tokenizer, bounds)
            thread.shutdown(wait=False)

    def of(self, rendering: Rendering) -> Prompt:
        if not self._begun or self._begun[0] is not rendering:
            self.close()
            return Prompt.of_text(rendering, self._tokenizer, Bounds(cancellation=self._cancellation))
        while not wait([self._begun[1]], POLL_SECONDS).done:
            self._cancellation.check()
        return self._begun[1].result()

    def close(self) -> None:
        self._begun = None
        self._stop.set()
