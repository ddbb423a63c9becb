"""What the text around a failure says: the framework, the size that was asked for, and more."""

from __future__ import annotations

import re
from fractions import Fraction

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
    ("caffe", r"\b(?:py)?[Cc]affe\b|\d \w{1,40}\.(?:[ch]pp|cu):\d+\] |\.(?:[ch]pp|cu):\d+\] Check"),
    ("pytorch", r"(?i)\b(?:py)?torch\b|Tried to allocate|DataLoader"),
    ("chainer", r"(?i)\b(?:chainer|cupy)\b"),
)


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
