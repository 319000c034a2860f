"""A request may name one passage only to ask for the next one, or for the one before."""

import re
from collections.abc import Iterator

from pflash.compression.views.layout import Layout
from pflash.prompt.prompt import Span

_LATER = re.compile(
    r"\b(?:(?<!named )after(?:wards?)?|next|follow(?:s|ed|ing)?|below|continu\w+|goe?s? on|keep going|nach|danach"
    r"|darauf|nächste\w*|folg\w+|weiter|après|suiv\w+|suite|suit|ensuite|después|tras|sigu\w+|dopo|depois|após|segu\w+"
    r"|daarna|volg\w+|после|дальше|далее|следу\w+|продолж\w+)\b|之后|后面|接下来|接着|下一|继续|次[のにはを]|続[きけ]|の後|다음",
    re.IGNORECASE,
)
_EARLIER = re.compile(
    r"\b(?:before|previous|preced\w+|above|leads? up|vor(?! welche)|davor|vorher\w*|vorige\w*|avant|précéd\w+"
    r"|antes|anterior|prima di|перед|предыдущ\w+|выше)\b|之前|前面|上一|の前|前の|이전",
    re.IGNORECASE,
)
_LEAST_BYTES, _MOST_BYTES, _OTHER_SIDE_BYTES = 1200, 4000, 500


def neighbours(request: str, layout: Layout, anchor: Span, is_named: bool) -> Iterator[tuple[Span, str, bool]]:
    """With whether each is on the side that was asked for. Histories run backwards, so what is named keeps a little
    of its other side too."""
    is_later, is_earlier = bool(_LATER.search(request)), bool(_EARLIER.search(request))
    far = min(max(2 * anchor.size, _LEAST_BYTES), _MOST_BYTES)
    near = _OTHER_SIDE_BYTES * (is_named and (is_later or is_earlier))
    if anchor.end < len(layout.text) and (reach := far if is_later else near):
        yield layout.rounded(Span(anchor.end, min(anchor.end + reach, len(layout.text)))), "what follows", is_later
    if anchor.begin and (reach := far if is_earlier else near):
        yield layout.rounded(Span(max(0, anchor.begin - reach), anchor.begin)), "what precedes", is_earlier
