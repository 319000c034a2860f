"""Made-up vocabularies and chat templates of the two kinds that Gemma models have."""

from collections.abc import Iterable
from itertools import islice

from gguf import TokenType

from pflash.models.bpe import SPACE
from pflash.models.vocabulary import GEMMA4, GEMMA4_MARKUP, SENTENCEPIECE, Vocabulary

_FIRST = ["<pad>", "<eos>", "<bos>", "<unk>"]
_CONTROLS = {
    "gemma3": "<start_of_turn> <end_of_turn> <start_of_image> <end_of_image> <image_soft_token>",
    "gemma4": "<|turn> <turn|> <|image> <image|> <|image|> <|tool> <tool|> <|think|>",
}
_GEMMA3_WHOLES = ["\n", "\n\n", "  ", "   ", "<b>", "</b>"]

_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}"
    "{{ message.content + '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
_GEMMA4_TEMPLATE = (
    '{% macro shown(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key in value %}"
    "{{ ',' * (not loop.first) + key }}:{{ shown(value[key]) }}{% endfor %}{{ '}' }}"
    "{% elif value is sequence %}[{% for item in value %}{{ ',' * (not loop.first) }}{{ shown(item) }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
    "{{ bos_token }}{% if tools %}{{ '<|turn>system\\n<|tool>' + shown(tools) + '<tool|><turn|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|turn>' + message.role | replace('assistant', 'model') + '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<|tool_call>call:{{ call.function.name }}{{ shown(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{{ '<turn|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn>model\\n' }}"
    "{% if not enable_thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}{% endif %}"
)
TEMPLATES = {"<start_of_turn>": _GEMMA3_TEMPLATE, "<|turn>": _GEMMA4_TEMPLATE}  # by the token that opens a turn


def gemma_vocabulary(architecture: str, size: int, candidates: Iterable[tuple[str, ...]]) -> Vocabulary:
    """Reserved tokens, bytes and printable ASCII, then as many of the merges as there is room for."""
    is_scored = architecture == "gemma3"
    kinds = dict.fromkeys([*_FIRST, *_CONTROLS[architecture].split()], TokenType.CONTROL)
    kinds |= dict.fromkeys(_GEMMA3_WHOLES if is_scored else GEMMA4_MARKUP, TokenType.USER_DEFINED)
    kinds |= dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE)
    kinds |= dict.fromkeys([SPACE, *map(chr, range(33, 127))], TokenType.NORMAL)
    merges: list[tuple[str, ...]] = []
    if not is_scored:
        kinds["\n"], merges = TokenType.NORMAL, [("\n", "\n"), (SPACE, SPACE)]
    merges += islice(candidates, size - len(kinds) - len(merges))
    kinds |= dict.fromkeys(map("".join, merges), TokenType.NORMAL)
    return Vocabulary(
        pre=SENTENCEPIECE if is_scored else GEMMA4,
        tokens=list(kinds),
        types=list(map(int, kinds.values())),
        merges=[] if is_scored else list(map(" ".join, merges)),
        roles={role: _FIRST.index(f"<{role}>") for role in ("bos", "eos")},
        adds_bos=True,
        scores=[-float(rank) for rank in range(size)] if is_scored else [],
    )
