"""What a piece of code needs: what encloses it, and the definitions of the names that it uses."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from pflash.compression.closure.code import Code, Piece
from pflash.compression.closure.document import Document
from pflash.compression.closure.links import SURE, Link, Rank
from pflash.compression.closure.syntax import HEAD_LENGTH, NAME
from pflash.prompt.prompt import Span

_REMARK_OR_STRING = re.compile(
    r"(?P<remark>/\*[\s\S]{0,4000}?\*/|/(?<![:\w]/)/.*|#(?<!\S#) .*|(\"\"\"|''')(?<!f...)[\s\S]{0,8000}?\2)"
    r"|\"(?:[^\"\\\n]|\\.){0,400}\"|'(?<![\w&<]')(?:[^'\\\n]|\\.){0,400}'|(?<=\bf)'[^'\n]{0,400}'"
)
_LOCAL = re.compile(r"(?m)(?:^[ \t]+|\b(?:for|as) )(\w+)(?= = | in |:$)")
_PYTHON = re.compile(r"[:(,]$|\)(?: ->.{1,80})?:(?! [A-Z][^=]* =)")  # Ruby, Scala and Elixir have `def` too
_DISTINCTIVE = re.compile(r"\w(?:_|[A-Z])|\w{9}|[A-Z]\w{3}")
_INTERPOLATED = re.compile(r"\{[^{}]*\}|\$\(?\w+[^)\"]*")
_CONSTANT = re.compile(r"\b[A-Z][A-Z\d]+_[A-Z\d_]+\b")
# Each name, with the word and the dot before it and the bracket after it. A match only takes up to the name's start.
_USE = re.compile(rf"(?<!\w)(?=[\w?.:@-])(?:(?<![.@])(?<!->|::|\.#)|(\w*)(\??\.#?|->|::|@))(?=({NAME})( ?\()?)")
_SELVES = ("self", "this", "cls", "Self", "@")
# Every language's own types have these, so that `x.get()` says little about a class's `get`.
EVERYWHERE = re.compile(
    r"get|set|add|has|append|push|pop|delete|remove|insert|clear|keys|values|items|entries|map|filter|find|join|split"
    r"|read|write|close|len|length|size|next|iter|clone|copy|new|from|into|fmt|format|to_string|toString|String|Error"
)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "constructor", "initialize", "init")
_MERGES = ("<<:", "extends:")  # entries of YAML that stand for others
_MOST_NAMESAKES = 3
_NEARBY = 32  # definitions of a name on either side, among which its own is sought
_SHORT_FIELD, _LONGEST_STATEMENT = 8, 25  # lines
_AMBIGUOUS, _ASSIGNED = 0.0, 1.0  # the strengths of guesses
_SETS = re.compile(r"(?:self\.|this\.#?|this->|@)(\w+)(?=(?:: [^=\n]{1,80}|(?:, self\.\w+){1,6})? *[-+|]?=[^=])")


class Uses:
    def __init__(self, document: Document, code: Code) -> None:
        self._document, self._code = document, code
        self._assignments: dict[Piece, dict[str, list[int]]] = {}
        self._resolved: set[tuple[object, ...]] = set()  # uses, each with the scope in which it was looked up
        self._opened: set[tuple[Piece, bool]] = set()

    def links(self, piece: Piece) -> Iterator[Link]:
        document, code = self._document, self._code
        yield Link(code.span(piece), "rest of the block", rank=Rank.SHOWN)
        if piece.container:
            yield from (Link(code.span(piece.container), "enclosing block", rank=r) for r in (Rank.SHOWN, Rank.NEEDED))
        if piece.kind == "container":
            merged = (each for each in piece.members[:_SHORT_FIELD] if document.line(each.head).startswith(_MERGES))
            yield from (Link(code.span(each), "enclosing block") for each in merged)
        if piece.kind == "container" and document.line(piece.block_end - 1).startswith(("}", "end")):
            yield Link(document.lines(piece.block_end - 1, piece.block_end), "enclosing block", rank=Rank.SHOWN)
        if piece.kind != "import":
            yield from self._used_in(code.span(piece), piece)

    def _used_in(self, span: Span, user: Piece) -> Iterator[Link]:
        source = _REMARK_OR_STRING.sub(_names_in, self._document.text[span.begin : span.end])
        uses: dict[tuple[str, str, bool], None] = {}  # name, receiver, and whether it is called
        definitions, local = self._code.definitions, set()
        if user.kind == "function" and " global " not in source:
            local = {name for name in _LOCAL.findall(source) if name.islower()} if self._is_python(user) else set()
            local |= set(re.findall(r"[(,*] ?([a-z_]+)(?=[,):=])", self._document.line(user.head)[:300]))
        for word, dot, name, bracket in dict.fromkeys(_USE.findall(source)):
            receiver = word or (dot and ("@" if dot == "@" else "?"))
            if receiver in _SELVES or (name in definitions and (receiver or not (name in user.names or name in local))):
                uses[name, receiver, bool(bracket)] = None
        for name, receiver, is_call in uses:
            if (use := (name, receiver, is_call, user.file, user.container, user.kind)) in self._resolved:
                continue
            self._resolved.add(use)
            yield from self._definitions(user, name, receiver, is_call)
            if receiver in _SELVES and user.container:
                yield from self._assigned(user.container, name)

    def _definitions(self, user: Piece, name: str, receiver: str, is_call: bool) -> Iterator[Link]:
        found = self._code.definitions.get(name, [])
        index = bisect_left(found, user.first, key=lambda piece: piece.first)
        found = [piece for piece in found[max(0, index - _NEARBY) : index + _NEARBY] if piece is not user]
        imports = [piece for piece in found if piece.kind == "import" and piece.file == user.file and not receiver]
        yield from (Link(self._code.span(piece), f"imports {name}") for piece in imports[:_MOST_NAMESAKES])
        found = self._in_scope([piece for piece in found if piece.kind != "import"], user, receiver, is_call)
        near = [piece for piece in found if piece.file == user.file]
        is_foreign = receiver != "" and receiver not in _SELVES and receiver not in self._code.definitions
        is_vague = EVERYWHERE.fullmatch(name) if is_foreign else False
        if not near and not imports and (is_foreign or not receiver):
            is_vague = is_vague or not _DISTINCTIVE.search(name) or (self._is_python(user) and not receiver)
        found = sorted(near or found, key=lambda piece: abs(piece.head - user.head))
        for place, piece in enumerate(found):
            is_overload = piece.container is not None and piece.container is user.container
            is_sure = len(found) <= (_MOST_NAMESAKES if near else 1) or (not is_foreign and (is_overload or place == 0))
            yield Link(self._code.span(piece), f"defines {name}", SURE if is_sure and not is_vague else _AMBIGUOUS)
            if is_sure and not is_vague:
                yield from self._members(piece, is_call or user.kind == "container")

    def _in_scope(self, found: list[Piece], user: Piece, receiver: str, is_call: bool) -> list[Piece]:
        """The definitions that a use can mean. `receiver` is the word before its dot."""
        around = [user.container] if user.container else []
        while around and around[-1].container:
            around.append(around[-1].container)
        own = [piece for piece in found if piece.container in around or piece.container is user]
        free = [piece for piece in found if not (piece.container and piece.container.names)]
        if receiver in _SELVES:
            return own or [piece for piece in found if piece.container or piece.kind == "function"]
        if receiver:
            return [piece for piece in found if piece.container and receiver in self._head(piece.container)] or found
        if self._is_python(user):
            is_constant = all(name.isupper() for piece in own for name in piece.names)  # as a default is
            return free or (own if is_call or is_constant else [])  # a body reaches a member only through `self`
        return own or free or [p for p in found if is_call or p.kind == "container" or p.names[0].isupper()]

    def _head(self, container: Piece) -> list[str]:
        return re.findall(NAME, self._document.line(container.head)[:HEAD_LENGTH])

    def _is_python(self, piece: Piece) -> bool:
        head = self._document.line(piece.head)
        return piece.kind == "function" and head.startswith(("def ", "async def ")) and _PYTHON.search(head) is not None

    def _members(self, container: Piece, is_built: bool) -> Iterator[Link]:
        """A type comes with its fields, and with its constructors if it is built. Other methods come when called."""
        if container.names and container.members and (container, is_built) not in self._opened:
            self._opened.add((container, is_built))
            for member in container.members:
                is_field = member.kind == "statement" and member.end - member.head < _SHORT_FIELD
                if is_field or (is_built and _is_constructor(member)):
                    yield Link(self._code.span(member), f"defines {container.names[0]}")

    def _assigned(self, container: Piece, attribute: str) -> Iterator[Link]:
        """The statements that set it, each under its method's head. A constructor comes whole, with its defaults."""
        document, code = self._document, self._code
        if container not in self._assignments:
            self._assignments[container] = defaultdict(list)
            for match in _SETS.finditer(document.text, *document.lines(container.end, container.block_end)):
                self._assignments[container][match[1]].append(match.start())
        places, reason = self._assignments[container].pop(attribute, []), f"assigns {attribute}"
        for place in places:
            if not (method := code.at(place)):
                continue
            if _is_constructor(method):
                yield Link(code.span(method), reason)
                continue
            line = document.line_at(place)
            statement = document.lines(line, code.block_end(line, min(method.end, line + _LONGEST_STATEMENT)))
            strength = SURE if len(places) <= 1 + _MOST_NAMESAKES else _ASSIGNED
            yield Link(document.lines(method.head, method.head + 1), reason, strength, Rank.SHOWN)
            yield Link(statement, reason, strength, Rank.SHOWN)


def _is_constructor(method: Piece) -> bool:
    own = method.container.names if method.container else []
    return any(name in _CONSTRUCTORS or name in own for name in method.names)


def _names_in(match: re.Match[str]) -> str:
    """A remark that says "defaults to MAX_WAIT" is of no use without the value."""
    return f" {' '.join((_CONSTANT if match['remark'] else _INTERPOLATED).findall(match[0]))} "
