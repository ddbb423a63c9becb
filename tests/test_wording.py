"""Facts reach their sentence by name, which mypy cannot check, and some sentences are rare."""

import ast
from inspect import signature

import pytest

from protofit.wording import tips, warnings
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
