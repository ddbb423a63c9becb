import bz2
import gzip
import io
import lzma
import re
import tracemalloc

import pytest

from protofit.errors import OptionError
from protofit.tools.diagnose import diagnose, reading
from tests.diagnose.support import CASES, PASTES, caffe_log
from tests.support import cli, write

STEP = "I0314 09:12:01.100000  4100 solver.cpp:218] Iteration 20 (4 iter/s), loss = 6.9\n"


@pytest.mark.parametrize("paste", ["crlf", "powershell", "shift-jis", "colour"])
@pytest.mark.parametrize("size", [7, 1001])
def test_it_does_not_matter_where_the_reads_end(monkeypatch, paste, size):
    log = PASTES[paste](caffe_log("setup"))
    whole = diagnose(log, memory="2GiB")
    monkeypatch.setattr(reading, "BLOCK_BYTES", size)
    pieces = diagnose(log, memory="2GiB")
    assert (pieces.line, pieces.phase, pieces.advice) == (whole.line, "setup", whole.advice)


@pytest.mark.parametrize("line_break", ["\n", " "])
def test_a_long_log_is_streamed_and_both_its_ends_are_used(monkeypatch, line_break):
    head, mark, tail = caffe_log("backward").partition("F1225")
    log = write("long.log", (head + STEP * 60_000 + mark + tail).replace("\n", line_break).encode())
    expected = diagnose(head + mark + tail).advice
    monkeypatch.setattr(reading, "BLOCK_BYTES", 100_000)
    tracemalloc.start()
    try:
        assert diagnose(log).advice == expected
        assert tracemalloc.get_traced_memory()[1] < log.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_message_that_the_terminal_folded_is_read():
    message = next(case for case in CASES if case.name.endswith("memory.fragmented")).log
    folded = "\n".join(message[start : start + 63] for start in range(0, len(message), 63))
    assert diagnose(folded).advice == diagnose(message).advice


@pytest.mark.parametrize("width", [80, 120])
def test_a_failed_check_that_the_console_folded_is_read(width):
    for case in CASES:
        folded = re.sub(rf"(?m)^(F.{{{width - 1}}})(?=\S)", "\\1\n", case.log)
        assert diagnose(folded).line == diagnose(case.log).line


def test_the_line_is_shown_in_its_own_language():
    line = "FileNotFoundError: [Errno 2] ファイルがありません"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert diagnose(line.encode(encoding)).line == line
    assert diagnose(line.encode("cp932")).line.startswith("FileNotFoundError: [Errno 2] \ufffd")


def test_a_log_may_be_a_path_text_bytes_or_a_file():
    path = write("a.log", "Killed\n")
    for log in (path, "a.log", "Killed\n", b"Killed", io.StringIO("Killed"), io.BytesIO(b"Killed")):
        assert diagnose(log).line == "Killed"
    with pytest.raises(OptionError, match="not int"):
        diagnose(3)


def test_the_command_reads_standard_input_and_prints_json():
    result = cli(
        "diagnose", "-", "--memory", "2GiB", "--json", stdin=PASTES["powershell"](caffe_log("test"))
    )
    found = result.json
    assert result.status == 0
    assert [found[key] for key in ("cause", "framework", "phase")] == [
        "gpu_memory",
        "caffe",
        "test",
    ]
    assert (found["requested_bytes"], found["fits"]) == (None, True)
    assert f"iter_size: {found['settings']['iter_size']}" in found["advice"][0]


def test_the_command_shows_the_line_as_text_and_the_command_on_a_line_of_its_own():
    write("a.log", caffe_log("test").replace("out of memory", "out of memory [red]\a"))
    lines = cli("diagnose", "a.log", "--memory", "2GiB").out.splitlines()
    assert lines[0] == "cause      out of GPU memory"
    assert lines[3].endswith("out of memory [red]\\x07")
    assert "  protofit fit solver.prototxt --memory 2GiB --engine caffe -o fitted" in lines


@pytest.mark.parametrize("content", [b"", bytes(999), b"\x1b[m\x0f\b\a\f" * 99 + b"\x03"])
def test_a_log_with_nothing_in_it_is_none(content):
    result = cli("diagnose", write("a.log", content), "--json")
    assert (result.status, result.json["cause"], result.json["advice"]) == (0, "none", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.log"], "cannot read gone.log"),
        (["."], "cannot read ."),
        (["a.log", "--memory", "lots"], "is not a size"),
        (["a.log", "--headroom", "some"], "is not a percentage"),
    ],
)
def test_bad_input(arguments, message):
    write("a.log", "fine")
    result = cli("diagnose", *arguments)
    assert result.status == 2
    assert message in result.text


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("log", ["Killed\n", caffe_log("test")], ids=["short", "long"])
def test_a_compressed_log_is_refused(pack, log):
    result = cli("diagnose", write("a.log", pack(log.encode())))
    assert result.status == 2
    assert "not text" in result.text and "compressed" in result.text


def test_the_shells_word_for_killed_is_read_in_shift_jis():
    assert diagnose((STEP + "強制終了\n").encode("shift-jis")).cause == "host_memory"


def test_warnings_come_gravest_first_and_notes_only_when_asked_for():
    write("a.log", caffe_log("setup") + STEP * 3)
    plain, verbose = (
        cli("diagnose", "a.log", "--memory=9GiB", *more).text for more in ([], ["-v"])
    )
    note, action, danger = "a desktop", "seems to go on", "all of the test net"
    assert note not in plain
    assert plain.index(danger) < plain.index(action)
    assert verbose.index(danger) < verbose.index(action) < verbose.index(note)
