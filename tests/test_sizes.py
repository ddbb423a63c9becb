from functools import partial

import numpy as np
import pytest

from protofit import OptionError
from protofit.sizes import format_size, parse_memory, parse_share, parse_size


@pytest.mark.parametrize(
    "text", ["2GiB", "2GB", "2G", "2 gb", "2048MiB", "2048M", "2147483648", 2**31]
)
def test_sizes_mean_what_they_do_on_a_cards_box(text):
    assert parse_size(text) == 2**31


@pytest.mark.parametrize("text", ["", "lots", "-1G", "2GG", "1.5", "1e9", "2,5G", "nan", "10%"])
def test_a_bad_size_says_what_is_accepted(text):
    with pytest.raises(OptionError, match="2GiB"):
        parse_size(text)


@pytest.mark.parametrize("text", ["0", "8", "2048"])
def test_a_memory_without_its_unit_is_not_taken_for_bytes(text):
    with pytest.raises(OptionError):
        parse_memory(text)


def test_shares():
    assert [parse_share(text, 1000) for text in ("10%", "2.5 %", "0", "1K")] == [100, 25, 0, 1024]


def test_formatting():
    shown = [format_size(size) for size in (5, 2048, 3 << 19, 2**31, 2**40)]
    assert shown == ["5 B", "2 KiB", "1.5 MiB", "2048 MiB", "1024 GiB"]


PARSERS = pytest.mark.parametrize(
    "parse", [parse_size, parse_memory, partial(parse_share, whole=1000)]
)


@PARSERS
def test_a_computed_size_is_bytes(parse):
    sizes = [parse(size) for size in (2e9, 2e9 + 0.5, np.float32(2e9), np.int64(2e9))]
    assert sizes == [2_000_000_000] * 4
    assert {type(size) for size in sizes} == {int}


@PARSERS
@pytest.mark.parametrize(
    "wrong", [None, True, False, 0.1, 8.0, -2e9, -1, float("inf"), float("nan"), b"2G", ["2G"]]
)
def test_a_wrong_type_names_its_argument(parse, wrong):
    with pytest.raises(OptionError, match=r"^memory: .* is not a"):
        parse(wrong, argument="memory")


def test_decimals_are_exact():
    assert [parse_size("1.1G"), parse_size(".5K"), parse_share("2.9%", 1000)] == [
        1181116006,
        512,
        29,
    ]
