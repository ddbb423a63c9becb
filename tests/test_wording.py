"""Facts reach their sentence by name, which mypy cannot check, and some sentences are rare."""

import ast
import os
from inspect import signature

import pytest

from protofit.wording import shell, tips, warnings
from tests.support import PROJECT

SUBJECT_AT = {"tip": 0, "notice": 0, "effect": 1}


def calls(*functions):
    """The kind or code of each call that spells it out, and the names of its facts."""
    for path in PROJECT.glob("protofit/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
                subject = node.args[SUBJECT_AT[node.func.id]]
                if isinstance(subject, ast.Constant):
                    yield subject.value, {keyword.arg: None for keyword in node.keywords}


@pytest.mark.parametrize(
    ("functions", "sentences"),
    [(["tip"], {**tips._CURES, **tips._REMARKS}), (["notice", "effect"], warnings._WARNINGS)],
    ids=["advice", "warnings"],
)
def test_each_sentence_is_used_and_gets_the_facts_that_it_takes(functions, sentences):
    found = list(calls(*functions))
    assert {subject for subject, _ in found} == set(sentences)
    for subject, facts in found:
        would = ["would"] if sentences[subject] is tips._CURES.get(subject) else []
        signature(sentences[subject]).bind(*would, **facts)


@pytest.mark.parametrize(
    ("is_windows", "expected"),
    [
        (False, f"mkdir -p 'a b' && PYTHONPATH='old{os.pathsep}a b' caffe 'a b'"),
        (True, f'mkdir "a b" && set "PYTHONPATH=old{os.pathsep}a b" && caffe "a b"'),
    ],
)
def test_commands_are_written_for_the_systems_shell(is_windows, expected, monkeypatch):
    monkeypatch.setattr(shell, "_IS_WINDOWS", is_windows)
    monkeypatch.setenv("PYTHONPATH", "old")
    command = shell.importing_from(["a b"]) + shell.quoted("caffe", "a b")
    assert f"{shell.making_folder('a b')} && {command}" == expected
