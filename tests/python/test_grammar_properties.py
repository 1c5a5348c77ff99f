"""Random constraints against jsonschema and re, and masks against trying every token.

FINBACK_ROUNDS multiplies the number of seeds.
"""

import itertools
import json
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import random_constraints as generate
from grammar_probe import Grammar, Library, Matcher, Vocabulary
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from text_probe import Refused


def seeds(count: int) -> Iterator[random.Random]:
    return map(random.Random, range(count * int(os.environ.get("FINBACK_ROUNDS", "1"))))


def walks(grammar: Grammar, vocabulary: Vocabulary, rng: random.Random, count: int) -> list[str]:
    ended = (Matcher(grammar, vocabulary).walk(rng, checked_share=0.1) for _ in range(count))
    return [vocabulary.decode(tokens) for tokens in ended if tokens is not None]


def orders(value: Any) -> Iterator[Any]:
    """The value with its keys in every order."""
    if isinstance(value, list):
        yield from map(list, itertools.product(*map(orders, value)))
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for members in itertools.product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, members, strict=True))
    else:
        yield value


def test_random_schemas_allow_what_jsonschema_does(
    grammars: Library, small_index: Vocabulary
) -> None:
    tried = compiled = ended = valid = narrower = 0
    refusals = []
    for rng in seeds(1000):
        schema = generate.schema(rng)
        is_valid = Draft202012Validator(schema).is_valid
        values = [generate.value(rng) for _ in range(25)]
        tried += 1
        try:
            grammar = grammars.compile("schema", schema)
        except Refused as refusal:
            if any(map(is_valid, values)):
                refusals.append(str(refusal))
            continue
        compiled += 1
        for text in walks(grammar, small_index, rng, 3):
            assert is_valid(json.loads(text)), (schema, text)
            ended += 1
        for value in values:
            if not is_valid(value):
                assert not grammar.matches(json.dumps(value)), (schema, value)
                continue
            valid += 1
            narrower += not any(grammar.matches(json.dumps(each)) for each in orders(value))
    assert all(re.search(r'"\w+" at #', reason) for reason in refusals), refusals
    assert compiled > 0.8 * tried
    assert ended > 0.95 * 3 * compiled
    assert narrower < 0.002 * valid  # Unnamed keys count only once towards minProperties.


def test_random_regexes_allow_what_re_does(grammars: Library, small_index: Vocabulary) -> None:
    tried, ended, refusals = 0, 0, []
    for rng in seeds(200):
        pattern = rng.choice(["", "", "(?s)", "(?i)", "(?=.*1)", "(?!a)"]) + generate.regex(rng)
        try:
            grammar = grammars.compile("regex", pattern)
            texts = walks(grammar, small_index, rng, 3)
        except Refused as refusal:
            refusals.append(str(refusal))
            continue
        tried += 3
        for text in texts:
            assert re.fullmatch(pattern, text), (pattern, text)
            ended += 1
        for _ in range(40):
            text = "".join(rng.choices("aabB1. \n-", k=rng.randrange(5)))
            assert grammar.matches(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
    assert ended > 0.95 * tried
    assert len(refusals) < 0.15 * tried / 3
    assert all(re.search("no text can match|the limit", reason) for reason in refusals)


def test_random_grammars_allow_their_language(grammars: Library, small_index: Vocabulary) -> None:
    texts = ["".join(each) for n in range(7) for each in itertools.product("ab", repeat=n)]
    for rng in seeds(150):
        rules = generate.rules(rng)
        expected = generate.language(rules, 6)
        try:
            grammar = grammars.compile("ebnf", generate.gbnf(rules))
        except Refused:
            assert not expected, rules
            continue
        assert set(filter(grammar.matches, texts)) == expected, rules
        Matcher(grammar, small_index).check_mask()


def test_numeric_bounds_are_exact(grammars: Library) -> None:
    def numeral(rng: random.Random) -> str:
        number = round(rng.uniform(-1, 1) * 10 ** rng.randint(-3, 4), rng.randint(0, 5)) or 0
        return rng.choice([json.dumps(number), f"{number:.2f}", str(int(number))])

    for rng in seeds(150):
        low, high = sorted((numeral(rng), numeral(rng)), key=float)
        names = rng.choice([("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
        schema = f'{{"{names[0]}": {low}, "{names[1]}": {high}}}'
        grammar, oracle = (
            grammars.compile("schema", schema),
            Draft202012Validator(json.loads(schema)),
        )
        others = [numeral(rng) for _ in range(30)]
        for text in [low, high, *others, *(f"{float(n):e}" for n in others if float(n))]:
            assert grammar.matches(text) == oracle.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize(
    ("answer", "source"),
    [
        ("json_object", ""),
        ("schema", {"type": "array", "items": {"type": "string", "minLength": 3, "maxLength": 30}}),
        ("schema", {"type": "string", "pattern": "^[a-z ]*[A-Z]\\S*$", "maxLength": 40}),
        ("schema", {"type": "array", "items": {"format": "uri", "type": "string"}, "minItems": 1}),
        ("schema", {"type": "object", "properties": {"the": {"const": 1}}, "required": ["the"]}),
        ("regex", r"([a-z]{1,5} ){3}\d{1,4}[^\n]{20,60}"),
        ("regex", r"(\w+\W){4}[一-鿿]{2,9}"),
        ("ebnf", 'root ::= "(" root ")" root | [^()]{2,} | [A-Za-z ]+ "\\n"'),
    ],
)
def test_masks_on_the_real_vocabulary(
    grammars: Library, real_index: Vocabulary, answer: str, source: Any
) -> None:
    grammar = grammars.compile(answer, source)
    for rng in seeds(2):
        Matcher(grammar, real_index).walk(rng, checked_share=0.5, most_tokens=60)


def test_walks_through_real_schemas(
    grammars: Library, small_index: Vocabulary, shared: Path
) -> None:
    tried = ended = 0
    for line in (shared / "schemas" / "maskbench-300.jsonl").read_text("utf-8").splitlines():
        schema = json.loads(line)["schema"]
        try:
            grammar = grammars.compile("schema", schema)
        except Refused:
            continue
        oracle = validator_for(schema)(schema)
        for rng in seeds(1):
            tried += 1
            for text in walks(grammar, small_index, rng, 1):
                oracle.validate(json.loads(text))
                ended += 1
    assert ended > 0.9 * tried
