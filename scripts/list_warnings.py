"""Write docs/warnings.md from the table in protofit/notices.py."""

import re
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PAGE = PROJECT / "docs/warnings.md"

INTRODUCTION = """\
# Warnings

Every warning has a `code`, which scripts may rely on, and a `message`, which says what to do and
whose wording may change. In Python, a `Notice` also has one of the three values of `gravity` below.
`python scripts/list_warnings.py` makes this page from the table in `protofit/notices.py`.
"""
GRAVITIES = {
    "Danger": "The answer or the run may be wrong or lost unless you act.",
    "Action": "You should do or decide something. A code that a script makes up counts as this.",
    "Note": "A fact that asks nothing of you. The command line shows it under `-v`.",
}


def page():
    source = (PROJECT / "protofit/notices.py").read_text(encoding="utf-8")
    sections = [INTRODUCTION]
    for gravity, meaning in GRAVITIES.items():
        table = re.search(rf"^{gravity} = Literal\[\n(.*?)^\]", source, re.M | re.S)[1]
        rows = re.sub(r' *"(\w+)",  # (.*)', r"- `\1`: \2.", table)
        sections.append(f"## {gravity}\n\n{meaning}\n\n{rows}")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
