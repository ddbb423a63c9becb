import random

from protofit import ParseError
from protofit.text import Source, scanner
from protofit.text.plain import plain_block

PLAIN = [b"a: 1", b"b:-.5e+3", b"c : WORD", b"d: 'x # }'", b'e:"\xff"', b"f {}", b"g: { a: 1 }"]
ODD = [
    *b'{ } < > : ; , - [1,2] $x {{x}} @x@ 7 x \'y\' " "\\n" "\\q" // # \xef\xbb\xbf \xa0'.split(),
    *(b"h:", b"h: -", b"i {", b"# }\n"),
]


def outcome(source):
    try:
        return scanner.scan(source)
    except ParseError as error:
        return str(error)


def test_the_quick_way_agrees_with_the_scanner(monkeypatch):
    chance = random.Random(0)
    sources = []
    for _ in range(5000):
        parts = chance.choices(PLAIN * 8 + ODD, k=chance.randint(0, 6))
        inside = b"".join(part + chance.choice([b"", b" ", b" ", b"\r\n"]) for part in parts)
        sources.append(Source("f", b"layer {%s}%s" % (inside, chance.choice([b"", b"; z {}"]))))
    assert 1000 < sum(bool(plain_block(source, 0)) for source in sources) < 4000
    quick = list(map(outcome, sources))
    monkeypatch.setattr(scanner, "plain_block", lambda source, start: None)
    assert quick == list(map(outcome, sources))


def test_plain_fields_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_FIELDS", 6)
    assert len(outcome(Source("f", b"a { b: 1 c {} }\n" * 2))[0].children) == 2
    assert "f:3:3: more than 6 fields" in outcome(Source("f", b"a { b: 1 c {} }\n" * 3))


def test_lines_are_counted_across_a_long_file():
    source = Source("f", b"abc\n" * 1024)
    assert [source.line(at) for at in range(4097)] == [at // 4 + 1 for at in range(4097)]
