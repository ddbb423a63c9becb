"""Any log gives a diagnosis. PROTOFIT_FUZZ_EXAMPLES makes the search longer."""

import os
import re
from typing import get_args

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from protofit.run.signatures import Cause
from tests.diagnose.support import CASES, PASTES, caffe_log
from tests.support import cli

EXAMPLES = int(os.environ.get("PROTOFIT_FUZZ_EXAMPLES", "100"))
CAFFE_LOGS = [caffe_log(name) for name in ("setup", "test", "backward")]
JUNK = [
    "",
    "0",
    "-1",
    "1",
    "9" * 12,
    "9" * 5000,
    "1e99",
    "{",
    "}",
    '"',
    "\\",
    "\n",
    "${X}",
    "TEST",
    "é",
]


@st.composite
def damaged_logs(draw):
    seeds = st.sampled_from(CAFFE_LOGS) | st.sampled_from([case.log for case in CASES])
    words = re.findall(r"\w+|\W", "".join(draw(st.lists(seeds, min_size=1, max_size=2))))
    chance = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(0, 12))):
        at = chance.randrange(len(words) + 1)
        numbers = [place for place, word in enumerate(words[at : at + 99], at) if word.isdigit()]
        if numbers and chance.random() < 0.5:
            words[numbers[0]] = chance.choice(JUNK[:7])
        else:
            copied = words[chance.randrange(len(words) + 1) :][: chance.randrange(40)]
            words[at : at + chance.choice([0, 1, 30, 900])] = chance.choice(
                [copied, [chance.choice(JUNK)]]
            )
    paste = draw(st.sampled_from(sorted(set(PASTES) - {"shift-jis"})))
    return PASTES[paste]("".join(words)) + draw(st.binary(max_size=9))


@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(damaged_logs() | st.binary())
def test_any_log_that_can_be_read_gives_a_diagnosis(log):
    result = cli("diagnose", "-", "--memory", "2GiB", "--profile=pascal", "--json", stdin=log)
    if result.status:
        assert "not text" in result.json["error"]
    else:
        assert result.json["cause"] in get_args(Cause)
