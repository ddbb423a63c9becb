"""Finds every field's bytes, whatever schema the file was written for."""

from __future__ import annotations

import re
import sys
from typing import NoReturn, Tuple

from protofit.errors import ParseError
from protofit.text.nodes import Flaw, Node, Source
from protofit.text.values import MAX_ESCAPES, STRING, decode

_Nodes = Tuple[Node, ...]

MAX_DEPTH = 64
MAX_FIELDS = 500_000
MAX_LINES = 1_000_000  # A diff takes memory for each.
MAX_VALUE_BYTES = 1 << 20


def _any_of(characters: str) -> bytes:
    return b"(?:" + b"|".join(character.encode() for character in characters) + b")"


_CURLY = _any_of("\u2018\u2019\u201c\u201d\u201e\u2032\u2033\uff02")
_LEGACY_SPACES = rb"|\xa0|\x81\x40|\xa1\xa1"  # In Latin-1, Shift-JIS, and GBK or EUC.
_WIDE_MARKS = {chr(ord(mark) + 0xFEE0).encode(): mark.encode() for mark in "{}[]:;,"}
_TOKENS = {
    "word": rb"(?:-\s*(?:#[^\n\0]*\n\s*){0,1000})?"
    rb"(?:[\w.+\-@%]+|\$\{\w+\}|\$|\{\{ *\w+ *\}\}){1,64}",
    "mark": rb"[{}<>\[\]:;,]",
    "string": STRING,
    "comments": rb"(?:#[^\n]*\s*){1,1000}",
    "end": rb"\Z",
    # What Caffe rejects but people's editors and web pages produce.
    "bom": _any_of("\ufeff"),
    "invisible": _any_of("\u200b\u200c\u200d\u200e\u200f\u2060"),
    "space": _any_of("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000") + _LEGACY_SPACES,
    "wide": b"|".join(_WIDE_MARKS),
    "slashes": rb"//[^\n]*",
    "curly": rb"(?:%s|\")(?P<inside>[^\n\"]*?)(?:%s|\")" % (_CURLY, _CURLY),
    "other": rb"[\x00-\xff]",
}
_TOKEN = re.compile(
    rb"\s*(?:%s)" % b"|".join(b"(?P<%s>%s)" % (kind.encode(), rx) for kind, rx in _TOKENS.items())
)
_SOUND = {"word", "mark", "string", "end", "other"}
_NULS = re.compile(rb"\0+")
_CLOSERS = {b"{": b"}", b"<": b">"}
_BLANK_FLAWS = {
    "bom": (b"", "a byte order mark"),
    "invisible": (b"", "an invisible character"),
    "space": (b" ", "a full-width or no-break space"),
}


def scan(source: Source) -> tuple[Node, tuple[Flaw, ...]]:
    """The whole file as a nameless block, and what would have to be mended for Caffe to load it."""
    if source.data.count(b"\n", 0, -1) >= MAX_LINES:
        raise ParseError(
            f"{source.name} has more than {MAX_LINES:,} lines, which is protofit's limit"
        )
    scanner = _Scanner(source)
    fields, empty_lists = scanner.fields(opened_at=None, depth=0)
    size = len(source.data)
    return Node("", None, fields, source, 0, -1, size, size, empty_lists), tuple(scanner.flaws)


