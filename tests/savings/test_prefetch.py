"""`prefetch` is lowered unasked only where the Caffe is known to honour it."""

import pytest

import protofit
from tests import nets
from tests.nets import changed
from tests.savings.parts import PASCAL

EVERY_FIELD = {"layer_wise_reduce", "prefetch"}


@pytest.mark.parametrize(
    ("fields", "squeeze", "is_lowered"),
    [
        (None, None, False),
        (None, True, True),
        (EVERY_FIELD, None, True),
        (EVERY_FIELD, False, False),
        ({"prefetch"}, None, False),
        (set(), True, False),
    ],
)
def test_when_it_is_lowered(fields, squeeze, is_lowered, monkeypatch, no_caffe_found):
    monkeypatch.setattr(
        "protofit.edit.savings.prefetch.has_field",
        lambda caffe, message, field: None if fields is None else field in fields,
    )
    solver = nets.solver(nets.database("", 1, 1024) + nets.BODY)
    memory = protofit.estimate(solver, **PASCAL).total_bytes - 1
    plan = protofit.fit(solver, memory=memory, headroom=0, squeeze=squeeze, **PASCAL)
    assert changed(plan) == ([("prefetch", None, 3)] if is_lowered else [])
