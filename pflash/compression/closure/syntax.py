"""Says what a line of source code opens, and which names it defines. One set of patterns serves all languages."""

import re
from typing import Literal

import numpy as np

from pflash.compression.closure.document import Document, among
from pflash.prompt.pins import Mask

Kind = Literal["function", "container", "import", "statement"]

NAME = r"[^\W\d]\w*"
_MODIFIERS = (
    r"(?:(?:export|default|pub(?:\([\w :]+\))?|public|(?:file)?private|protected|internal|static|final|abstract|async"
    r"|unsafe|inline|extern(?: \"C\")?|declare|sealed|open|data|case|partial|typedef|const(?= fn| enum| unsafe)"
    r"|override|suspend|local(?= f)|template ?<[^{]*?>) +){0,5}"
)
_CONTAINER = re.compile(
    rf"{_MODIFIERS}(?:(?:class|@?interface|trait|struct|record|object|protocol) +(?:[A-Z_]+ (?=[A-Z]\w+ *[:{{]))?"
    rf"(?P<name>{NAME})(?: *[:{{<(\[]|$| +(?:extends|implements|final|where|<))"
    r"|impl[ <]|(?:namespace|(?:def)?module|mod|extension) [\w.:]* *(?:\{|do)?$)|extern \"C\" \{"
)
FUNCTION = re.compile(
    rf"\(?{_MODIFIERS}(?:def(?:p|n-?|un|macro)?|fn|func|fun|function\*?|sub|subroutine|proc|procedure|macro_rules!) +"
    r"(?:\([^)]*\) *|<[^(]{1,60}> )?(?:[\w.]+[.:])?(?P<name>[\w$-]+)[?!]?(?: *(?:[(<\[{=]|$)|: [A-Z]| do$)"
)
_IMPORT = re.compile(
    r"import +(?:[({*\"']|(?:static |type )?[\w.*]+(?:$|[,;]| +(?:as|from|\{|=|#)))|from [\w.]+ import |# *include\b"
    r"|package [\w.]+;?$|(?:pub(?:\(\w+\))? )?use \w+[:;\\]|using [\w. =:<>]+;|extern crate "
    r"|require(?:_relative)? ['\"]|(?:source|\.) \S+$"
)
_DECLARATION = re.compile(
    rf"(?:# *define +|define\(['\"]|\(def |@(?=\w+ [\"\d\[%:])|(?:my|our) [$@%]|\w+ (?:\"\w+\" )?\"(?=[\w-]+\" \{{)"
    rf"|let (?:rec )?(?=[\w ()]+=)|{_MODIFIERS}(?:const|let|var|val|local|type|data|enum(?: class)?|union|export"
    r"|static(?= (?:mut )?\w+:)|readonly|declare -\w+) +(?:mut +)?"
    r"(?=[\w$]+(?: *[=:;,{<\[]|$| +(?:struct|interface|func|[\w.*\[\]]+(?:$| *[=\[{])))))(?!mut )(?P<name>[\w$-]+)"
)
SQL = re.compile(
    r"(?i)(?:create|alter) (?:\w+ ){0,3}?(?:table|view|function|procedure|type|index|trigger) (?:if not exists |only )?"
    r"(?:\w+\.)?[\"`]?(?P<name>\w+)[\"`]?(?: ?\(|$| as\b| on\b| add\b)"
)
# Of R, Haskell and Julia.
_EQUATION = re.compile(r"(?P<name>[a-z][\w.]*)(?: <- | :: |\([\w, :]*\) = |(?: \w{1,2}){1,4} =(?: |$))")
_KEY = re.compile(r"(?P<name>[a-z.][\w./-]*):(?: &(?P<anchor>[\w-]+)|(?P<rest> .*))?$")  # of YAML, or a rule of make
_ENTRY = re.compile(r"(?:- )?[\w./<-]+:(?: |$)|- [\w./\"'-]+$")
GROUP = re.compile(r"(?:export )?(?:(?:const|var|type) \($|(?:const|let|var) [{\[])")
_ASSIGNMENT = re.compile(r"(?P<names>[\w$.]+(?:, *\w+)*)(?:\[[^=]*\])?(?:\??: [^=]+?)? *(?:[-+*|:?]?=)(?!=)")
_SIGNATURE = re.compile(
    r"(?:[\w:<>,*&\[\]?.@]+[ *&]+){0,8}?[*#]?(?:[\w<>, ]+::)*(?P<name>~?[\w$-]+|operator ?\W{1,3})(?:<[^(]*>)? ?\("
)
_VARIABLE = re.compile(
    r"(?:[\w:<>,*&\[\]?.#]+[ *&]+){1,8}?(?:\(\*)?(?P<name>\w+)\)? *(?:\[[^=]*\] *)?(?:[=;({]|, *\**\w+[,;])"
)
_MEMBER = re.compile(
    r"(?:(?:public|private|protected|readonly|static|pub(?:\(\w+\))?) )*#?(?P<name>[\w$-]+)[?!]? *[:;,=(]"
)
CONTROL = re.compile(r"(?:if|else|elif|for|while|until|switch|catch|do|try|with|case|return|match|except|finally)\b")
OPENS = re.compile(r"(?:[{(\[]|\b(?:then|do|in))(?: *(?://|/\*|#).*)?$")
_BODY = re.compile(r"(?:\)[^;(){}]{0,80}|^)\{")
_PROSE = re.compile(r"^[^\"']*?(?:\b[A-Za-z]+,? ){6}")
CLOSES = re.compile(r"(?:[)\]}][^{(\[:]*|end|fi|done|esac)$")
LABEL = re.compile(r"(?!else|try|finally|except)\w+(?: slots)?:$")
HEAD_LENGTH = 200  # characters of a line that say what it is
_SIGNATURE_LINES = 16
_BY_KEYWORD = " ".join(each.pattern for each in (SQL, FUNCTION, _CONTAINER, _IMPORT, CONTROL, _DECLARATION))
_KEYWORD_OPENINGS = [int.from_bytes(word[:3].encode(), "little") for word in re.findall("[a-z]{2,}", _BY_KEYWORD)]


