"""A program: a PDF on standard input, and on standard output JSON with its pages' text, or with what is wrong.

PDFium cannot be interrupted or shared by threads, and a crafted file can make it crash or fill the memory, so it has a
process to itself. This imports nothing of pflash, in order to start quickly.
"""

import json
import math
import resource
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import pypdfium2
from pypdfium2 import raw

_MOST_MEMORY = 2 << 30
_LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
_SAMPLED_CHARACTERS = 100
_WITHOUT_COMMENT = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)  # a popup repeats its parent's


def read(data: bytes, most_pages: int, most_characters: int) -> list[list[str]] | str:
    """For each page, its text layer and then what was added to it."""
    try:
        document, pages, characters = pypdfium2.PdfDocument(data), [], 0
        document.init_forms()
        if len(document) > most_pages:
            return f"has {len(document):,} pages, and the limit is {most_pages:,}"
        for page in document:
            pages.append([_text_layer(page), *dict.fromkeys(_additions(page, document.formenv))])
            page.close()
            if (characters := characters + sum(map(len, pages[-1]))) > most_characters:
                return f"has more text than the limit of {most_characters:,} characters"
    except pypdfium2.PdfiumError as error:
        if error.err_code in _LOCKED:
            return "is protected by a password; save a copy without one"
        return "is damaged or cut short"
    return pages


def _text_layer(page: pypdfium2.PdfPage) -> str:
    """PDFium orders text as the page is turned for viewing, so it is first turned the way that its text runs."""
    layer = page.get_textpage()
    places = range(0, layer.count_chars(), 1 + layer.count_chars() // _SAMPLED_CHARACTERS)
    drawn = (place for place in places if not raw.FPDFText_IsGenerated(layer, place))
    turns = Counter(round(-raw.FPDFText_GetCharAngle(layer, place) / (math.pi / 2)) % 4 * 90 for place in drawn)
    if (turn := max(turns, key=turns.__getitem__, default=0)) != page.get_rotation():
        page.set_rotation(turn)
        layer = page.get_textpage()
    # The second leaves out what is cropped away, but joins lines that run sideways.
    return str(layer.get_text_range() if any(turns) else layer.get_text_bounded())


def _additions(page: pypdfium2.PdfPage, form: pypdfium2.PdfFormEnv | None) -> Iterator[str]:
    """What people have filled in or written on it, which is no part of the text layer."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind, is_hidden = (
            raw.FPDFAnnot_GetSubtype(annotation),
            raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN,
        )
        if is_hidden or kind in _WITHOUT_COMMENT:
            pass
        elif kind != raw.FPDF_ANNOT_WIDGET:
            if comment := _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"):
                yield f"[Comment: {comment}]"
        elif form and (value := _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)):
            label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
            yield f"[Form field {label or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)}: {value}]"
        raw.FPDFPage_CloseAnnot(annotation)


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    getter(*arguments, buffer := (raw.FPDF_WCHAR * (size // 2))(), size)
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "ignore").split())


if __name__ == "__main__":
    pages, characters, seconds = map(int, sys.argv[1:])
    for kind, most in {
        resource.RLIMIT_AS: _MOST_MEMORY,
        resource.RLIMIT_CPU: seconds + 1,  # in case its parent is killed
        resource.RLIMIT_CORE: 0,
    }.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (most, most))
    json.dump(read(sys.stdin.buffer.read(), pages, characters), sys.stdout)
