import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protofit import EditError
from protofit.text import Add, Document, Remove, Replace
from protofit.text.document import same_fields
from tests.text.generated import texts


@given(texts(), st.data())
def test_replacing_changes_the_values_bytes_and_no_others(case, data):
    document = Document.parse(b"input_dim: 1\n" + case[0], "net")
    node = data.draw(st.sampled_from([node for node in document.root.walk() if node.raw]))
    edited = document.edited([Replace(node, b"12345")])
    assert (
        edited.data
        == document.data[: node.value_start] + b"12345" + document.data[node.value_end :]
    )


@settings(max_examples=200)
@given(texts(), st.data())
def test_adding_inserts_one_run_of_bytes(case, data):
    document = Document.parse(case[0], "net")
    block = data.draw(
        st.sampled_from([document.root, *(n for n in document.root.walk() if n.is_block)])
    )
    after = data.draw(st.sampled_from([None, *block.children]))
    edited = document.edited([Add(block, "added", b"9", after)])
    assert [node.raw for node in edited.root.walk() if node.name == "added"] == [b"9"]
    extra, name = len(edited.data) - len(document.data), edited.data.index(b"added")
    starts = range(max(name - extra, 0), name + 1)
    assert any(edited.data[:at] + edited.data[at + extra :] == document.data for at in starts)


@settings(max_examples=200)
@given(texts(), st.data())
def test_removing_keeps_every_other_field(case, data):
    document = Document.parse(b"input_dim: 1 # first\n" + case[0], "net")
    scalars = [node for node in document.root.walk() if node.raw]
    gone = data.draw(st.sets(st.sampled_from(range(len(scalars))), min_size=1))
    edited = document.edited([Remove(scalars[index]) for index in gone])
    kept = [node.raw for index, node in enumerate(scalars) if index not in gone]
    assert [node.raw for node in edited.root.walk() if node.raw] == kept
    assert b"# first\n" in edited.data


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("b {\n\tx: 1\n}\n", "b {\n\tx: 1\n\tn: 2\n}\n"),
        ("b {\r\n    x : 1  # why\r\n}", "b {\r\n    x : 1  # why\r\n    n : 2\r\n}"),
        ("b { x:1 }", "b { x:1 n:2 }"),
        ("b { x: 1; }", "b { x: 1; n: 2; }"),
        ("b {\n  x: 1 }", "b {\n  x: 1 n: 2 }"),
        ("b {}", "b { n: 2 }"),
        ("  b {\n  }\n", "  b {\n    n: 2\n  }\n"),
        ("x: 1\n# n: 5\n", "x: 1\nn: 2\n# n: 5\n"),
        ("x: 1 # no line end", "x: 1 # no line end\nn: 2"),
        ("", "n: 2\n"),
    ],
)
def test_an_added_field_follows_its_neighbours(before, after):
    document = Document.parse(before.encode(), "net")
    block = document.root.find("b") or document.root
    assert document.edited([Add(block, "n", b"2")]).data.decode() == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a: 1\n  x: 9\r\nb: 2\n", "a: 1\nb: 2\n"),
        ("a: 1\n  x: 9  # why\n", "a: 1\n  # why\n"),
        ("b { a: 1 x: 9 }", "b { a: 1 }"),
        ("b { x: 9; a: 1 }", "b { a: 1 }"),
        ("x: [1, 9, 2, 9]\n", "x: [1, 2]\n"),
        ("x: [9, 9]\na: 1\n", "a: 1\n"),
    ],
)
def test_a_removed_field_leaves_no_gap(before, after):
    document = Document.parse(before.encode(), "net")
    nines = [Remove(node) for node in document.root.walk() if node.raw == b"9"]
    assert document.edited(nines).data.decode() == after


@pytest.mark.parametrize(
    ("raw", "complaint"), [(b"1 c: 3", "more than was asked"), (b"1 #", "broken")]
)
def test_an_edit_that_does_more_than_it_says_is_refused(raw, complaint):
    document = Document.parse(b"a { b: 2 }", "net")
    with pytest.raises(EditError, match=re.escape(complaint)):
        document.edited([Replace(document.root.find("a.b"), raw)])


@given(texts(), st.data())
def test_digits_for_digits_give_the_intended_fields_without_a_proof(case, data):
    document = Document.parse(b"input_dim: 1\n" + case[0], "net")
    numbers = [node for node in document.root.walk() if node.raw and node.raw.isdigit()]
    places = data.draw(st.sets(st.sampled_from(range(len(numbers))), min_size=1))
    edits = [Replace(numbers[place], b"%d" % data.draw(st.integers(0, 10**9))) for place in places]
    assert same_fields(document.edited(edits).root, document.previewed(edits).root)


def test_two_numbers_for_one_field_are_refused():
    document = Document.parse(b"a: 2", "net")
    with pytest.raises(EditError, match="more than was asked"):
        document.edited([Replace(document.root.find("a"), raw) for raw in (b"3", b"4")])
