"""What many tests need: the project's folders, files written in passing, and the command line."""

import json
import os
import subprocess
import textwrap
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from protofit import machine
from protofit.cli.app import app
from protofit.options import Options

PROJECT = Path(__file__).resolve().parent.parent
SAMPLES = PROJECT / "sample_models"
PUBLIC = Path(os.environ.get("PROTOFIT_PUBLIC", PROJECT.parent / "shared/public"))


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """All that was printed, with folded lines joined."""
        return " ".join((self.out + self.err).split())


def cli(*arguments, stdin=None):
    """Run the command line in this process. An exception that gets out fails the test."""
    try:
        runner = CliRunner(mix_stderr=False)
    except TypeError:  # From click 8.2 on, the streams are always apart.
        runner = CliRunner()
    result = runner.invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    return Result(result.exit_code, result.stdout, result.stderr)


def find_target(model, purpose="fit", **options):
    return machine.find_target(Options.of(options), model, purpose)


def write(name, text):
    """Write a file below the current folder, which is an empty one in every test."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return path


def pycaffe(python, script, *arguments):
    """Run a script with `caffe`, `json`, `sys` and `np` at hand. Returns the JSON it printed."""
    prelude = "import json, sys\nimport caffe\nimport numpy as np\n"
    command = [python, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    environment = {**os.environ, "GLOG_minloglevel": "2"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert run.returncode == 0, run.stderr[-2000:]
    return json.loads(run.stdout or "null")
