"""The edges of the grammar, held against the C++ parser that Caffe is linked to."""

import json

import pytest

import protofit
from protofit import NetError, ParseError
from protofit.model.filling import Filling
from protofit.model.schema import message_class
from protofit.text import Document
from tests.support import pycaffe, write

ESCAPES = (
    r"\U0010ffff \U00110000 \U00200000 \U0001F600 \X41 \x41 \x4 \xg \ud83d\ude00 \u12 \101 \8 \?"
)
INTEGERS = "-\n1|- # c\n 1|- 1|+1|--1|1.0|1e1|1f|08|0x|0X1f|-0x1|-01|00|-0|1L|1-|2147483648|true"
FLOATS = "0x1|01|0|-\n01|00.5|09|10|0.01|1e01|0f|1.f|1.5.|1e|1E-2f|.|- .5|-\ninf|Infinity|1e999"
BOOLEANS = "true|True|TRUE|t|T|0|1|2|01|0x1|1.0|0.0|-0|1f"
LISTS = [
    "name: ['a']",
    "name: []",
    "input: []",
    "input []",
    "input ['a']",
    "input: ['a',]",
    "layer [{},{}]",
    "layer: [{},<>]",
    "layer []",
    "state [{}]",
    "state: [{}]",
    "state: []",
]
TEXTS = [
    *(f'name: "{escape}"' for escape in ESCAPES.split()),
    *(f"input_dim: {number}" for number in INTEGERS.split("|")),
    *(f"layer {{ loss_weight: {number} }}" for number in FLOATS.split("|")),
    *(f"force_backward: {word}" for word in BOOLEANS.split("|")),
    *(f"layer {{ inner_product_param {{ num_output: {n} }} }}" for n in ("-0", "[2]", "[]")),
    *LISTS,
    *("# a\0b", "// a\0b", "# a\1b", "name: 'a\0'", "layer { name: 'a\0' }", "layer { # \0\n }"),
    *("name: 'a'\0", "name:\v\f'a'", "name: 'a';;", "name: 'a' # c\n 'b'", "name: 'a' /* c */"),
]
# This tool parses a net as Caffe does, and prints what it read.
SCRIPT = """
import json, os, subprocess, sys
tool = os.path.join(os.path.dirname(sys.executable), "upgrade_net_proto_text")
os.environ["GLOG_logtostderr"] = "1"  # Or each run leaves log files behind.
def printed(text):
    with open("in", "w") as file:
        file.write(text)
    if subprocess.run([tool, "in", "out"], capture_output=True).returncode == 0:
        return open("out").read()
print(json.dumps([printed(text) for text in json.load(open("texts.json"))]))
"""


def message_of(text):
    document = Document.parse(text.encode(), "net")
    filling = Filling("NetParameter", document.root, {})
    is_plain = not (document.flaws or filling.mends or filling.foreign or filling.placeholders)
    return filling.param if is_plain else None


def accepted(text):
    try:
        return message_of(text)
    except ParseError as error:
        assert error.location.line in (1, 2)
        return None


def test_text_passes_without_a_word_only_if_caffe_reads_the_same_from_it(caffe_python):
    texts = [f"{text}\n" for text in TEXTS]
    documents = (
        Document.parse(text.encode(), "net") for text in ("# a\0b\n", "// \0\n", "input ['a']")
    )
    texts += [document.mended().data.decode() for document in documents]
    write("texts.json", json.dumps(texts))
    theirs = pycaffe(caffe_python, SCRIPT)
    assert None not in theirs[-3:]
    for text, printed in zip(texts, theirs):
        ours = accepted(text)
        assert (ours is None) == (printed is None), text
        if ours is not None and not text.startswith("input"):  # The tool upgrades those away.
            assert ours == message_of(printed), text


@pytest.mark.parametrize(
    ("text", "repaired"), [("# a\0\0b\n", "# ab\n"), ("input ['a']", "input: ['a']")]
)
def test_what_has_one_meaning_is_repaired(text, repaired):
    assert Document.parse(text.encode(), "net").mended().data == repaired.encode()


def test_a_minus_sign_may_stand_apart():
    assert message_of("input_dim: - # c\n 0x10") == message_class("NetParameter")(input_dim=[-16])


def test_old_dialects_keep_their_lists():
    model = protofit.load(
        'input: ["x"] input_dim: [1, 2, 3, 4] layers: [{ name: "ip" type: INNER_PRODUCT '
        'bottom: "x" top: "y" blobs_lr: [1, 2] param: ["w", "b"] '
        "inner_product_param { num_output: 2 } }]"
    )
    assert [spec.lr_mult for spec in model.nets[0].layers[1].specs] == [1, 2]


def test_an_input_without_a_shape_is_dropped_unless_a_layer_needs_it():
    made = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 8 } } }\n'
    read = 'layer { name: "y" type: "ReLU" bottom: "x" top: "x" }\n'
    estimate = protofit.estimate(protofit.load(f'input: "x"\n{made}{read}'))
    assert estimate.nets[0].blobs == {"x": (8,)}
    with pytest.raises(NetError, match="needs an `input_shape`"):
        protofit.load(f'input: "x"\n{read}')
