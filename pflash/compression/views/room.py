"""How long a prompt may be, and from what length on it is compressed."""

from dataclasses import dataclass

from pflash.config.settings import Settings
from pflash.errors import ContextOverflowError

_SPARE_REPLY_TOKENS = 4096


@dataclass(frozen=True)
class Room:
    context: int
    reply_tokens: int | None  # if the request named a limit

    def fits(self, prompt_tokens: int) -> bool:
        """A reply budget that nobody asked for never crowds out the prompt."""
        return prompt_tokens + (self.reply_tokens or 1) <= self.context

    @property
    def comfortable_prompt_tokens(self) -> int:
        """What to aim for when a prompt has to shrink in order to fit: there must be room left to answer."""
        return self.context - (self.reply_tokens or min(_SPARE_REPLY_TOKENS, self.context // 8))

    def overflow(self, prompt_tokens: int, detail: str = "") -> ContextOverflowError:
        """In OpenAI's wording, which clients look for before they shorten a conversation."""
        reply = self.reply_tokens or 0
        return ContextOverflowError(
            f"This model's maximum context length is {self.context} tokens. However, you requested "
            f"{prompt_tokens + reply} tokens ({prompt_tokens} in the messages, {reply} in the completion). "
            f"{detail}Please reduce the length of the messages or completion.",
            prompt_tokens,
            max(0, self.context - (reply or 1)),
        )


def threshold(settings: Settings, context: int) -> int:
    if settings.profile != "builtin" and "threshold" not in settings.user_set:
        return min(settings.threshold, context // 4)
    return settings.threshold
