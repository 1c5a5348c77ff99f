"""What each front end allows and refuses, the public test sets, and the grammar command."""

import collections
import ipaddress
import json
import random
import re
import subprocess
import uuid
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

import pytest
from grammar_probe import Library, Matcher, Vocabulary
from text_probe import Json, Refused

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
TREE = {"properties": {"kids": {"items": {"$ref": "#"}}}, "additionalProperties": False}

EXAMPLES: list[tuple[str, Any, list[str], list[str]]] = [
    ("regex", r"^\d{3}-[a-f]{2,}?$", ["123-ab"], ["123-a", "123-ab\n", "١٢٣-ab"]),
    ("regex", r"(?i:ok)(?P<n>\u00e9|\x41|\u{1F9A6})", ["OKé", "ok🦦"], ["okÉ", "oka"]),
    ("regex", r"[]a-]{,2}x{", ["]-x{", "x{"], ["aaax{"]),
    ("regex", r"(?=.*\d)(?!0)\w{3}", ["a1b"], ["abc", "0ab"]),
    ("regex", r"((?!ab|c).){2,3}|c", ["ba", "aaa", "c"], ["ab", "bab", "ac", "a"]),
    ("schema", {"pattern": "(^((?!--).)*$)"}, ['"a-b-"', '""'], ['"a--b"']),
    ("regex", r".*\bcat\b.*", ["a cat.", "cat"], ["cats", "écat"]),
    ("regex", r"\p{Lu}\P{L}\W", ["É1 "], ["é1 ", "ÉÉ ", "É1é"]),
    ("regex", r"(ab){1000}", ["ab" * 1000], ["ab" * 999, "ab" * 1001]),
    ("regex", "", [""], ["a"]),
    ("ebnf", 'root ::= root "+" root | "(" root ")" | [0-9]+', ["1+(2+34)+5"], ["1+", "(1"]),
    ("ebnf", '\ufeff# List\r\nroot ::= a-b{2, 3}\r\n  | "x"\r\na-b ::= [^x]', ["éa", "x"], ["a"]),
    ("ebnf", r'root ::= "\x41\u00e9\n\"" [\]\-] . ()', ['Aé\n"]🦦'], ['Aé\n"a🦦']),
    ("json_object", "", ["{}", '{"a": [1e5, "\\ud83e\\udda6"]}'], ["[]", '{"a": "\\ud83e"}']),
    ("schema", {"type": "array"}, ["[\n  1,\r\n\t2\n]"], ["[\n\n1]", "[  1]", " []", "[1,]"]),
    ("schema", {"type": "array"}, ["[\n" + " " * 32 + "]"], ["[\n" + " " * 33 + "]"]),
    ("schema", TREE, ['{"kids": [{"kids": []}, {}]}'], ['{"kids": [{"a": 1}]}']),
    ("schema", {"properties": {"a": {}, "b": {}}}, ['{"a":1,"b":2,"c":3}'], ['{"b":2,"a":1}']),
    ("schema", {"properties": {"a": {"type": "null"}}}, ['{"b": 1}'], ['{"\\u0061": 1}']),
    ("schema", {"required": ["a", "b"]}, ['{"b": 1, "c": 2, "a": 3}'], ['{"b": 1, "b": 2}']),
    ("schema", {"maxLength": 2}, ['"🦦\\n"', '"\\ud83e\\udda6a"'], ['"abc"']),
    ("schema", {"maxLength": None, "const": None}, ["null"], ['"a"']),
    ("schema", {"pattern": "^.{2,65535}$"}, ['"ab"'], ['"a"', '"a\\n"', f'"{"a" * 65536}"']),
    ("schema", {"pattern": "^\\S+$"}, ['"é"'], ['"\\u0085"', '"\\ufeff"', '"a b"']),
    ("schema", {"maximum": 2**64}, [str(2**64)], [str(2**64 + 1)]),
    ("schema", {"exclusiveMinimum": 1}, ["1.001"], ["1", "1.0", "1.00000000000000000001"]),
    ("schema", {"multipleOf": 0.01}, ["19.99", "3"], ["0.001"]),
    ("schema", {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
    ("schema", {"items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[1, 1]", "[2]"]),
    ("schema", {"items": {"enum": ["a", 1]}, "uniqueItems": True}, ['[1, "a"]'], ["[1, 1]"]),
    ("schema", {"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
    ("schema", {"format": "date-time"}, ['"2024-01-01T10:00:00Z"'], ['"2024-01-01T10:00:00"']),
    ("schema", {"format": "email"}, ['"a.b@c.org"'], ['"a..b@c.org"', '"a"']),
    ("schema", {"format": "uri"}, ['"https://[::1]:80/a%20b?c#d"'], ['"/a"', '"a:b c"']),
    ("schema", {"format": "regex"}, ['"^(?:[a-z]+|x{1,3})*$"'], ['"(a"', '"*"']),
    ("schema", {"format": "colour", "x-note": 1}, ['"any"'], []),
]


@pytest.mark.parametrize(("answer", "source", "good", "bad"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples(
    grammars: Library, answer: str, source: Any, good: list[str], bad: list[str]
) -> None:
    assert list(filter(grammars.compile(answer, source).matches, good + bad)) == good


def test_choices_are_plain_text(grammars: Library) -> None:
    choices = ["a.b", "a", "", "(é\n", "a"]
    grammar = grammars.compile("choice", choices=choices)
    assert list(filter(grammar.matches, [*choices, "axb", "a."])) == choices
    with pytest.raises(Refused, match="choice: the list is empty"):
        grammars.compile("choice")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("date", date.fromisoformat),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
        ("regex", re.compile),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_python_reads_the_formats(
    grammars: Library, small_index: Vocabulary, name: str, read: Callable[[str], object]
) -> None:
    grammar, rng = grammars.compile("schema", {"type": "string", "format": name}), random.Random(1)
    ended = [tokens for _ in range(60) if (tokens := Matcher(grammar, small_index).walk(rng))]
    assert len(ended) > 40
    for tokens in ended:
        read(json.loads(small_index.decode(tokens)))


REFUSALS: list[tuple[str, Any, str]] = [
    ("regex", r"(a)\1", r"column 6: the back-reference \1"),
    ("regex", "(?<=a)b", "lookbehind"),
    ("regex", "a(?=b)b", "lookahead is supported only at the start"),
    ("regex", "[[:alpha:]]", "POSIX"),
    ("regex", "a{3,2}", "the first count is above the second"),
    ("regex", "a{1000001}", "limit of 1000000"),
    ("regex", "(" * 300, "limit of 256"),
    ("regex", "a" * (4 << 20 | 1), "limit of 4194304"),
    ("regex", "((a{1000}){1000}){1000}$|b", "limit of 67108864 steps"),
    ("ebnf", 'a ::= "x"', "no rule is named root"),
    ("ebnf", 'root ::= "x"\n  b', "line 2, column 3: the rule b is not defined"),
    ("ebnf", 'root ::= "x" root', "no text can match it"),
    ("schema", '{"type": "string",}', "line 1, column 19: invalid JSON"),
    ("schema", "[" * 300, "limit of 256"),
    ("schema", {"$ref": "#"}, "without end"),
    ("schema", {"$ref": "other.json"}, '"$ref" at #/$ref: "other.json" is not in this schema'),
    ("schema", {"properties": {"a/b": {"uniqueItems": True}}}, "#/properties/a~1b/uniqueItems"),
    ("schema", {"anyOf": [{"maxLength": "3"}]}, '"maxLength" at #/anyOf/0/maxLength: expected'),
    ("schema", {"type": "text"}, '"text" is not one of JSON\'s types'),
    ("schema", {"contains": {}, "maxContains": 2}, '"maxContains" at #/maxContains'),
    ("schema", {"pattern": "a.{30}$"}, "#/pattern: too complex"),
    ("schema", {"type": "integer", "minimum": 2, "maximum": 1}, "no text can match it"),
    ("schema", {"dependentRequired": {k: [k * 2] for k in "abcdefghijklmn"}}, "limit of 4096"),
]


@pytest.mark.parametrize(("answer", "source", "words"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals_name_their_cause(grammars: Library, answer: str, source: Any, words: str) -> None:
    with pytest.raises(Refused, match=re.escape(words)):
        grammars.compile(answer, source)


def test_large_schemas_compile(grammars: Library) -> None:
    names = [f"name_{n}" for n in range(5000)]
    wide = {"properties": dict.fromkeys(names, {"type": "null"}), "required": names}
    assert grammars.compile("schema", wide).matches(json.dumps(dict.fromkeys(names)))
    assert grammars.compile("schema", {"enum": names}).matches('"name_4999"')
    tagged = [{"properties": {"tag": {"const": n}}, "required": ["tag"]} for n in names[:200]]
    assert grammars.compile("schema", {"oneOf": tagged}).matches('{"tag": "name_199"}')


def verdict(grammars: Library, index: Vocabulary, record: Json) -> str:
    try:
        grammar = grammars.compile("schema", json.dumps(record["schema"]))
    except Refused:
        return "refused"
    passed = True
    for test in record["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False)
        accepted = Matcher(grammar, index).accepts_whole(text)
        assert test["valid"] or not accepted, (record["schema"], text)
        passed &= accepted == test["valid"]
    return "passed" if passed else "narrower"


def test_maskbench(grammars: Library, real_index: Vocabulary, shared: Path) -> None:
    lines = (shared / "schemas" / "maskbench-300.jsonl").read_text("utf-8").splitlines()
    counts = collections.Counter(verdict(grammars, real_index, json.loads(x)) for x in lines)
    assert counts["passed"] >= 294, counts


def test_official_suite(grammars: Library, real_index: Vocabulary, shared: Path) -> None:
    files = (shared / "schemas" / "test-suite").glob("*.json")
    groups = [group for file in files for group in json.loads(file.read_bytes())]
    counts = collections.Counter(verdict(grammars, real_index, group) for group in groups)
    assert counts["passed"] >= 270, counts


@pytest.mark.parametrize(
    ("flags", "text", "status", "words"),
    [
        ("--json-schema schema", b"", 0, ""),
        ("--json-schema schema --check text", b"\xef\xbb\xbf[\r\n  1\r\n]\r\n", 0, ""),
        ("--json-schema schema --check text", b"\n[\n  1.5]", 1, "text: line 3, column 4"),
        ("--json-schema schema --check text", b"[1", 1, "ends before"),
        ("--json-schema schema --check text", b"", 1, "ends before"),
        ("--json-schema text", b'{"uniqueItems": true}', 2, "#/uniqueItems"),
        ("--json-schema text", "{}".encode("utf-16"), 2, "UTF-16"),
        ("--json-schema absent", b"", 2, "absent: No such file"),
        ("--regex a+ --check -", b"aa", 0, ""),
        ("--regex a+ --check text", b"aa\n", 1, "ends in a line break"),
        ("--regex .* --check text", b"caf\xe9 noir", 1, "not valid UTF-8"),
        ("--regex a+ --check absent", b"", 2, "absent: No such file"),
        ("--regex (a", b"", 2, "expected ')'"),
        ("--ebnf text", b'root ::= "a"\r\n', 0, ""),
        ("--ebnf text --regex a", b"", 2, "only one"),
        ("--check text", b"", 2, "give one of"),
    ],
)
def test_command(
    finback: Path, tmp_path: Path, flags: str, text: bytes, status: int, words: str
) -> None:
    (tmp_path / "schema").write_text('\ufeff{"items":\r\n{"type": "integer"}}\r\n', "utf-8")
    (tmp_path / "text").write_bytes(text)
    command = [str(finback), "grammar", *flags.split()]
    result = subprocess.run(command, input=text, cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stdout) == (status, b"")
    assert words in result.stderr.decode()
