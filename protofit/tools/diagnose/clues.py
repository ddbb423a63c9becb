"""What the text around a failure says: the framework, the phase, the size, the machine."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import Mapping, NamedTuple

from protofit.machine import Gpu
from protofit.machine.build import Build
from protofit.machine.profile_choice import possible_profiles
from protofit.model.forks import Fork, fork_in_log
from protofit.options import Engine, Mode
from protofit.run.log import RunPhase
from protofit.run.signatures import Framework
from protofit.tools.diagnose.scanning import Scene

SIZE = r"(\d[\d,]{0,26}(?:\.\d{1,9})?(?:[KMGTP]i?B|bytes|(?=failed|>)))"

_REQUEST = re.compile(
    rf"(?:allocate|allocating|allocationofsize|safe_reserve:){SIZE}", re.IGNORECASE
)
_MESSAGE_LENGTH = 1500
_EXCEPTION = re.compile(r"throwing an instance of '([^'\n]{1,200})'\W[^']{0,80}$")
_ERROR_CODE = re.compile(r"error code -(\d{1,2})(?!\d)")
# Linux's numbers, whatever system reads the log.
_SIGNALS = {
    "4": "SIGILL: the build uses an instruction that this CPU does not have",
    "6": "SIGABRT: the program stopped itself, most often at a failed check",
    "7": "SIGBUS: a file or shared memory could not be read",
    "8": "SIGFPE: most often a division by zero",
    "9": "SIGKILL",
    "11": "SIGSEGV, a segmentation fault",
    "15": "SIGTERM: another program stopped it",
}
# Softmax's loss stays at 87.3365, which is -log(FLT_MIN), once its input is not a number.
_LOSS = re.compile(
    r"(?i)(?P<test>Test net output #\d+: \S{0,80})?loss ?[=:] ?"
    r"(?:(?P<lost>-?(?:nan\b|inf\b|1\.#[A-Z]+)|87\.3365\b)|-?\d)"
)

# In the order of trust: a path may name one framework while another runs.
_FRAMEWORKS: tuple[tuple[Framework, str], ...] = (
    (
        "caffe",
        r"caffe::|N5caffe|\b(?:net|solver|syncedmem|blob|caffe|\w{1,40}_layer)\.(?:[ch]pp|cu):\d+\]",
    ),
    ("nnabla", r"nnabla|nbla[:/\\]|Neural Network Console|Error during \w+ propagation"),
    ("chainer", r"\bchainer\b|\bcupy\.cuda|CUDARuntimeError|\bcupy_backends|main/loss"),
    ("pytorch", r"\btorch[./\\]|\bTHC|\bc10\b|(?:Runtime|Accelerator)Error: (?:CUDA|cuda|cuDNN)"),
    (
        "caffe",
        r"\b(?:py)?[Cc]affe\b|[\da-f] \w{1,40}\.(?:[ch]pp|cu):\d+\] "
        r"|\.(?:[ch]pp|cu):\d+\] Check",
    ),
    ("pytorch", r"(?i)\b(?:py)?torch\b|Tried to allocate|DataLoader"),
    ("chainer", r"(?i)\b(?:chainer|cupy)\b"),
)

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
_CAFFE_TRAINS = re.compile(
    r"solver\.cpp|Solver(?:<|I[fd]E)|state \{[^}]{0,200}phase: TRAIN|phase \(0\) differed"
    r"|Iteration \d+(?: \(|, )|(?:Train|Test) net output|Performing Forward|::Backward"
    r"|scaffolding done|Starting Optimization"
)
# The lines of `caffe test` and extract_features, and a net whose caller is not Caffe's solver.
_CAFFE_INFERS = re.compile(
    r"Running for \d+ iterations|\] Batch \d+, |extract_features\.cpp|\stest\(\)"
    r"|caffe::Net<\w*>::\w+\(\)[^@]{0,80}@ +0x\w+ +(?!caffe::| )"
)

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

_USES_CUDNN = re.compile(r"caffe::CuDNN|\bcudnn_\w+\.(?:cpp|cu)|CUDNN_STATUS")
_LACKS_CUDNN = re.compile(r"caffe::ConvolutionLayer<\w*>::\w+_gpu|USE_CUDNN is not defined")
_CARD = re.compile(
    r"\] GPU (?:\d+|device name): ((?:(?![IWEF]\d{4}(?:\d{4})? \d)[A-Za-z\d ()-]){1,60})"
)
_DRIVER = re.compile(r"Driver Version: (\d{3}\.\d+)")  # Many job scripts run nvidia-smi.
_UNCAPPED = "cuDNN did not return a suitable algorithm"  # Only that port has these words.
_GPUS = re.compile(r"Using GPUs (\d{1,3}(?:, ?\d{1,3}){0,63})")
_ITERATIONS = re.compile(r"Running for (\d{1,10}) iterations")
_NEW_STATUS = re.compile(r"CUDNN_STATUS_SUCCESS\s*\([1-5]\d{3}\s*vs")  # Before cuDNN 9: up to 14.
# NVCaffe prints these. nvidia-smi's "CUDA Version" is the driver's, and says nothing of the build.
_CUDA_VERSION = re.compile(r"\] CUDA version: (\d{1,2})0(\d)0")
_CUDNN_VERSION = re.compile(r"\] CuDNN version: (\d)(?:\d{3}|\.\d)")
# The first that matches. Where a name spans generations, it has the one that rules out least.
_CAPABILITIES = {
    (9, 0): r"\b(?:G?[HB][1-8]00|H20)\b|RTX 50[5-9]0|Blackwell",
    (8, 0): r"\b(?:A[1-4]0G?|A[18]00|A16|A2|L40?S?|L20)\b|RTX (?:[34]0[5-9]0|A\d)|\bAda\b|Orin",
    (7, 0): r"V100|TITAN (?:V|RTX)|\bT(?:4|[12]000)\b|RTX 20[6-8]0|Quadro RTX|GTX 16\d\d|Xavier",
    (3, 0): r"Tesla K\d",
    (5, 0): r"GTX? (?:\d{3}|10\d\d)(?!\d)|TITAN|(?:Tesla|Quadro|GRID) G?[KMP]\d|Tegra [XK]\d",
}


def message(scene: Scene) -> str:
    """The failure's message, without white space, which a paste may have moved."""
    return "".join(scene.after[:_MESSAGE_LENGTH].split())


