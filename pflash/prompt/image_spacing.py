"""How a chat template sets an image among the text. Found by rendering sample chats.

Templates never see our images, only their marks, so that a message stays one text whose place in the prompt is known.
"""

from typing import Any

from pflash.errors import RequestError
from pflash.prompt.chat import text_part
from pflash.prompt.images import Spacing
from pflash.prompt.template import ChatTemplate

_IMAGE = {"type": "image"}
_FIRST, _SECOND, _BLANK = "sample_first", "sample_second", "\t"


def spacing_of(template: ChatTemplate, marker: str, padding: str) -> tuple[Spacing, bool]:
    """With whether it trims the text beside an image. The model's processor adds `padding` around the `marker`."""

    def shown(*parts: dict[str, Any]) -> str:
        try:
            return template.render_parts(list(parts))
        except RequestError:
            return ""

    between = shown(text_part(_FIRST + _BLANK), _IMAGE, text_part(_BLANK + _SECOND))
    before, found, after = between.partition(_FIRST)[2].partition(_SECOND)[0].partition(marker)
    if not found or (before + after).strip():  # it knows no images, or says more of them than we would
        return Spacing(padding, padding), False
    trims, before, after = _BLANK not in before, before.removeprefix(_BLANK), after.removesuffix(_BLANK)
    for_text, for_image = shown(text_part(_FIRST)).partition(_FIRST)[0], shown(_IMAGE).partition(before + marker)[0]
    gap = for_text[len(for_image) :] if for_text.startswith(for_image) else ""
    return Spacing(before + padding, padding + after, gap if gap.isspace() else ""), trims
