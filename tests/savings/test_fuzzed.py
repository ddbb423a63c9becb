"""A few dozen models of scripts/fuzz_savings.py, in real Caffe."""

from protofit.edit.savings import SAVINGS
from scripts import fuzz_savings


def test_no_saving_changes_the_outputs(caffe_python, tmp_path):
    results = fuzz_savings.compare(caffe_python, range(40), tmp_path)
    assert [(seed, fault) for seed, _, fault in results if fault] == []
    assert len(results) > 30
    assert {name for _, made, _ in results for name in made} == {kind.name for kind in SAVINGS}