def as_bytes(size: str) -> int:
    """The value of a match of `SIZE`."""
    number = size.rstrip("KMGTPIBYESkmgtpibyes")
    power = "kmgtp".find(size[len(number) :][:1].lower() or "b") + 1
    return int(Fraction(number.replace(",", "")) * 1024**power)


def requested_bytes(scene: Scene) -> int | None:
    match = _REQUEST.search(message(scene))
    return as_bytes(match[1]) or None if match else None


def detail(scene: Scene) -> str | None:
    """A sentence about what the failure's line leaves out, or gives only as a number."""
    if code := _ERROR_CODE.search(scene.failure.line):
        name = _SIGNALS.get(code[1], f"number {code[1]}")
        return f"Error code -{code[1]} means the signal {name}."
    thrown = "what():" in scene.failure.line and _EXCEPTION.search(scene.before[-400:])
    return f"The exception is {thrown[1]}." if thrown else None


def diverged_loss(text: str) -> str | None:
    """The last training loss in `text`, if it shows that training diverged."""
    losses = [match["lost"] for match in _LOSS.finditer(text) if not match["test"]]
    return losses[-1] if losses else None


def framework_of(*texts: str) -> Framework | None:
    """The framework that the first telling text comes from."""
    found = (name for text in texts for name, mark in _FRAMEWORKS if re.search(mark, text))
    return next(found, None)


def phase_of(scene: Scene, framework: Framework | None) -> RunPhase | None:
    if framework == "caffe":
        return _caffe_phase(scene)
    named = _latest(_NNABLA_STEPS, scene.around) if framework == "nnabla" else None
    innermost = next(filter(None, map(_frame_phase, reversed(_frames(scene)))), None)
    printed = _TRACEBACK.split(scene.before[-4000:])[0]
    return named or innermost or _latest(_SCRIPT_STEPS, printed)


