"""The server, its upstream, and what a request gets by default."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from pflash.config.table.entry import entry
from pflash.config.values import (
    BASE_URL,
    BOOLEAN,
    JSON_OBJECT,
    KEYS,
    MODEL,
    ON_OFF,
    ORIGINS,
    PATH,
    POSITIVE,
    SECONDS,
    SECRET,
    SHARE,
    TEXT,
    choice,
    integer,
    number,
    or_off,
)


@dataclass(frozen=True)
class ServingSettings:
    host: str = entry("--host", TEXT, "127.0.0.1", "The address to listen on.", llama="--host")
    port: int = entry("--port", integer(0, 65535), "8080", "The port to listen on; 0 picks a free one.", llama="--port")
    model_name: str = entry("--model-name", TEXT, "luce", "The model's name in replies.")
    api_key: SecretStr | None = entry(
        "--api-key PFLASH_API_KEY", KEYS, None, "Clients must send this key.", llama="--api-key"
    )
    allowed_origins: tuple[str, ...] | None = entry(
        "--allow-origin", ORIGINS, None, "The web pages that may call the server.", llama="--cors-origins"
    )
    max_queue: int = entry("--max-queue", integer(0), "64", "How many requests may wait. One more gets a 503.")
    keep_alive_seconds: float = entry(
        "--keep-alive",
        POSITIVE,
        "15",
        "Seconds of silence after which a stream gets a sign of life.",
        llama="--sse-ping-interval",
    )
    drain_seconds: float = entry("--drain-timeout", SECONDS, "30", "How long shutdown waits for replies to finish.")
    chat_page: bool = entry("--chat-page", ON_OFF, "on", "Whether browsers get the chat page at /.")
    stored_turns_mib: int = entry(
        "--stored-turns-mib",
        integer(0),
        "256",
        "Memory for the turns that previous_response_id can name; 0 keeps none.",
    )
    text_cache_mib: int = entry(
        "--text-cache-mib",
        integer(1),
        "256",
        "Memory for the views of conversations. Each tokenizer gets a sixteenth as much, for recent texts.",
    )
    inspect: bool = entry(
        "--inspect", BOOLEAN, "0", "Show the text of the latest requests, and what was kept, under /status."
    )
    shortened_notice: bool = entry(
        "--shortened-notice", BOOLEAN, "0", "End each reply that was made from shortened text with a line that says so."
    )
    upstream: str | None = entry(
        "--prefill-upstream-base",
        BASE_URL,
        None,
        "An OpenAI-style server that generates the replies. With no path, /v1 is added.",
    )
    upstream_key: SecretStr | None = entry("--prefill-upstream-key PFLASH_UPSTREAM_KEY", SECRET, None, "Its key.")
    upstream_model: str | None = entry(
        "--prefill-upstream-model",
        TEXT,
        None,
        "The model that answers every request. Default: the one that the client names, or the upstream's only one.",
    )
    thinking_tokens: int | None = entry(
        "--think-max-tokens",
        integer(0),
        None,
        "The most that any reply may spend on reasoning.",
        llama="--reasoning-budget",
    )
    answer_tokens: int = entry(
        "--hard-limit-reply-budget",
        integer(0),
        "4096",
        "End reasoning when only this many tokens are left, or half of the limit if that is less; 0 never does.",
    )
    effort_low: int | None = entry(
        "--reasoning-effort-low", or_off(integer(0)), "2048", "The reasoning budget of that effort, and of minimal."
    )
    effort_medium: int | None = entry("--reasoning-effort-medium", or_off(integer(0)), "8192", "The same for medium.")
    effort_high: int | None = entry("--reasoning-effort-high", or_off(integer(0)), "32768", "The same for high.")
    effort_xhigh: int | None = entry("--reasoning-effort-x-high", or_off(integer(0)), "off", "The same for xhigh.")
    effort_max: int | None = entry("--reasoning-effort-max", or_off(integer(0)), "off", "The same for max.")
    max_context: int | None = entry(
        "--max-ctx",
        integer(16),
        None,
        "Served prompt plus reply, in tokens. Default: the most that the model and the memory plan allow.",
        llama="-c --ctx-size",
    )
    max_raw_tokens: int = entry("--max-raw-tokens", integer(1), "1048576", "The longest prompt that is compressed.")
    default_max_tokens: int = entry(
        "--default-max-tokens --max-tokens",
        integer(1),
        "16000",
        "The reply limit of a request that names none.",
        llama="-n --predict --n-predict",
    )
    chat_template_file: Path | None = entry(
        "--chat-template-file",
        PATH,
        None,
        "A Jinja template to use in place of the model's own.",
        llama="--chat-template-file",
    )
    projector: str | None = entry(
        "--mmproj",
        or_off(MODEL),
        "auto",
        "The projector, with which the model reads images. auto takes the one that an hf: model comes with.",
        llama="-mm --mmproj",
    )
    image_least_tokens: int | None = entry(
        "--image-min-tokens",
        integer(4, 16384),
        None,
        "A smaller image is scaled up to this, if the model takes any size.",
        llama="--image-min-tokens",
    )
    image_most_tokens: int | None = entry(
        "--image-max-tokens",
        integer(4, 16384),
        None,
        "A larger image is scaled down to this, if the model takes any size.",
        llama="--image-max-tokens",
    )
    template_variables: dict[str, Any] | None = entry(
        "--chat-template-kwargs",
        JSON_OBJECT,
        None,
        "Variables for the template, where a request does not set them.",
        llama="--chat-template-kwargs",
    )
    default_thinking: bool | None = entry(
        "--default-thinking",
        ON_OFF,
        None,
        "Whether the model reasons, if a request does not say. Default: the template's.",
    )
    default_effort: str | None = entry(
        "--default-reasoning-effort",
        choice("minimal", "low", "medium", "high", "xhigh", "max"),
        None,
        "The same for its effort.",
        llama="--reasoning-effort",
    )
    default_temperature: float | None = entry(
        "--default-temperature",
        number(0, 100),
        None,
        "The temperature of a request that names none. Default: the model file's.",
        llama="--temp --temperature",
    )
    default_top_k: int | None = entry("--default-top-k", integer(-1), None, "The same for top_k.", llama="--top-k")
    default_top_p: float | None = entry("--default-top-p", SHARE, None, "The same for top_p.", llama="--top-p")
    default_min_p: float | None = entry("--default-min-p", SHARE, None, "The same for min_p.", llama="--min-p")
    default_repetition_penalty: float | None = entry(
        "--default-repetition-penalty", number(0.01, 100), None, "The same for that penalty.", llama="--repeat-penalty"
    )
    default_presence_penalty: float | None = entry(
        "--default-presence-penalty", number(-2, 2), None, "The same for that penalty.", llama="--presence-penalty"
    )
    default_frequency_penalty: float | None = entry(
        "--default-frequency-penalty", number(-2, 2), None, "The same for that penalty.", llama="--frequency-penalty"
    )
    default_rep_window: int | None = entry(
        "--default-rep-window",
        integer(0),
        None,
        "The same for the tokens that penalties count.",
        llama="--repeat-last-n",
    )
    default_seed: int | None = entry(
        "--default-seed",
        integer(0),
        None,
        "The seed of a request that names none. Default: a random one.",
        llama="-s --seed",
    )
    default_grammar: str | None = entry(
        "--default-grammar", TEXT, None, "A GBNF grammar for requests without tools or a format.", llama="--grammar"
    )
    default_schema: dict[str, Any] | None = entry(
        "--default-json-schema", JSON_OBJECT, None, "The same with a JSON schema.", llama="-j --json-schema"
    )
