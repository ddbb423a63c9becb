import subprocess
import sys

import pytest

from protofit.run.signatures import find_failure, signatures
from protofit.tools.diagnose import diagnose
from tests.diagnose.support import CASES, PASTES

FAILURES = [case for case in CASES if not case.name.startswith("healthy")]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def facts(diagnosis):
    found = diagnosis.cause, diagnosis.framework, diagnosis.phase, diagnosis.requested_bytes
    return list(map(str, found))


def test_every_signature_has_a_case():
    assert {case.name.split(".")[0] for case in FAILURES} == {each.name for each in signatures()}


@each(FAILURES)
def test_the_signature_is_found_with_its_line(case):
    failure = find_failure(case.log.splitlines())
    assert failure.signature.name == case.name.split(".")[0]
    assert failure.line in map(str.strip, case.log.splitlines())


@each(CASES)
def test_the_diagnosis(case):
    diagnosis = diagnose(case.log)
    advice = " ".join(diagnosis.advice)
    assert facts(diagnosis) == case.expected
    assert bool(advice) == bool(diagnosis.line) == (diagnosis.cause != "none")
    assert [phrase for phrase in case.says if phrase not in advice] == []
    assert [phrase for phrase in case.never if phrase in advice] == []


@each(CASES)
def test_it_does_not_matter_how_the_log_was_pasted(case):
    found = {name: facts(diagnose(paste(case.log))) for name, paste in PASTES.items()}
    assert {name: each for name, each in found.items() if each != case.expected} == {}


def test_a_warning_is_not_why_a_test_run_died():
    assert find_failure(["W0314 09:12:03.100000 7 pool.cpp:9] Cannot allocate memory"]) is None


def test_the_table_is_read_only_when_it_is_needed():
    script = (
        "import sys, protofit.tools.diagnose, protofit.tools.hdf5;"
        "print({'yaml', 'h5py', 'numpy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_an_import_that_was_optional_does_not_hide_a_later_death():
    assert diagnose("ModuleNotFoundError: No module named 'apex'\nKilled\n").line == "Killed"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("digits_error_code", "signal SIGSEGV"),
        ("cpp_exception", "std::out_of_range"),
        ("caffe_no_iter_size", "has no iter_size"),
    ],
)
def test_the_summary_says_what_the_line_does_not(name, words):
    assert words in diagnose(next(case.log for case in CASES if case.name == name)).summary


def test_an_error_of_opencv_that_was_caught_is_no_failure():
    caught = "OpenCV Error: Assertion failed (!empty()) in resize, file a.cpp, line 9"
    assert find_failure([caught, "left out cat.jpg", "wrote 99 images"]) is None


@pytest.mark.parametrize(
    ("lines", "diverged"),
    [
        (["Iteration 20, loss = 2.5", "Iteration 40, loss = -nan"], True),
        (["Iteration 40, loss = 1.#QNAN"], True),
        (["Iteration 40, loss = 87.3365"], True),
        (["epoch 3 loss: inf"], True),
        (["Iteration 20, loss = nan", "Iteration 40, loss = 2.5"], False),
        (["Iteration 40, loss = 2.5", "Test net output #0: top/loss = nan"], False),
    ],
)
def test_a_loss_that_diverged_is_reported(lines, diverged):
    diagnosis = diagnose("\n".join(lines) + "\n")
    assert diagnosis.cause == "none"
    assert ("diverged" in diagnosis.summary) == diverged
    assert [warning.code for warning in diagnosis.warnings] == ["diverged"] * diverged
