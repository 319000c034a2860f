"""Grammar rules for tool calls, in llguidance's syntax. Its own objects have a fixed order of keys, which loses every
optional parameter that a model writes late, so the rules for objects are ours."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import llguidance

from pflash.prompt.chat import as_json
from pflash.prompt.dialect import CallFormat
from pflash.replies.alternatives import Alternative, Walk, unenforceable
from pflash.replies.closed_objects import lists_every_key
from pflash.replies.formats.xml_calls import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from pflash.replies.schemas import Schema

# Free white space would let a model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_END_OF_VALUE = f"\n{END_PARAMETER}\n"
_TRACKED = 64  # the bits in a rule's parameter: one for each key that has been written
_LEFT_TO_THE_LIBRARY = ("patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems")
_ANY_ARGUMENTS: Schema = {"additionalProperties": True}
_LONGEST_PATTERN = 4096
_ESCAPE = r"\\[dDwWsSnrt\W]"
_PLAIN_PATTERN = re.compile(rf"(\^?)((?:{_ESCAPE}|\[(?:{_ESCAPE}|[^][\\])+]|\((?!\?[^:])|[^\\^$[(])*)(\$?)")

quoted = as_json  # a Lark string is a JSON string


def json_rule(schema: Schema, lenient: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


def call_rules(form: CallFormat, tools: Mapping[str, Schema | None]) -> list[str]:
    """The rule `body` is what stands inside a call's tags. A tool without a schema takes any arguments."""
    rules, options = Rules(), []
    for name, schema in tools.items():
        arguments = rules.arguments(name, schema, in_xml=form == "xml")
        if form == "xml":
            options.append(f"{quoted(f'{FUNCTION}{name}>')} NEWLINE {arguments}")
        else:
            options.append(f"{quoted(as_json(name))} middle {arguments}")
    rules.finish()
    if form == "xml":
        return [f"body: {' | '.join(options)}", 'NEWLINE: "\\n"', *rules.lines]
    # A strict call is taken up where the model has already chosen its white space.
    keys = '"\\"parameters\\"" | "\\"arguments\\""' if form == "bare_json" else '"\\"arguments\\""'
    return [
        f'body: "{{" gap "\\"name\\":" gap ({" | ".join(options)}) "}}"',
        f'middle: "," gap ({keys}) ":" gap',
        "gap: /[ \\n]{1,5}/?",
        *rules.lines,
    ]


