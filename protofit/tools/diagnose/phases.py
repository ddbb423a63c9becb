"""What a run was doing when it failed, from its stack or else from what it printed last."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

from protofit.run.log import RunPhase
from protofit.run.signatures import Framework
from protofit.tools.diagnose.scanning import Scene

_NEAR = 1500  # A traceback that ends this close to a failure is its own.

# Test() runs inside Step(), and the test nets are made inside Init(), so the order matters.
_CAFFE_STACK: Mapping[RunPhase, str] = {
    "setup": r"::(?:Init|InitT\w+|\w*SetUp|Net|PreSolve|CopyTrained\w+|Restore\w*)\(|[EF]4InitE",
    "test": r"::Test\w*\(|SolverI[fd]E\d+Test|\stest\(\)",
    "train": r"Backward|ApplyUpdate|ComputeUpdate|::Step\(|::Solve\(|SolverI[fd]E\d(?:Step|Solve)",
}
_CAFFE_STEPS: Mapping[RunPhase, str] = {
    "setup": r"Initializing (?:solver|net)|Creating (?:[Ll]ayer|t\w+ net)|Setting up|Top shape"
    r"|backward computation|output data size|Finetuning from|Resuming from|HDF5 file",
    "test": r"Testing net|Running for \d+ iterations",
    "train": r"(?:Test|Train) net output|Iteration \d+(?: \(|, l)|scaffolding done|\] Solving"
    r"|Starting Optimization|Learning Rate Policy|Performing (?:For|Back)ward",
}
_CAFFE_SOLVER = re.compile(r"solver\.cpp|Solver<|phase: TRAIN|phase \(0\) differed")

_FRAME = re.compile(
    r'File "[^"\n]{1,400}", line \d+, in (?P<function>[\w<>.]+)'
    r'(?P<code>.{0,200}(?:\n(?!.{0,80}(?:File "|Error)).{0,200})?)'
    r"|(?:\.py(?::\d+)?|-input-[\w-]+>|In ?\[\d+\], line \d+),? in (?P<cell>[\w.]+)\("
)
_TRACEBACK = re.compile(r"(?<!Original )Traceback \(most")
_WORD = re.compile(r"[A-Z]?[a-z]+")
_TESTS = re.compile(
    r"val|valid(?:at\w+)?|eval(?:uat\w+)?|test(?:ing|er)?|infer(?:ence)?|predict(?:ion)?"
)
_TRAINS = re.compile(r"train(?:ing)?|trainval|backward|fit|optimi[sz]er")
_SETS_UP = re.compile(r"_apply|(?:_legacy)?_?load|load_state_dict|from_pretrained")
_TEST_DATA = re.compile(r"\b(?:val|valid|validation)_(?:batch|data|im|in|loss|out|pred|x)")
_SCRIPT_STEPS: Mapping[RunPhase, str] = {
    "test": r"(?im)^.{0,60}\b(?:validating|evaluating|testing|sanity check)"
    r"|^\W{0,9}(?:val|eval|test)\w*\b(?! (?:loss|acc|err|set))",
    "train": r"(?im)^.{0,60}\b(?:epoch|iter\w*|step)\W{0,3}\d",
}
_NNABLA_STEPS: Mapping[RunPhase, str] = {
    "test": r"forward of function .{0,200}? in network \w*(?:Validation|Runtime)",
    "train": r"backward of function|during backward"
    r"|forward of function .{0,200}? in network (?!\w*(?:Validation|Runtime))",
}


class Frame(NamedTuple):
    function: str
    code: str


def phase_of(scene: Scene, framework: Framework | None) -> RunPhase | None:
    if framework == "caffe":
        return _caffe_phase(scene)
    named = _latest(_NNABLA_STEPS, scene.around) if framework == "nnabla" else None
    innermost = next(filter(None, map(_frame_phase, reversed(frames(scene)))), None)
    printed = _TRACEBACK.split(scene.before[-4000:])[0]
    return named or innermost or _latest(_SCRIPT_STEPS, printed)


def frames(scene: Scene) -> list[Frame]:
    """The failure's Python traceback, outermost first. Some messages come before theirs."""
    if _FRAME.search(scene.before[-_NEAR:]):
        text = _TRACEBACK.split(scene.before)[-1]
    else:
        text = "".join(_TRACEBACK.split(scene.after)[:2])
    return [
        Frame(match["function"] or match["cell"], match["code"] or "")
        for match in _FRAME.finditer(text)
    ]


def _frame_phase(frame: Frame) -> RunPhase | None:
    function = frame.function.rpartition(".")[2]
    words = [word.lower() for word in _WORD.findall(function)]
    tests, trains = (any(map(kind.fullmatch, words)) for kind in (_TESTS, _TRAINS))
    if ".backward(" in frame.code or function in ("step", "update_core", "_update"):
        return "train"
    if _SETS_UP.fullmatch(function):
        return "setup"
    if _TEST_DATA.search(frame.code) and "train" not in frame.code:
        return "test"
    return None if tests == trains else "test" if tests else "train"


def _caffe_phase(scene: Scene) -> RunPhase | None:
    stack = "\n".join(re.findall(r"@ +0x\w+ .*", scene.after))
    for phase, mark in _CAFFE_STACK.items():
        if re.search(mark, stack):
            return phase
    latest = _latest(_CAFFE_STEPS, scene.before)
    built = scene.before.rfind("initialization done") > scene.before.rfind("Creating ")
    only_forward = built or "::Forward" in stack
    if latest in ("setup", None) and only_forward and not _CAFFE_SOLVER.search(scene.around):
        return "test"
    return latest


def _latest(marks: Mapping[RunPhase, str], text: str) -> RunPhase | None:
    found = [
        (match.start(), key) for key, mark in marks.items() for match in re.finditer(mark, text)
    ]
    return max(found, key=lambda pair: pair[0])[1] if found else None
