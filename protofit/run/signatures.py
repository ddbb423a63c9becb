"""What a failure looks like in a log. Each signature is one file in `known_failures/`."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Iterable, Iterator, Literal

Cause = Literal[
    "gpu_memory", "host_memory", "blob_too_large", "setup", "model", "ambiguous", "none"
]
Framework = Literal["caffe", "pytorch", "nnabla", "chainer"]

# One death leaves several traces: a check fails, the process aborts, its launcher raises. The kind
# of evidence that comes last here says the most.
_EVIDENCE = ("aftermath", "generic", "place", "hint", "direct", "exact")
_FOLDER = Path(__file__).with_name("known_failures")
_REACH = 1000  # How far a failure's line extends to each side of the match.
_REMARK = 200  # How far from it a remark that it was handled may stand.
_MATCHES_KEPT = 100  # Of one pattern in one text: the first, and this many of the last.
_INNER_GROUP = re.compile(r"\([^()]*\)")
_WARNS = re.compile(
    r"(?i:\bwarn(?:ing)?\b|\b(?:caught|ignored|ignoring)\b)|[a-z]Warning:|\bW\d{4} |\[W[ \d\]]"
)
_RELAYED = "unrecognized output:"  # DIGITS passes on a child's lines as warnings, even fatal ones.
_CARRIES_ON = re.compile(r"(?i)\b(?:retrying|skipping|falling back)\b")
_SOURCE_CODE = re.compile(
    r"""\b(?:(?:(?:el)?if|raise|print)\b[^"']{0,40}["'][^"']*|except [\w.(, ]*)$"""
)


@dataclass(frozen=True)
class Signature:
    """One way to fail. A space in a pattern stands for any white space, or none."""

    name: str
    cause: Cause
    meaning: str
    patterns: tuple[str, ...] = field(repr=False)
    advice: tuple[str, ...] = field(default=(), repr=False)
    framework: Framework | None = None
    evidence: str = "direct"

    @property
    def is_certain(self) -> bool:
        """A failure that is only known by its form may still come from a lack of memory."""
        return self.evidence != "generic"

    @cached_property
    def _by_keyword(self) -> list[tuple[bytes, str]]:
        return [(_keyword(each), _expanded(each)) for each in self.patterns]

    def matches(self, text: str, words: bytes) -> Iterator[re.Match[str]]:
        """`words` is the text's `vocabulary`."""
        for keyword, pattern in self._by_keyword:
            if keyword in words:
                found = re.finditer(pattern, text, re.MULTILINE)
                yield from islice(found, 1)
                yield from deque(found, _MATCHES_KEPT)


@dataclass(frozen=True)
class Failure:
    """A signature, seen in `line`. It is `handled` if the program only warned of it."""

    signature: Signature
    line: str
    handled: bool = False

    @property
    def cause(self) -> Cause:
        return self.signature.cause

    @property
    def is_exception(self) -> bool:
        """Scripts catch these, print them and carry on."""
        return self.signature.name.startswith("python_")

    @property
    def weight(self) -> int:
        """Of two failures in one run, the heavier one is the reason, or else the earlier."""
        return -1 if self.handled else _EVIDENCE.index(self.signature.evidence)


def find_failure(lines: Iterable[str]) -> Failure | None:
    """Why the one run that wrote `lines` died, or None if they do not say."""
    text = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    fatal = (failure for _, failure in failures_in(text) if not failure.handled)
    return max(fatal, key=lambda failure: failure.weight, default=None)


def failures_in(text: str) -> list[tuple[int, Failure]]:
    """Every failure in `text` with its offset, in order."""
    words = vocabulary(text)
    found = []
    for signature in signatures():
        for match in signature.matches(text, words):
            before = text[max(0, match.start() - _REACH) : match.start()].rpartition("\n")[2]
            end = match.start() + len(match[0].rstrip())
            after = text[end : end + _REACH].partition("\n")[0]
            line = (before + match[0].rstrip() + after).replace("\n", " ").strip()
            remark = before[-_REMARK:].rpartition(_RELAYED)[2]
            if not _SOURCE_CODE.search(remark):
                handled = _WARNS.search(remark) or _CARRIES_ON.search(after[:_REMARK])
                found.append((match.start(), Failure(signature, line, bool(handled))))
    return sorted(found, key=lambda pair: pair[0])


def vocabulary(text: str) -> bytes:
    """The distinct lines of `text` without their digits.

    A log repeats a few lines with other numbers, so a word is found far sooner here than in it.
    """
    plain = text.encode(errors="replace").translate(None, b"0123456789")
    return b"\n".join(set(plain.split(b"\n")))


@lru_cache(maxsize=None)
def signatures() -> tuple[Signature, ...]:
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    cases = {path.stem: yaml.load(path.read_bytes(), loader) for path in _FOLDER.glob("*.yaml")}
    return tuple(
        Signature(
            name, patterns=tuple(case.pop("patterns")), advice=tuple(case.pop("advice", ())), **case
        )
        for name, case in sorted(cases.items())
    )


def _expanded(pattern: str) -> str:
    """Repeats get a bound, or a long run of digits could be divided among them for ever."""
    bounded = re.sub(r"(?<=[]dw])[+*]", lambda sign: f"{{{int(sign[0] == '+')},30}}", pattern)
    return bounded.replace(" ", r"\s{0,20}")


def _keyword(pattern: str) -> bytes:
    """The longest plain word in `pattern`, which a text must have for it to match."""
    plain = re.sub(r"\\u\w{4}|\\.|\[(?:\\.|[^]])+\]", " ", pattern)
    while _INNER_GROUP.search(plain):
        plain = _INNER_GROUP.sub(" ", plain)
    return max(re.split(r".[?*{]|[\W\d]", plain), key=len).encode()
