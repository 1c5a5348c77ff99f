"""src/grammar/grammar.h through ctypes, for its tests and its benchmark."""

import ctypes
import json
import random
from collections.abc import Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from text_probe import Json, Refused
from tokenizers import Tokenizer

ANSWERS = ["free", "regex", "schema", "ebnf", "choice", "json_object"]
STARTS = ["content", "reasoning", "calls", "opening"]
CLOSERS = {b'"', b"]", b"}", b"<"}
SEQUELS = {b"<": "/", b"/": "｜DSML｜"}  # These lead on to a closing tag.
END = "<｜end▁of▁sentence｜>"


class Text(ctypes.Structure):
    _fields_ = [("data", c_char_p), ("length", c_size_t)]


class Tool(ctypes.Structure):
    _fields_ = [("name", Text), ("description", Text), ("parameters", Text), ("strict", c_bool)]


class Constraint(ctypes.Structure):
    _fields_ = [
        ("answer", c_int),
        ("source", Text),
        ("choices", POINTER(Text)),
        ("choice_count", c_size_t),
        ("tools", POINTER(Tool)),
        ("tool_count", c_size_t),
        ("call_required", c_bool),
        ("single_call", c_bool),
    ]


def text_of(value: Any) -> Text:
    """A string as it is, and anything else as JSON."""
    data = (value if isinstance(value, str) else json.dumps(value)).encode()
    return Text(data, len(data))


def constraint(
    answer: str = "free",
    source: Any = "",
    choices: Sequence[str] = (),
    tools: Sequence[Json] = (),
    **flags: bool,
) -> Constraint:
    listed = [
        Tool(text_of(t["name"]), Text(), text_of(t.get("parameters", "")), t.get("strict", False))
        for t in tools
    ]
    return Constraint(
        ANSWERS.index(answer),
        text_of(source),
        (Text * len(choices))(*map(text_of, choices)),
        len(choices),
        (Tool * len(tools))(*listed),
        len(tools),
        **flags,
    )


class Library:
    def __init__(self, build: Path) -> None:
        self.c = ctypes.CDLL(str(build / "tests" / "grammar_probe.so"))
        self.c.fb_token_bytes.restype = Text
        self.error = ctypes.create_string_buffer(1024)

    def call(self, name: str, *arguments: Any) -> None:
        if getattr(self.c, name)(*arguments, self.error) != 0:
            raise Refused(self.error.value.decode())

    def create(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, *arguments, byref(handle))
        return handle

    def compile(self, *form: Any, **more: Any) -> "Grammar":
        return Grammar(self, constraint(*form, **more))


class Grammar:
    handle = None

    def __init__(self, library: Library, form: Constraint) -> None:
        self.library = library
        self.handle = library.create("fb_grammar_compile", byref(form))

    def __del__(self) -> None:
        self.library.c.fb_grammar_release(self.handle)

    def matches(self, text: str) -> bool:
        matches, viable = c_bool(), c_size_t()
        self.library.call(
            "fb_grammar_check", self.handle, text_of(text), byref(matches), byref(viable)
        )
        return matches.value


class Vocabulary:
    def __init__(self, library: Library, folder: Path) -> None:
        path = str(folder / "tokenizer.json")
        self.tokenizer = Tokenizer.from_file(path)
        self.end: int = self.tokenizer.token_to_id(END)
        ours = library.create("fb_tokenizer_open", path.encode())
        self.size: int = library.c.fb_tokenizer_size(ours)
        self.index = library.create(
            "fb_token_index_from_tokenizer", ours, self.size, byref(c_int32(self.end)), 1
        )
        spellings = (library.c.fb_token_bytes(ours, token) for token in range(self.size))
        self.spellings = [
            ctypes.string_at(c_void_p.from_buffer(text), text.length) for text in spellings
        ]
        library.c.fb_tokenizer_close(ours)
        self.single_bytes = np.array([len(bytes_) == 1 for bytes_ in self.spellings])
        self.closers = np.array([bytes_ in CLOSERS for bytes_ in self.spellings])
        self.ascii = self.single_bytes & np.array([b" " <= s <= b"~" for s in self.spellings])

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self.spellings[token] for token in tokens).decode()

    def new_mask(self) -> NDArray[np.uint32]:
        return np.empty((self.size + 31) // 32, np.uint32)


class Matcher:
    handle = None

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, start: str = "content") -> None:
        self.library, self.vocabulary = grammar.library, vocabulary
        self.handle = self.library.create(
            "fb_matcher_create", grammar.handle, vocabulary.index, STARTS.index(start)
        )

    def __del__(self) -> None:
        self.library.c.fb_matcher_free(self.handle)

    def _allowed(self, function: str, *arguments: int) -> NDArray[np.bool_]:
        mask = self.vocabulary.new_mask()
        self.library.call(function, self.handle, *arguments, c_void_p(mask.ctypes.data))
        return np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)[
            : self.vocabulary.size
        ]

    def allowed(self) -> NDArray[np.bool_]:
        return self._allowed("fb_matcher_fill_mask")

    def check_mask(self) -> None:
        wrong = self.allowed() != self._allowed("mask_by_trial", self.vocabulary.size)
        assert not wrong.any(), [self.vocabulary.spellings[t] for t in np.flatnonzero(wrong)[:9]]

    def accept(self, token: int) -> bool:
        allowed = c_bool()
        self.library.call("fb_matcher_accept", self.handle, token, byref(allowed))
        return allowed.value

    def accepts_whole(self, text: str) -> bool:
        return all(map(self.accept, [*self.vocabulary.encode(text), self.vocabulary.end]))

    def walk(
        self, rng: random.Random, checked_share: float = 0.0, most_tokens: int = 1500
    ) -> list[int] | None:
        """Random allowed tokens up to the end, or None if the walk grew too long. As it grows it
        turns to single characters, and more and more to those that close something."""
        vocabulary, tokens, patience = self.vocabulary, list[int](), rng.choice([5, 30, 100])
        while len(tokens) < most_tokens:
            if rng.random() < checked_share:
                self.check_mask()
            allowed = self.allowed()
            hurry = rng.random() < 0.1 + min(0.8, len(tokens) / patience / 2)
            if allowed[vocabulary.end] and (hurry or allowed.sum() == 1):
                return tokens
            allowed[vocabulary.end] = False
            favoured = [vocabulary.closers, vocabulary.ascii] if hurry else []
            if rng.random() < 0.5:
                favoured.append(vocabulary.single_bytes)
            pool = next((both for kind in favoured if (both := allowed & kind).any()), allowed)
            ids = np.flatnonzero(pool)
            token = int(ids[rng.randrange(len(ids))])
            if hurry and tokens and (sequel := SEQUELS.get(vocabulary.spellings[tokens[-1]])):
                token = next((t for t in vocabulary.encode(sequel) if allowed[t]), token)
            tokens.append(token)
            assert self.accept(token)
        return None