class _Scanner:
    """Recursive descent, with the next token in `kind`, `text`, `start` and `end`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.flaws: list[Flaw] = []
        self.count = 0
        self.matches = _TOKEN.finditer(source.data)
        self.advance()

    def advance(self) -> None:
        for match in self.matches:
            self.kind = kind = match.lastgroup or ""
            self.text = match[kind]
            self.start, self.end = match.span(kind)
            if kind in _SOUND or self.mend(match):
                return

    def fields(
        self, opened_at: int | None, depth: int, closer: bytes = b""
    ) -> tuple[_Nodes, _Nodes]:
        """A block's children, and its empty lists."""
        nodes: list[Node] = []
        empty_lists: list[Node] = []
        while self.text != closer:
            if self.kind == "end" and opened_at is not None:
                self.fail(f"this block is never closed with {closer.decode()}", opened_at)
            nodes += self.field(depth, empty_lists)
            if self.text in (b";", b","):
                self.advance()
        return tuple(nodes), tuple(empty_lists)

    def field(self, depth: int, empty_lists: list[Node]) -> list[Node]:
        name, start = sys.intern(self.text.decode(errors="replace")), self.start
        if self.kind != "word" or not name.isidentifier():
            self.expected("a field's name")
        self.advance()
        has_colon = self.text == b":"
        if has_colon:
            self.advance()
        elif self.text not in (b"{", b"<", b"["):
            self.expected(f"':' or '{{' after {name}")
        if self.text != b"[":
            return [self.value(name, start, depth)]
        bracket = self.start
        self.advance()
        if self.text == b"]":
            self.count_field()
            raw = b":[]" if has_colon else b"[]"
            empty_lists.append(Node(name, raw, (), self.source, start, bracket, self.end, self.end))
        elif not has_colon and self.text not in _CLOSERS:
            self._flaw(start + len(name), start + len(name), b":", "a list without a colon")
        return self.listed(name, start, depth)

    def listed(self, name: str, start: int, depth: int) -> list[Node]:
        items: list[Node] = []
        while self.text != b"]":
            if items:
                if self.text != b",":
                    self.expected("',' or ']'")
                self.advance()
            items.append(self.value(name, start, depth))
        end = self.end
        self.advance()
        return [item._replace(end=end) for item in items]

    def count_field(self) -> None:
        self.count += 1
        if self.count > MAX_FIELDS:
            self.fail(f"more than {MAX_FIELDS:,} fields, which is protofit's limit", self.start)

    def value(self, name: str, start: int, depth: int) -> Node:
        self.count_field()
        kind, text, value_start = self.kind, self.text, self.start
        raw: bytes | None = text
        children: _Nodes = ()
        empty_lists: _Nodes = ()
        if text in _CLOSERS:
            if depth == MAX_DEPTH:
                self.fail(f"nested more than {MAX_DEPTH} deep, which is protofit's limit", start)
            self.advance()
            raw = None
            children, empty_lists = self.fields(start, depth + 1, _CLOSERS[text])
        elif kind not in ("word", "string"):
            self.expected(f"a value for {name}")
        else:
            self.check_length(value_start, self.end)
        end = self.end
        self.advance()
        if kind == "string":
            parts = [text]
            while self.kind == "string":  # Neighbouring strings are one.
                self.check_length(value_start, self.end)
                parts.append(self.text)
                end = self.end
                self.advance()
            raw = b" ".join(parts)
            self.check_string(raw, value_start)
        elif kind == "word" and self.text == b":":
            self.fail(f"{name} has no value", start)
        return Node(name, raw, children, self.source, start, value_start, end, end, empty_lists)

    def check_length(self, start: int, end: int) -> None:
        if end - start > MAX_VALUE_BYTES:
            self.fail("this value is longer than 1 MiB, which is protofit's limit", start)

    def check_string(self, raw: bytes, offset: int) -> None:
        if b"\0" in raw:
            self.fail("this string has a NUL byte in it, which Caffe rejects", offset)
        if b"\\" in raw:
            try:
                decode(raw)
            except ValueError as error:
                self.fail(f"{error}; in a path, write / or \\\\ between the folders", offset)

    def expected(self, what: str) -> NoReturn:
        if self.text in (b'"', b"'"):
            line_end = self.source.next_line_start(self.start)
            if self.source.data.count(b"\\", self.start, line_end) > MAX_ESCAPES:
                self.fail(
                    f"more than {MAX_ESCAPES:,} escapes, which is protofit's limit", self.start
                )
            self.fail("this string is not closed on its line", self.start)
        if self.text == b"\0":
            self.fail("this is not text, or is UTF-16 without a byte order mark", self.start)
        found = self.source.data[self.start : self.start + 4].decode(errors="replace")[:1]
        if self.kind != "other":
            found = self.text[:40].decode(errors="replace")
        self.fail(
            f"expected {what}, found {repr(found) if found else 'the end of the file'}", self.start
        )

    def fail(self, message: str, offset: int) -> NoReturn:
        raise ParseError(message, self.source.locate(offset))

    def mend(self, match: re.Match[bytes]) -> bool:
        """Note what Caffe would reject in a token, and say whether it stands for a sound one."""
        kind, start, end = self.kind, self.start, self.end
        if kind == "curly":
            self.kind = "string"
            self.text = self._flaw(start, end, b'"%s"' % match["inside"], "curly quotes")
        elif kind == "wide":
            self.kind = "mark"
            self.text = self._flaw(start, end, _WIDE_MARKS[self.text], "full-width punctuation")
        elif kind in _BLANK_FLAWS:
            self._flaw(start, end, *_BLANK_FLAWS[kind])
        else:
            if kind == "slashes":
                self._flaw(start, start + 2, b"#", "a // comment")
            for nuls in _NULS.finditer(self.source.data, start, end):
                self._flaw(*nuls.span(), b"", "a NUL byte in a comment")
        return self.kind in _SOUND

    def _flaw(self, start: int, end: int, mended: bytes, what: str) -> bytes:
        if len(self.flaws) == MAX_FIELDS:
            self.fail(f"more than {MAX_FIELDS:,} characters that Caffe rejects", start)
        self.flaws.append(Flaw(start, end, mended, what))
        return mended
