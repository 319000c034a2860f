import inspect
import json.decoder
from pydoc_data.topics import topics

SAMPLES = {
    "prose": "It's 1,234.5 km  away; they'LL say \"don't\".\n\n\tNew paragraph...   \r\n" + topics["assignment"],
    "code": inspect.getsource(json.decoder),
    "cjk": "長いプロンプトを速くします。这是一个没有空格的句子，包含１２３和456。한국어 문장도 있습니다. " * 3,
    "emoji": "Fine 👍🏽 family 👨‍👩‍👧‍👦 flag 🇵🇱 heart ❤️ done",
    "marks": "cafe\u0301 and caf\u00e9, हिन्दी भाषा, ภาษาไทย, \u212b",
    "control bytes": "a\x04b \x00\x13\x14 c\x06",
}


def numbered_lines(count, word="item"):
    return "\n".join(f"line {number} tells of {word} {number * 7919 % 1000}." for number in range(count))


def is_subsequence(part, whole):
    remaining = iter(whole)
    return all(character in remaining for character in part)
