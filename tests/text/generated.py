"""Prototxt text in every layout that protobuf accepts, with the fields that it holds."""

from hypothesis import strategies as st

_COMMENT = st.binary(max_size=12).map(
    lambda data: b"#" + data.replace(b"\n", b"").replace(b"\0", b"") + b"\n"
)
_GAP = st.lists(st.sampled_from([b" ", b"  ", b"\t", b"\n", b"\r\n"]) | _COMMENT, max_size=2).map(
    b"".join
)
_STRINGS = [
    (b'"a"', "a"),
    (b"'b # c'", "b # c"),
    (b'"\\x41\\101\\n"', "AA\n"),
    (b"\"{\" '}'", "{}"),
    (b'"\xc3\xa9"', "é"),
    (b'""', ""),
    (b'"\\u00e9\\U0010ffff"', "é\U0010ffff"),
]
_INTEGERS = [(b"0", 0), (b"7", 7), (b"0x1F", 31), (b"010", 8), (b"2147483647", 2147483647)]
_FLOATS = [(b"1.5", 1.5), (b"-.25", -0.25), (b"2e3", 2000.0), (b"1.f", 1.0), (b"3", 3)]

# A corner of Caffe's schema, so that protobuf's own parser can read the same text.
_FIELDS = {
    "net": {"input": _STRINGS, "input_dim": _INTEGERS, "layer": "layer", "input_shape": "shape"},
    "layer": {"top": _STRINGS, "loss_weight": _FLOATS, "include": "rule"},
    "shape": {"dim": _INTEGERS},
    "rule": {"stage": _STRINGS},
}


@st.composite
def texts(draw, message="net"):
    """The bytes, and their fields as a list of (name, value or list)."""
    text, fields = draw(_GAP), []
    for name in draw(st.lists(st.sampled_from(sorted(_FIELDS[message])), max_size=4)):
        kind = _FIELDS[message][name]
        text += name.encode() + draw(_GAP)
        if isinstance(kind, str):
            inner, children = draw(texts(kind))
            opener, closer = draw(st.sampled_from([(b"{", b"}"), (b"<", b">"), (b": {", b"}")]))
            text += opener + inner + closer
            fields.append((name, children))
        else:
            values = draw(st.lists(st.sampled_from(kind), min_size=1, max_size=3))
            listed = b",".join(draw(_GAP) + raw for raw, _ in values)
            text += b":" + (b"[" + listed + b"]" if len(values) > 1 else listed)
            fields += [(name, value) for _, value in values]
        text += draw(st.sampled_from([b" ", b"\n", b";", b" ,", b"\r\n"])) + draw(_GAP)
    return text, fields
