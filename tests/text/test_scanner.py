import re

import google.protobuf
import pytest
from google.protobuf import text_format
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from protofit import ParseError
from protofit.model.filling import Filling
from protofit.model.schema import message_class
from protofit.text import Document, Word, decode, document, encode, scanner, text_of, texts_of
from protofit.text.document import same_fields
from tests.text.generated import texts


def fields(node):
    return [
        (each.name, fields(each) if each.is_block else decode(each.raw)) for each in node.children
    ]


def rebuilt(document):
    """The file, put together from its scalars and the bytes between them."""
    pieces, position = [], 0
    for node in document.root.walk():
        if not node.is_block:
            pieces += [document.data[position : node.value_start], node.raw]
            position = node.value_end
    return b"".join([*pieces, document.data[position:]])


@given(texts())
def test_generated_text_gives_its_fields_and_its_bytes(case):
    data, expected = case
    scanned = Document.parse(data, "net")
    assert fields(scanned.root) == expected
    assert rebuilt(scanned) == data
    assert not scanned.flaws


@given(texts())
def test_agrees_with_protobufs_own_parser(case):
    # Python's parser wants text, so the comments' bytes cannot be left as they are.
    text = re.sub(r"[\x00-\x08\ufffd]", "?", case[0].decode(errors="replace"))
    # Version 3 of it cannot read these escapes.
    assume(not (google.protobuf.__version__.startswith("3.") and re.search(r"\\[uU]", text)))
    theirs = text_format.Parse(text, message_class("NetParameter")())
    assert Filling("NetParameter", Document.parse(case[0], "net").root, {}).param == theirs


def test_every_public_file_comes_back_byte_for_byte(public):
    paths = [*public.rglob("*.prototxt"), *public.rglob("*.pt")]
    assert len(paths) > 200
    for path in paths:
        assert rebuilt(Document.parse(path.read_bytes(), path.name)) == path.read_bytes(), path


@given(st.text() | st.integers(-(2**63), 2**63) | st.booleans())
def test_values_survive_being_written(value):
    assert decode(encode(value)) == value


@pytest.mark.parametrize("word", ["${NUM_LABELS}", "cls${N}x", "@SIZE@", "{{ size }}", "FLOAT16"])
def test_placeholders_and_unknown_enums_are_words(word):
    (node,) = Document.parse(f"a {{ b: {word} }}".encode(), "net").root.find_all("a.b")
    assert isinstance(decode(node.raw), Word)
    assert node.raw.decode() == word


@pytest.mark.parametrize(
    ("text", "line", "column", "complaint"),
    [
        ('name: "a"\nlayer {\n  top: "b"\n', 2, 1, "never closed"),
        ("a: 1\n}\n", 2, 1, "expected a field's name, found '}'"),
        ('a: 1\n  b "x"\n', 2, 5, "expected ':' or '{' after b"),
        ('a: "open\nb: 2\n', 1, 4, "not closed"),
        ("a:\nb: 2\n", 1, 1, "a has no value"),
        ("a: [1 2]", 1, 7, "expected ',' or ']'"),
        ("é { a = 1 }", 1, 1, "found 'é'"),
        ('source: "C:\\data"', 1, 9, "\\d is not an escape"),
        ("a { b: 1 >", 1, 10, "found '>'"),
    ],
)
def test_a_syntax_error_shows_its_place(text, line, column, complaint):
    with pytest.raises(ParseError) as caught:
        Document.parse(text.encode(), "net.prototxt")
    first, shown, caret = str(caught.value).split("\n")
    assert first.startswith(f"net.prototxt:{line}:{column}: ")
    assert complaint in first
    assert shown.strip() == text.split("\n")[line - 1].strip()
    assert caret.index("^") == 3 + column


CLEAN = 'name: "a"  # \u3000“kept”\nlayer { top: "b" }\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("layer {", "layer\u3000{").encode(),
        CLEAN.encode().replace(b"layer {", "layer\u3000{".encode("shift-jis")),
        CLEAN.replace("top: ", "top:\u00a0").encode(),
        CLEAN.replace("top", "\u200btop").encode(),
        CLEAN.replace('"b"', "\u201cb\u201d").encode(),
        CLEAN.replace('"a"', "\u201da\u2033").encode(),
        CLEAN.replace("top:", "top\uff1a").encode(),
        CLEAN.replace("#", "//").encode(),
    ],
)
def test_what_can_mean_only_one_thing_is_mended(data):
    scanned = Document.parse(data, "net")
    assert scanned.flaws
    assert same_fields(scanned.root, scanned.mended().root)
    assert scanned.mended().data == CLEAN.encode()


def test_limits(monkeypatch):
    with pytest.raises(ParseError, match="nested more than 64 deep"):
        Document.parse(b"a {" * 100_000, "net")
    with pytest.raises(ParseError, match="larger than 64 MiB"):
        Document.parse(b" " * (document.MAX_BYTES + 1), "net")
    Document.parse(b"\n" * scanner.MAX_LINES, "net")
    with pytest.raises(ParseError, match="more than 1,000,000 lines"):
        Document.parse(b"\n" * scanner.MAX_LINES + b"#", "net")
    monkeypatch.setattr(scanner, "MAX_FIELDS", 10)
    with pytest.raises(ParseError, match="more than 10 fields"):
        Document.parse(b"a: [] " * 11, "net")
    with pytest.raises(ParseError, match="more than 10 fields"):
        Document.parse(b"a: 1 " * 11, "net")


@settings(max_examples=300)
@given(texts(), st.integers(0, 200), st.binary(max_size=4), st.integers(0, 5))
def test_damaged_text_is_read_whole_or_refused(case, place, junk, cut):
    data = case[0][:place] + junk + case[0][place + cut :]
    try:
        scanned = Document.parse(data, "net")
    except ParseError as error:
        assert "net" in str(error)
    else:
        assert same_fields(scanned.root, scanned.mended().root)


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_its_byte_order_mark(codec):
    with pytest.raises(ParseError, match="UTF-16 without a byte order mark"):
        Document.parse(CLEAN.encode(codec), "net")


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_stream_may_break_inside_a_character(codec):
    data = "\ufeffa 画像\n".encode(codec)
    chunks = [data[start : start + 3] for start in range(0, len(data), 3)]
    assert "".join(texts_of(chunks)) == text_of(data) == "a 画像\n"


def test_bytes_of_another_encoding_are_kept():
    data = "画像.jpg".encode("cp932")
    assert text_of(data).encode(errors="surrogateescape") == data


def test_fields_in_blocks_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("protofit.text.scanner.MAX_FIELDS", 6)
    assert len(Document.parse(b"a { b: 1 c {} }\n" * 2, "f").root.children) == 2
    with pytest.raises(ParseError, match="f:3:3: more than 6 fields"):
        Document.parse(b"a { b: 1 c {} }\n" * 3, "f")
