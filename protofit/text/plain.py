"""A quick way through the text that nearly all files consist of: one match for each field.

It only ever agrees with the scanner or gives up. Lists, escapes, placeholders, flaws, errors and
limits are the scanner's work.
"""

from __future__ import annotations

import re
import sys
from functools import lru_cache, partial

from protofit.text.nodes import Node, Source

_STEP = re.compile(
    rb"""\s*(?:
        (?P<name>[A-Za-z_]\w*) \s*
        (?: :\s*(?P<scalar>-?[\w.][\w.+\-]*|"[^"\\\n\0]*"|'[^'\\\n\0]*') | (?::\s*)?(?P<opener>\{) )
      | (?P<closer>\})
      | (?P<comment>\#[^\n\0]*)
      | (?P<other>)
    )""",
    re.VERBOSE,
)
# With these limits, a plain block stays within the scanner's.
_LONGEST = 1 << 16
_DEEPEST = 16
_node = partial(tuple.__new__, Node)  # Twice as quick as calling Node.


def plain_block(source: Source, start: int) -> tuple[Node, int] | None:
    """The block that comes next from `start` and its number of fields. None if it is not plain."""
    fields: list[Node] = []
    around: list[tuple[re.Match[bytes], list[Node]]] = []
    count = 0
    for step in _STEP.finditer(source.data, start, start + _LONGEST):
        kind, end = step.lastgroup, step.end()
        if kind == "scalar" and around:
            name, raw = _name(step[1]), step[2]
            fields.append(
                _node((name, raw, (), source, step.start(1), end - len(raw), end, end, ()))
            )
            count += 1
        elif kind == "opener" and len(around) < _DEEPEST:
            around.append((step, fields))
            fields = []
        elif kind == "closer" and around:
            children = tuple(fields)
            opener, fields = around.pop()
            name, first, brace = _name(opener[1]), opener.start(1), opener.end() - 1
            fields.append(_node((name, None, children, source, first, brace, end, end, ())))
            count += 1
            if not around:
                return fields[0], count
        elif kind != "comment":
            break
    return None


@lru_cache(maxsize=1024)
def _name(text: bytes) -> str:
    return sys.intern(text.decode())
