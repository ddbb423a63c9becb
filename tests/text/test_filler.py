"""Very large files that say very little."""

import subprocess
import sys

import pytest

from tests.nets import BODY, database
from tests.support import write

SIZE = 60 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory that holds")
@pytest.mark.parametrize(
    ("start", "filler", "status", "said"),
    [
        (b"// \xf0\x9f\x98\x80", b"x", 0, "This line is too long"),
        (b"", b"#\n", 2, "1,000,000 lines"),
    ],
    ids=["one comment", "many comments"],
)
def test_sixty_mib_of_filler_works_or_is_refused_within_one_gib(start, filler, status, said):
    net = (database(None, 16, 12) + BODY).encode()
    path = write("net.prototxt", start + filler * (SIZE // len(filler)) + b"\n" + net)
    command = 'ulimit -v 1048576; exec "$0" -m protofit fit net.prototxt --memory 1GiB --no-verify'
    run = subprocess.run(["sh", "-c", command, sys.executable], capture_output=True)
    path.unlink()
    assert run.returncode == status, run.stderr[-500:]
    assert said.encode() in run.stdout + run.stderr