class Rules:
    """For values in JSON, or for the outermost ones `in_xml`."""

    _comma = '", " '

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._walk, self._names, self._unwritten = Walk(), dict[object, str](), deque[Callable[[], None]]()

    def finish(self) -> None:
        """Values are written from a queue, so that schemas may nest to any depth, and contain themselves."""
        while self._unwritten:
            self._unwritten.popleft()()

    def arguments(self, tool: str, schema: Schema | None, in_xml: bool) -> str:
        root, options = _ANY_ARGUMENTS if schema is None else schema, []
        for each in self._walk.alternatives(root, [root]):
            if not each.allows("object"):
                continue
            is_open = any(each.stated("additionalProperties") + each.stated("patternProperties"))
            if in_xml or not self._needs_the_library(each):
                options.append(self._object(root, each, in_xml, is_open))
            else:
                options.append(self._leaf(root, each, {"object"}))
        if not options:
            raise unenforceable(f"no object fits the parameters of {tool}")
        return f"({' | '.join(options)})"

    def _object(self, root: Schema, shape: Alternative, in_xml: bool, is_open: bool) -> str:
        """Each key comes once, in any order. Past the tracked ones, required keys come last, and others may repeat."""
        members = [
            f"{self._heading(key, in_xml)} {self._value(root, own, in_xml)}" for key, own in shape.members.items()
        ]
        required, comma = len(shape.required), "" if in_xml else self._comma
        last, loose = members[_TRACKED:required], members[max(_TRACKED, required) :]
        loose += self._unlisted(root, shape, in_xml) if is_open else []
        name = f"object{len(self.lines)}"
        tracked = members[:_TRACKED]
        steps = [f"{member} {name}_next::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)]
        steps += [f"{self._rule(' | '.join(loose))} {name}_next::_"] if loose else []
        opening, closing = ("", quoted(END_FUNCTION)) if in_xml else ('"{" ', '"}"')
        if not steps:
            return self._rule(opening + closing)
        ending = "".join(f"{comma}{member} " for member in last) + closing
        ending += f" %if is_ones([0:{min(required, _TRACKED)}])" if required else ""
        has_more = "" if loose else f" %if not(is_ones([0:{len(tracked)}]))"
        self.lines += [
            f"{name}: {opening}{name}_key::0x0" + ("" if required else f" | {opening}{closing}"),
            f"{name}_key::_: {' | '.join(steps)}",
            f"{name}_next::_: {comma}{name}_key::_{has_more} | {ending}",
        ]
        return name

    def _heading(self, key: str, in_xml: bool) -> str:
        return quoted(f"{PARAMETER}{key}>" if in_xml else f"{as_json(key)}: ")

    def _unlisted(self, root: Schema, shape: Alternative, in_xml: bool) -> list[str]:
        """Members whose keys the schema does not name."""
        if False in (others := shape.stated("additionalProperties")):
            return []
        key = r"/<parameter=[^<>\n]+>/" if in_xml else r'/"[^"\\\x00-\x1f]*": /'
        if shape.members:
            key += f" & ~({' | '.join(self._heading(name, in_xml) for name in shape.members)})"
        return [f"{self._terminal(key)} {self._value(root, others, in_xml)}"]

    def _value(self, root: Schema, schemas: list[object], in_xml: bool) -> str:
        self._walk.count(1)
        key = (id(root), in_xml, *map(id, schemas))
        if key not in self._names:
            name = self._names[key] = f"value{len(self._names)}"

            def write() -> None:
                spell = self._xml_options if in_xml else self._options
                options = [option for each in self._walk.alternatives(root, schemas) for option in spell(root, each)]
                if not options:
                    raise unenforceable(f"no value fits {as_json(schemas)[:120]}")
                self.lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")

            self._unwritten.append(write)
        return self._names[key]

    def _xml_options(self, root: Schema, shape: Alternative) -> Iterable[str]:
        if shape.listed:
            spelled = (value if isinstance(value, str) else as_json(value) for value in shape.listed)
            return [self._terminal(either(f"\n{text}{_END_OF_VALUE}" for text in spelled))]
        if not shape.allows("string"):
            return [f"NEWLINE {option} {quoted(_END_OF_VALUE)}" for option in self._options(root, shape)]
        text, shortest = self._text(shape), shape.bounds("minLength", "maxLength")[0]
        may_be_bare = "?" * (not shortest and not shape.stated("pattern"))  # an empty value, on no line of its own
        options = [self._rule(f'("\\n" {text}){may_be_bare} {quoted(_END_OF_VALUE)}', "[lazy]")]
        if shape.types and "null" in shape.types and not may_be_bare:
            options.append(quoted(f"\nnull{_END_OF_VALUE}"))
        return options

    def _options(self, root: Schema, shape: Alternative) -> Iterable[str]:
        if shape.listed:
            return [self._terminal(either(map(as_json, shape.listed)))]
        kinds, options = set(shape.types or ()), []
        if shape.members and shape.allows("object") and not self._needs_the_library(shape):
            options.append(self._object(root, shape, in_xml=False, is_open=not lists_every_key(*shape.parts)))
            kinds.discard("object")
        items = shape.stated("items")
        if (
            items
            and "array" in kinds
            and all(isinstance(item, dict) for item in items)
            and not self._needs_the_library(shape)
        ):
            options.append(self._array(self._value(root, items, in_xml=False), *shape.bounds("minItems", "maxItems")))
            kinds.discard("array")
        return [*options, self._leaf(root, shape, kinds)] if kinds or not options else options

    def _text(self, shape: Alternative) -> str:
        """A string without escapes."""
        shortest, longest = shape.bounds("minLength", "maxLength")
        length = f"/(?s:.){{{shortest},{'' if longest is None else longest}}}/"
        return self._terminal(" & ".join(filter(None, [length, *map(search, shape.stated("pattern"))])))

    def _array(self, item: str, least: int, most: int | None) -> str:
        if most is not None and most < max(1, least):
            return self._rule('"[]"')
        counts = f"{max(0, least - 1)},{'' if most is None else most - 1}"
        further = f"({self._comma}{item}){{{counts}}}" if most != 1 else ""
        return self._rule(f'"[" ({item} {further}){"" if least else "?"} "]"')

    def _needs_the_library(self, shape: Alternative) -> bool:
        return any(map(shape.stated, _LEFT_TO_THE_LIBRARY))

    def _leaf(self, root: Schema, shape: Alternative, kinds: set[str]) -> str:
        """Agents' tools use keywords that llguidance lacks, and must still be callable."""
        return self._rule(json_rule(self._walk.standalone(root, shape, kinds), lenient=True))

    def _rule(self, body: str, options: str = "") -> str:
        return self._named("rule", body, options)

    def _terminal(self, body: str) -> str:
        return self._named("TEXT", body, "")

    def _named(self, prefix: str, body: str, options: str) -> str:
        if (key := (prefix, body)) not in self._names:
            self._walk.count(len(body) // 64)
            self._names[key] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def either(texts: Iterable[str]) -> str:
    return " | ".join(map(quoted, texts))


def search(pattern: Any) -> str | None:
    """Any text in which a schema's pattern is found. None if it looks around, or has anchors other than at its ends."""
    if (
        not isinstance(pattern, str)
        or len(pattern) > _LONGEST_PATTERN
        or not (found := _PLAIN_PATTERN.fullmatch(pattern))
    ):
        return None
    before, after = ("" if anchor else "(?s:.*)" for anchor in (found[1], found[3]))
    return f"/{before}(?:{llguidance.regex_to_lark(found[2], 'dw')}){after}/"