def may_be_code(document: Document) -> Mask:
    """Per line. For no other does `kind_of` find anything outside a container."""

    def having(*signs: str) -> Mask:
        return document.lines_at(document.places_of(signs))

    letters = [document.openings(ahead) | 0x20 for ahead in range(3)]  # in lower case
    letters[2] *= letters[2] - ord("a") < 26
    has_keyword = np.isin(letters[0] | letters[1] << 8 | letters[2] << 16, _KEYWORD_OPENINGS)
    last = document.characters[np.minimum(document.lasts, document.firsts + HEAD_LENGTH) - 1]
    braces, lines = np.append(0, np.cumsum(having("{"))), np.arange(len(last))
    may_have_body = having("(") & (braces.take(lines + _SIGNATURE_LINES, mode="clip") > braces[lines])
    may_have_body |= having(":") & (np.diff(document.indents, append=0) > 0)
    has_sign = having("=", ";", "<", "::", "{") | among(document.openings(), "#@.(") | among(last, "([")
    return np.asarray(has_keyword | has_sign | may_have_body)


def kind_of(document: Document, line: int, text: str, is_inside: bool) -> tuple[Kind, list[str]] | None:
    """None for what may be prose. Each pattern sees a bounded line."""
    if text[0] in "CcAa" and (match := SQL.match(text)):
        return "function", [match["name"]]
    if text[0].islower() or text[0] in "#@.(":
        if match := FUNCTION.match(text):
            return "function", [match["name"]]
        if match := _CONTAINER.match(text):
            return "container", [match["name"]] if match["name"] else []
        if _IMPORT.match(text):
            return "import", []
        if CONTROL.match(text):
            is_block = OPENS.search(text) or (text[-1] == ":" and _is_followed_by_body(document, line))
            is_code = is_inside or (is_block and (text[-1] in "{:" or ";" in text or "$" in text))
            return ("statement", []) if is_code else None
        if match := _DECLARATION.match(text):
            match = (text[-1] in ";{=" and text.startswith("const") and _VARIABLE.match(text)) or match
            return "function" if "=>" in text or "function" in text else "statement", [match["name"]]
        if match := _EQUATION.match(text):
            return "function" if "function" in text or "<-" not in text else "statement", [match["name"]]
        if ":" in text and _is_followed_by_body(document, line) and (match := _KEY.match(text)):
            if not match["rest"] and _ENTRY.match(document.line(line + 1)):
                return "container", [match["anchor"] or match["name"]]
            if document.text[document.starts[line + 1]] == "\t" and not document.indents[line]:
                return "function", [match["name"]]
    if "=" in text and (match := _ASSIGNMENT.match(text)):
        names = [name.rpartition(".")[2] for name in re.split(", *", match["names"])]
        is_table = text.endswith("{") and "function" not in text and names[0] in ("exports", "prototype")
        return "statement", [] if is_table else names
    if "(" in text and (match := _SIGNATURE.match(text)) and _has_body(document, line):
        is_call = "=>" in text or "function" in text[match.end() :] or text[match.end() : match.end() + 1] in "'\""
        return ("statement", []) if is_call else ("function", [match["name"]])
    ends_as_code = text[-1] in "{([" or (text[-1] == ";" and (is_inside or re.search(r"[_*(=\[]|^\w+ \w+ ?\w*;", text)))
    if not (ends_as_code or is_inside or (";" in text and re.search(r"; *(?:/[/*]|#)", text))):
        return None
    if not is_inside and _PROSE.search(text.partition("/")[0]):
        return None
    if is_inside and (LABEL.match(text) or CLOSES.match(text)):
        return None
    match = _VARIABLE.match(text) or (_MEMBER.match(text) if is_inside else None)
    return "statement", [match["name"]] if match else []


def _is_followed_by_body(document: Document, line: int) -> bool:
    return document.indents[line + 1] > document.indents[line]


def _has_body(document: Document, head: int) -> bool:
    """Whether a brace follows the parameters, which may take several lines."""
    indents = document.indents
    for line in range(head, min(head + _SIGNATURE_LINES, len(indents))):
        text = document.line(line)[:HEAD_LENGTH]
        if indents[line] < 0 or (line > head and indents[line] <= indents[head] and text[0] not in "){:"):
            return False
        if _BODY.search(text) or (text.endswith("{") and line > head):
            return True
        if text.endswith(";") and not (line > head and document.line(head).endswith(")")):
            return False
    return False


def imported(statement: str) -> list[str]:
    """The names that it brings in, or those of the modules."""
    statement = re.sub(r"^\s*from \S+ import|from ['\"].*|=.*", "", statement)
    names: list[str] = re.findall(rf"\b({NAME})\b(?![:/]|\.[\w.]+[;/]| as )", statement)
    return [
        name for name in names if name not in ("import", "use", "as", "const", "type", "static", "self", "h", "pub")
    ]
