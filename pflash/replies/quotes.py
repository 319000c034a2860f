"""Follows the Markdown of a reply, to tell whether markup at some place is only being shown."""

import re
from dataclasses import dataclass

_FENCE = re.compile(r"(?P<indent>(?:[ \t>]|[-*+] |\d{1,9}[.)] )*)(?P<run>`{3,}(?!.*`)|~{3,})(?P<info>.*)")
_MARK = re.compile(r"\\`|`+|<(?:code|pre)[ >]|</(?:code|pre)>|<!--|-->")
_LANGUAGE = re.compile(r"[\w+#-]*\s*")
_BLOCK_QUOTE = re.compile(r"[ \t]*(?:[-*+] +|\d+[.)] +)?>")
_ELEMENTS = {"<code": "</code>", "<pre": "</pre>", "<!--": "-->"}
_QUOTATION_MARKS = dict(zip("\"'`“‘«「*(", "\"'`”’»」*)", strict=True))
_LONGEST_RUN = 16  # of backticks that we tell apart
_LONGEST_FENCE_LINE = 256


@dataclass(frozen=True)
class Quote:
    is_certain: bool = False  # if not, the model may have forgotten to close it
    closer: str | None = None  # without which it never was a quote


class Quotes:
    def __init__(self) -> None:
        self._fence, self._indent, self._depth, self._nests = "", 0, 0, False
        # Whether a fence was closed is unclear after a run at the end of a line, and just after one within Markdown.
        self._lost_count, self._may_have_opened = False, False
        self._closer: str | None = None  # of inline code or an HTML element
        self._line: Quote | None = None  # by how this line began
        self._starts_line, self._follows_blank, self._has_text = True, False, False

    def after(self, text: str) -> Quote | None:
        """Takes the text up to some markup, from where the markup before it ended."""
        *whole, begun = text.split("\n")
        for line in whole:
            self._read(line, is_whole=True)
            self._starts_line, self._line = True, None
        self._read(begun, is_whole=False)
        self._starts_line, self._has_text = False, True
        if self._line and self._line.is_certain:
            return self._line
        closer = self._closer or _QUOTATION_MARKS.get(begun[-1:])
        is_fenced = self._fence or self._lost_count or self._may_have_opened
        return Quote() if is_fenced else Quote(closer=closer) if closer else self._line

    def _read(self, line: str, is_whole: bool) -> None:
        fence = _FENCE.fullmatch(line) if len(line) <= _LONGEST_FENCE_LINE else None
        if self._starts_line:
            if _BLOCK_QUOTE.match(line):
                self._line = Quote(is_certain=True)
            elif line.startswith(("    ", "\t")) and not self._fence:
                self._line = Quote(is_certain=self._follows_blank and self._has_text)
            self._follows_blank, self._has_text = not line.strip(), self._has_text or bool(line.strip())
            if is_whole and self._follows_blank and (self._closer or "").startswith("`"):
                self._closer = None
        self._may_have_opened &= not (is_whole or line.strip())
        if self._fence:
            self._lost_count |= not fence and line.rstrip().endswith(self._fence)
            self._read_fenced(fence, is_whole)
            self._may_have_opened = self._nests and not self._fence
        elif fence and self._starts_line:
            self._open(fence["run"], len(fence["indent"]), fence["info"])
        else:
            self._read_inline(line, is_whole)

    def _read_fenced(self, fence: re.Match[str] | None, is_whole: bool) -> None:
        if not fence or not fence["run"].startswith(self._fence) or fence["indent"].strip("> \t"):
            return
        is_bare = is_whole and not fence["info"].strip() and len(fence["indent"]) <= self._indent + 3
        if is_bare or not self._starts_line:
            self._depth -= 1
            self._fence = self._fence if self._depth else ""
        elif self._nests and fence["info"].strip():
            self._depth += 1

    def _read_inline(self, line: str, is_whole: bool) -> None:
        for found in _MARK.finditer(line):
            mark = found[0][:_LONGEST_RUN]
            if self._closer:
                self._closer = None if mark.lstrip("\\") == self._closer else self._closer
            elif mark.startswith("```") and is_whole and _LANGUAGE.fullmatch(line, found.end()):
                return self._open(found[0], 0, line[found.end() :])  # models also open one at the end of a sentence
            else:
                self._closer = mark if mark[0] == "`" else _ELEMENTS.get(mark.rstrip(" >"))

    def _open(self, run: str, indent: int, info: str) -> None:
        """Models put fences within a fence of Markdown without making the outer one longer."""
        self._fence, self._indent, self._depth, self._closer = run, indent, 1, None
        self._nests = info.strip().lower() in ("md", "markdown")
