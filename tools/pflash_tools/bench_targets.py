"""What `pflash bench` can time: a server that it starts itself, or any other at a URL."""

import asyncio
import logging
import secrets
import statistics
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from luce_server.service import Service
from pflash.errors import PflashError
from pflash_tools.bench_text import check_length, message_of_characters, message_of_length
from pflash_tools.client import RefusedError, TimedReply, ask, listed_models

log = logging.getLogger(__name__)

Sample = dict[str, float]  # the figures of one request

_WARM_UP_TOKENS = 128
_LONGEST_PROBE = 8192  # characters
_FOLLOW_UP = "Thank you. Could you say that more briefly?"


class OwnServer:
    def __init__(self, service: Service, url: str, also_warm: bool, sampling: dict[str, Any]) -> None:
        self._service, self._url, self._also_warm, self._sampling = service, url, also_warm, sampling
        self._key = next(iter(service.settings.api_keys), None)
        self.description = service.device.backend.description

    async def prepare(self, lengths: Sequence[int]) -> None:
        if self._service.context > 2 * _WARM_UP_TOKENS:  # maps the weights in
            message = message_of_length(self._service.renderer, _WARM_UP_TOKENS, seed=0)
            await ask(self._url, message, key=self._key, max_tokens=2, ignore_eos=True)

    async def measure(self, tokens: int, streams: int, reply_tokens: int, run: int) -> list[Sample]:
        messages = [message_of_length(self._service.renderer, tokens, 1 + run * streams + i) for i in range(streams)]
        self._service.forget()
        for backend in self._service.backends:
            backend.reset_peak()
        replies, seen = await _ask_together(
            self._url, messages, key=self._key, max_tokens=reply_tokens, ignore_eos=True, **self._sampling
        )
        together = max if self._service.plan.choices.parks else sum
        peak = {"peak_device_bytes": together(backend.peak_bytes for backend in self._service.backends)}
        samples = []
        for message, reply, from_outside in zip(messages, replies, seen, strict=True):
            own = _own_figures(reply) | peak
            sample = own | {key: value for key, value in from_outside.items() if key not in own}
            sample["longest_gap_s"] = reply.usage["timings"]["longest_gap_ms"] / 1000  # text can be held back
            samples.append(sample | await self._measure_warm(message, reply.text) if self._also_warm else sample)
        return samples

    async def _measure_warm(self, message: str, answer: str) -> Sample:
        repeated = await ask(self._url, message, key=self._key, max_tokens=1)
        followed = await ask(self._url, message, answer, _FOLLOW_UP, key=self._key, max_tokens=1)
        recalls = followed.usage["timings"].get("pflash", {}).get("unified", {}).get("recall", [])
        return {
            "repeat_ttft_s": repeated.first_token_seconds,
            "follow_up_ttft_s": followed.first_token_seconds,
            "recalled_tokens": sum(entry["tokens"] for entry in recalls),
        }


class OtherServer:
    """Its caches cannot be emptied, so no text is ever sent twice. Its tokenizer is known only by what it counts."""

    def __init__(self, url: str, key: str | None, model: str | None, sampling: dict[str, Any]) -> None:
        self._url = self.description = url
        self._fields: dict[str, Any] = {"key": key, "model": model, "ignore_eos": True} | sampling
        self._seeds = count(secrets.randbits(62))
        self._overhead, self._characters_per_token = 0, 1.0

    async def prepare(self, lengths: Sequence[int]) -> None:
        if self._fields["model"] is None:
            self._fields["model"] = await self._only_model()
        self.description = f"{self._fields['model']} at {self._url}"
        try:
            self._overhead = await self._count_tokens(0)
        except RefusedError as error:
            if "ignore_eos" not in str(error):
                raise
            del self._fields["ignore_eos"]
            self._overhead = await self._count_tokens(0)
        check_length(min(lengths), self._overhead)
        characters = min(max(lengths) - self._overhead, _LONGEST_PROBE)  # no more tokens than the longest prompt
        self._characters_per_token = characters / max(1, await self._count_tokens(characters) - self._overhead)

    async def measure(self, tokens: int, streams: int, reply_tokens: int, run: int) -> list[Sample]:
        characters = round((tokens - self._overhead) * self._characters_per_token)
        messages = [message_of_characters(characters, next(self._seeds)) for _ in range(streams)]
        replies, samples = await _ask_together(self._url, messages, max_tokens=reply_tokens, **self._fields)
        cached = [(reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for reply in replies]
        return [sample | {"cached_tokens": hits} for sample, hits in zip(samples, cached, strict=True)]

    async def _only_model(self) -> str:
        try:
            models = await listed_models(self._url, self._fields["key"])
        except RefusedError as error:
            raise PflashError(f"{error}. If it has no list of models, name one with --model") from None
        if len(models) != 1:
            raise PflashError(f"name a model with --model; {self._url} lists {', '.join(models[:20]) or 'none'}")
        return models[0]

    async def _count_tokens(self, characters: int) -> int:
        reply = await ask(self._url, message_of_characters(characters, next(self._seeds)), max_tokens=2, **self._fields)
        return _counted(reply, "prompt_tokens")


async def _ask_together(url: str, messages: list[str], **fields: Any) -> tuple[list[TimedReply], list[Sample]]:
    """Returns the replies, and what any client can tell of each."""
    sent = time.perf_counter()
    replies = await asyncio.gather(*(ask(url, message, **fields) for message in messages))
    seconds = time.perf_counter() - sent
    lengths = [_counted(reply, "completion_tokens") for reply in replies]
    if min(lengths) < fields["max_tokens"]:
        log.warning("a reply ended after %d of %d tokens", min(lengths), fields["max_tokens"])
    samples: list[Sample] = []
    for reply, length in zip(replies, lengths, strict=True):
        decoding = reply.last_token_seconds - reply.first_token_seconds
        samples.append(
            {
                "tokens": _counted(reply, "prompt_tokens"),
                "ttft_s": reply.first_token_seconds,
                "decode_tok_s": max(0, length - 1) / decoding if decoding else 0,
                "streams": len(messages),
                "reply_tokens": length,
                "total_tok_s": sum(lengths) / seconds,
                "gap_s": statistics.median(reply.gaps or [0]),
                "longest_gap_s": max(reply.gaps, default=0),
            }
        )
    return replies, samples


def _counted(reply: TimedReply, name: str) -> int:
    if not isinstance(tokens := reply.usage.get(name), int):
        raise PflashError(f"the server's stream has no usage.{name}, so its speed in tokens cannot be told")
    return tokens


def _own_figures(reply: TimedReply) -> Sample:
    timings = reply.usage["timings"]
    compression = timings.get("pflash", {})
    if "pflash_fallback" in compression:
        reason = compression["pflash_fallback"]["reason"]
        raise PflashError(f"compression failed at {reply.usage['prompt_tokens']} tokens: {reason}")
    return {
        "tokens": reply.usage["prompt_tokens"],
        "served_tokens": timings["effective_prompt_tokens"],
        "score_s": compression.get("compress_ms", 0) / 1000,
        "select_s": compression.get("select_ms", 0) / 1000,
        "prefill_s": timings["prefill_ms"] / 1000,
        "ttft_s": reply.first_token_seconds,
        "decode_tok_s": timings["decode_tokens_per_sec"],
    }
