"""The example logs, and the ways in which people paste them."""

import re
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Case(NamedTuple):
    """A file in cases/, named for its signature.

    It holds the cause, framework, phase and request; what the advice `says:` and `never:` says;
    a rule; and the log.
    """

    name: str
    expected: list
    says: list
    never: list
    log: str

    @classmethod
    def read(cls, path):
        head, _, log = path.read_text(encoding="utf-8").partition("---\n")
        first, *rest = head.splitlines()
        phrases = dict(line.split(": ", 1) for line in rest)
        says, never = (
            phrases[key].split(" | ") if key in phrases else [] for key in ("says", "never")
        )
        return cls(path.stem, first.split(), says, never, log)


CASES = [Case.read(path) for path in sorted((HERE / "cases").glob("*.txt"))]


def caffe_log(name):
    """From Caffe in GPU mode, with a recorder that has a memory limit in place of CUDA."""
    return (HERE / "logs" / f"caffe_gpu_{name}.txt").read_text(encoding="utf-8")


def _each_line(template):
    return lambda log: "".join(template.format(line) + "\n" for line in log.splitlines()).encode()


PASTES = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr": lambda log: log.replace("\n", "\r").encode(),
    "bom": lambda log: log.encode("utf-8-sig"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda log: f"\ufeff{log}".encode("utf-16-be"),
    "utf-16 cut": lambda log: f"x\n{log}".encode("utf-16")[3:],
    "shift-jis": lambda log: f"学習を開始します ソ表\n{log}".encode("cp932"),
    "colour": _each_line("\x1b[1;31m{}\x1b[0m"),
    "colour inside": lambda log: re.sub(r"(\w+Error|failed)", "\x1b[31m\\1\x1b[0m", log).encode(),
    "iso stamps": _each_line("2021-06-01T10:15:30.123456Z {}"),
    "bracket stamps": _each_line("[2021-06-01 10:15:30] {}"),
    "syslog": _each_line("Jun  1 10:15:30 box job[77]: {}"),
    "compose": _each_line("trainer_1  | {}"),
    "quoted": _each_line("> {}"),
    "hex threads": lambda log: re.sub(r"(\.\d{6}) +\d+ ", r"\1 0x7f3a9c1ff6c0 ", log).encode(),
    "web spaces": lambda log: log.replace("  ", " \xa0").encode(),
    "one line": lambda log: " ".join(log.split()).encode(),
    "breaks dropped": lambda log: log.replace("\n", "").encode(),
}
