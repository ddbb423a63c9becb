"""Bytes as text, and a scalar's text as a Python value and back."""

from __future__ import annotations

import codecs
import os
import re
import sys
from functools import lru_cache
from itertools import chain
from typing import Iterable, Iterator, Union


class Word(str):
    """A value written without quotes: an enum's name, or a template's placeholder."""


Value = Union[bool, int, float, str]

MAX_ESCAPES = 10_000  # The regular expression takes memory for each.
STRING = b"|".join(
    rb"%s[^%s\\\n]*(?:\\.[^%s\\\n]*){0,%d}%s" % (quote, quote, quote, MAX_ESCAPES, quote)
    for quote in (b'"', b"'")
)

_STRINGS = re.compile(STRING)
_GAPS = rb"\s+|#[^\n]*"  # They may stand between a minus sign and its number.
_ESCAPE = re.compile(rb"""(?x)\\(?: ([0-7]{1,3}) | x([0-9a-fA-F]{1,2})
      | ( u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}  # A pair of surrogates.
        | u[0-9a-fA-F]{4} | U00[01][0-9a-fA-F]{5} )
      | (.) )""")
_ESCAPED = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\""))
_TO_ESCAPE = rb'[\x00-\x1f\x7f\\"]'
_INTEGER = re.compile(r"-?(?:0[xX][0-9a-fA-F]{1,32}|(0[0-7]{0,32})|[1-9][0-9]{0,32})")
_FLOAT = re.compile(
    r"(-?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)f?|(-?(?:inf|infinity|nan))",
    re.IGNORECASE,
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


def is_utf16(start: bytes) -> bool:
    return start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def texts_of(chunks: Iterable[bytes]) -> Iterator[str]:
    """The text of a stream, without the byte order mark that picks its codec.

    It is UTF-8 unless the mark says UTF-16. Other bytes are kept, as they are in file names.
    """
    rest = iter(chunks)
    first = next(rest, b"")
    codec = ("utf-16", "replace") if is_utf16(first) else ("utf-8-sig", "surrogateescape")
    return codecs.iterdecode(chain([first], rest), *codec)


def text_of(data: bytes) -> str:
    return "".join(texts_of([data]))


@lru_cache(maxsize=256)  # Neighbouring layers repeat their names and numbers.
def decode(raw: bytes) -> Value:
    """The value of a scalar's text. Strings keep bytes that aren't UTF-8, as file names do.

    Raises ValueError for an escape that protobuf doesn't know.
    """
    if raw[:1] in b"\"'":
        parts = [_ESCAPE.sub(_unescape, part[1:-1]) for part in _STRINGS.findall(raw)]
        return _text(b"".join(parts))
    word = _text(re.sub(_GAPS, b"", raw))
    integer = _INTEGER.fullmatch(word)
    if integer:
        return int(word, 8 if integer[1] else 0)
    real = _FLOAT.fullmatch(word)
    if real:
        return float(real[1] or real[2])
    return _BOOLEANS.get(word, Word(word))


def encode(value: Value | os.PathLike[str]) -> bytes:
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, float):
        return b"%.15g" % value
    if isinstance(value, (int, Word)):
        return str(value).encode()
    data = os.fspath(value).encode(errors="surrogateescape")
    return b'"' + re.sub(_TO_ESCAPE, _escape, data) + b'"'


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, unicode, letter = match.groups()
    if unicode:
        return _utf8(*(int(digits, 16) for digits in unicode[1:].split(b"\\u")))
    if letter is None:
        return bytes([int(octal, 8) % 256 if octal else int(hexadecimal, 16)])
    if letter[0] not in _ESCAPED:
        raise ValueError(f"\\{_text(letter)} is not an escape")
    return bytes([_ESCAPED[letter[0]]])


def _utf8(code: int, trail: int | None = None) -> bytes:
    if trail is not None:
        code = 0x10000 + (code - 0xD800 << 10) + trail - 0xDC00
    if code > sys.maxunicode:
        # Protobuf encodes these too, though they are no characters.
        return bytes([0xF0 | code >> 18, *(0x80 | code >> shift & 0x3F for shift in (12, 6, 0))])
    return chr(code).encode(errors="surrogatepass")


def _escape(match: re.Match[bytes]) -> bytes:
    special = match[0]
    if special == b"\n":
        return b"\\n"
    return b"\\" + special if special in b'\\"' else b"\\%03o" % special[0]