def _frames(scene: Scene) -> list[re.Match[str]]:
    """The failure's Python traceback, outermost first. Some messages come before theirs."""
    if _FRAME.search(scene.before[-_NEAR:]):
        text = _TRACEBACK.split(scene.before)[-1]
    else:
        text = "".join(_TRACEBACK.split(scene.after)[:2])
    return list(_FRAME.finditer(text))


def _frame_phase(frame: re.Match[str]) -> RunPhase | None:
    function, code = (frame["function"] or frame["cell"]).rpartition(".")[2], frame["code"] or ""
    words = [word.lower() for word in _WORD.findall(function)]
    tests, trains = (any(map(kind.fullmatch, words)) for kind in (_TESTS, _TRAINS))
    if ".backward(" in code or function in ("step", "update_core", "_update"):
        return "train"
    if _SETS_UP.fullmatch(function):
        return "setup"
    if _TEST_DATA.search(code) and "train" not in code:
        return "test"
    return None if tests == trains else "test" if tests else "train"


def _caffe_phase(scene: Scene) -> RunPhase | None:
    stack = "\n".join(re.findall(r"@ +0x\w+ .*", scene.after))
    for phase, mark in _CAFFE_STACK.items():
        if re.search(mark, stack):
            return phase
    latest = _latest(_CAFFE_STEPS, scene.before)
    was_running = _was_built(scene) or "::Forward" in stack
    if latest in ("setup", None) and was_running and _caffe_mode(scene) != "train":
        return "test"
    return latest


def _caffe_mode(scene: Scene) -> Mode | None:
    """Whether the run trained, or only ran a net forward. None if the log does not show it."""
    text = scene.startup.printout + scene.own_run
    if _CAFFE_TRAINS.search(text):
        return "train"
    # A solver would have spoken as soon as its net was built.
    return "inference" if _CAFFE_INFERS.search(text) or _was_built(scene) else None


def _was_built(scene: Scene) -> bool:
    return scene.before.rfind("initialization done") > scene.before.rfind("Creating ")


def _latest(marks: Mapping[RunPhase, str], text: str) -> RunPhase | None:
    found = [
        (match.start(), key) for key, mark in marks.items() for match in re.finditer(mark, text)
    ]
    return max(found, key=lambda pair: pair[0])[1] if found else None


class Origin(NamedTuple):
    """What the log does not show is None.

    `iterations` is the number of batches that `caffe test` was to score. `profile` names the
    built-in profiles that the log leaves possible, as --profile does.
    """

    mode: Mode | None = None
    iterations: int | None = None
    engine: Engine | None = None
    profile: str | None = None
    card: str | None = None
    fork: Fork | None = None
    gpus: tuple[int, ...] = ()


def origin_of(scene: Scene, head: str) -> Origin:
    text = f"{head}\n{scene.startup.preamble}\n{scene.around}"
    name, driver, cuda, cudnn = (
        next(reversed(mark.findall(text)), None)
        for mark in (_CARD, _DRIVER, _CUDA_VERSION, _CUDNN_VERSION)
    )
    name, fork = (name or "").strip(), fork_in_log(text)
    known = (each for each, mark in _CAPABILITIES.items() if re.search(mark, name, re.IGNORECASE))
    card = Gpu(None, 0, name, capability=next(known, None), driver=driver)
    build = Build(
        is_python=False,
        cpu_only=False,
        cuda=(int(cuda[0]), int(cuda[1])) if cuda else None,
        cudnn=9 if _NEW_STATUS.search(scene.around) else int(cudnn) if cudnn else None,
        workspace="uncapped" if _UNCAPPED in scene.around else fork.workspace if fork else None,
    )
    has_clues = any((name, driver, build.cuda, build.cudnn, build.workspace))
    engine: Engine | None = None
    if build.cudnn or _USES_CUDNN.search(scene.around):
        engine = "cudnn"
    elif _LACKS_CUDNN.search(head + scene.after):
        engine = "caffe"
    used, iterations = _GPUS.findall(scene.startup.preamble), _ITERATIONS.search(scene.own_run)
    return Origin(
        mode=_caffe_mode(scene),
        iterations=int(iterations[1]) if iterations else None,
        engine=engine,
        profile=",".join(it.name for it in possible_profiles(card, build)) if has_clues else None,
        card=name or None,
        fork=fork,
        gpus=tuple(map(int, used[-1].split(","))) if used else (),
    )
