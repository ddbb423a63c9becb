"""Sizes as people write them: `2GiB` to bytes and back."""

from __future__ import annotations

import re
from numbers import Integral, Real
from typing import Union

from protofit.errors import OptionError

Size = Union[int, float, str]

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(?:i?b?)|b)?", re.IGNORECASE)
_PERCENT = re.compile(_NUMBER + r"\s*%")
_ACCEPTED = "write it like 2GiB, 1.5G, 512MB or as a whole number of bytes"
_LARGEST_AMBIGUOUS = 50_000  # A bare 8 or 2048 is far more likely GiB or MiB than bytes.


def parse_size(size: Size, argument: str = "") -> int:
    """Bytes. GB and GiB both mean 1024³, as on a card's box. Errors start with `argument`."""
    if _is_computed(size):
        return int(size)
    match = _SIZE.fullmatch(str(size).strip())
    if match is None or ("." in match[1] and not match[2]):
        raise _error(argument, f"{size!r} is not a size: {_ACCEPTED}")
    return _times(match[1], _UNITS[(match[2] or "").lower()])


def parse_memory(size: Size, argument: str = "") -> int:
    """The size of a memory, which is neither zero nor a number that has lost its unit."""
    amount = parse_size(size, argument)
    if amount == 0 or (isinstance(size, str) and may_lack_its_unit(size)):
        raise _error(argument, f"a memory of {amount} bytes cannot be meant: {_ACCEPTED}")
    return amount


def parse_share(share: Size, whole: int, argument: str = "") -> int:
    """Bytes, from a size or from a percentage of `whole`."""
    match = _PERCENT.fullmatch(str(share).strip())
    if match:
        return _times(match[1], whole) // 100
    try:
        return parse_size(share)
    except OptionError:
        raise _error(
            argument, f"{share!r} is not a percentage such as 10%, or a size such as 500MiB"
        ) from None


def may_lack_its_unit(size: Size | None) -> bool:
    """Of a size or a share that is known to be valid."""
    is_plain = size is not None and str(size).strip().isdigit()
    return is_plain and 0 < int(str(size)) < _LARGEST_AMBIGUOUS


def format_size(amount: int) -> str:
    """Whole MiB, as nvidia-smi shows them, unless that would read badly."""
    if abs(amount) < KIB:
        return f"{amount} B"
    if abs(amount) < MIB:
        return f"{amount / KIB:.0f} KiB"
    if abs(amount) < 10 * MIB:
        return f"{amount / MIB:.1f} MiB"
    if abs(amount) < 100 * GIB:
        return f"{amount / MIB:.0f} MiB"
    return f"{amount // GIB} GiB"


def _is_computed(size: object) -> bool:
    """A float such as `0.9 * free` is bytes. A small one such as 1.5 or 0.1 has lost its unit."""
    if not isinstance(size, Real) or isinstance(size, Integral):
        return False
    return float(size) == 0 or _LARGEST_AMBIGUOUS <= float(size) < 1e18


def _times(decimal: str, factor: int) -> int:
    """The exact product, rounded down."""
    whole, _, fraction = decimal.partition(".")
    return int(int(whole + fraction) * int(factor) // 10 ** len(fraction))


def _error(argument: str, message: str) -> OptionError:
    return OptionError(f"{argument}: {message}" if argument else message)
