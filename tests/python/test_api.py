"""Chat and text completions: their parameters, their replies, and requests that are wrong."""

import json

import jsonschema
import pytest
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ask

END_THINK, DSML = "501", "502"
PLAIN = {"reasoning_effort": "none"}


def join_choices(events):
    """What a client makes of a stream's chunks: strings and lists grow, the rest is replaced."""

    def merge(whole, part):
        for key, value in part.items():
            if key == "tool_calls":
                calls = whole.setdefault(key, [])
                for call in value:
                    calls += [{}] * (call["index"] == len(calls))
                    merge(calls[call.pop("index")], call)
            elif isinstance(value, dict):
                merge(whole.setdefault(key, {}), value)
            elif isinstance(value, str | list) and whole.get(key):
                whole[key] += value
            elif value is not None or key not in whole:
                whole[key] = value

    assert events[-1] == "[DONE]"
    choices = {}
    for chunk in events[:-1]:
        for choice in chunk["choices"]:
            merge(choices.setdefault(choice["index"], {}), choice)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
            choice["message"].setdefault(
                "content", None if "tool_calls" in choice["message"] else ""
            )
    return [choices[index] for index in range(len(choices))]


def both_ways(server, path, body):
    """The choices, which must be the same streamed and whole."""
    body = {"seed": 5, **body}
    whole, streamed = server.answer(path, body)["choices"], join_choices(server.stream(path, body))
    for ours, theirs in zip(whole, streamed, strict=True):
        calls = [choice.get("message", {}).get("tool_calls", []) for choice in (ours, theirs)]
        for call, twin in zip(*calls, strict=True):
            twin["id"] = call["id"]
    assert streamed == whole
    return whole


def tool(name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def test_chat_with_samples_and_logprobs(server):
    body = ask(CHAT, "Hi", 12, n=3, logprobs=True, top_logprobs=4, return_token_ids=True, **PLAIN)
    choices = both_ways(server, CHAT, body | {"ignore_eos": True, "skip_special_tokens": False})
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices:
        entries = choice["logprobs"]["content"]
        assert [len(entry["top_logprobs"]) for entry in entries] == [4] * 12
        spelled = bytes(byte for entry in entries for byte in entry["bytes"])
        expected = spelled.decode(errors="replace").replace("</think>", "").lstrip("\n")
        assert choice["message"]["content"] == expected


def test_scoring_returns_what_generation_gave(server):
    body = ask(COMPLETIONS, "Once upon", 10, logprobs=2, echo=True, return_token_ids=True)
    (made,) = both_ways(server, COMPLETIONS, body | {"ignore_eos": True})
    ids = made["prompt_token_ids"] + made["token_ids"]
    body |= {"prompt": ids, "max_tokens": 0, "prompt_logprobs": 1}
    (scored,) = both_ways(server, COMPLETIONS, body)

    assert made["text"].startswith("Once upon")
    assert scored["logprobs"] == made["logprobs"]
    values = scored["logprobs"]["token_logprobs"]
    assert (values[0], len(values)) == (None, len(ids))
    by_id = zip(ids[1:], scored["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token)]["logprob"] for token, entry in by_id] == values[1:]


def test_several_prompts_are_answered_as_if_alone(server):
    prompts = ["One", "Two words", [7]]
    body = {"max_tokens": 6, "n": 2, "seed": 5, "logprobs": 0, "echo": True}
    together = both_ways(server, COMPLETIONS, body | {"prompt": prompts})
    alone = [server.answer(COMPLETIONS, body | {"prompt": each})["choices"] for each in prompts]
    assert together == [choice | {"index": i} for i, choice in enumerate(sum(alone, []))]

    unseeded = server.answer(COMPLETIONS, {"prompt": ["One", "One"], "ignore_eos": True})
    assert unseeded["choices"][0]["text"] != unseeded["choices"][1]["text"]
    assert unseeded["usage"]["completion_tokens"] == 2 * 16
    again = {"prompt": "One", "ignore_eos": True, "seed": unseeded["seed"]}
    assert server.answer(COMPLETIONS, again)["choices"][0] == unseeded["choices"][0]


def test_usage_shows_cache_hits_within_a_salt(server):
    def usage(salt):
        body = ask(CHAT, "word " * 150, 2, cache_salt=salt, stream_options={"include_usage": True})
        *_, last, _ = server.stream(CHAT, body)
        assert last["choices"] == []
        return last["usage"]

    cached = [usage(salt)["prompt_tokens_details"]["cached_tokens"] for salt in "aab"]
    assert cached[0] == cached[2] == 0
    assert cached[1] > usage("a")["prompt_tokens"] - 129


def test_f1_f6_characters_and_stops(server):
    text = "Otter 🦦, 똠, 𠮷 Task: next"
    body = ask(CHAT, "Hi", 200, structured_outputs={"choice": [text]}, stop="Task:", **PLAIN)
    (choice,) = both_ways(server, CHAT, body)
    assert choice["message"]["content"] == "Otter 🦦, 똠, 𠮷 "
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "Task:")

    (letter,) = server.answer("/tokenize", {"prompt": "q"})["tokens"]
    (choice,) = both_ways(server, CHAT, ask(CHAT, "Hi", 3, stop="q", logit_bias={letter: 100}))
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("qqq", "length")


def test_f8_f9_arguments_keep_their_text_and_types(server):
    values = {"cmd": "ls 2>&1 </", "zip": "00420", "arguments": "true", "n": 3}
    tools = [tool("other"), tool("run", **{key: {"const": value} for key, value in values.items()})]
    named = {"type": "function", "function": {"name": "run"}}
    body = ask(CHAT, "Go", 400, tools=tools, tool_choice=named, parallel_tool_calls=False, **PLAIN)
    (choice,) = both_ways(server, CHAT, body)
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("run", "tool_calls")
    assert json.loads(call["function"]["arguments"]) == values


def test_f10_a_call_from_reasoning_and_parallel_calls(server):
    marks = [server.answer("/tokenize", {"prompt": mark})["tokens"][0] for mark in "</"]
    body = ask(CHAT, "Go", 150, tools=[tool("a"), tool("b")], n=4, frequency_penalty=1)
    body["logit_bias"] = dict.fromkeys([*marks, DSML], 50) | {END_THINK: -100}
    choices = [each for each in both_ways(server, CHAT, body) if each["finish_reason"] != "length"]
    assert max(len(choice["message"]["tool_calls"]) for choice in choices) > 1
    for choice in choices:
        assert choice["finish_reason"] == "tool_calls"
        assert "<｜DSML｜" not in json.dumps(choice, ensure_ascii=False)
        assert {call["function"]["arguments"] for call in choice["message"]["tool_calls"]} == {"{}"}


def test_f11_a_call_that_is_cut_off(server):
    tools = [tool("write", text={"type": "string", "minLength": 500})]
    body = ask(CHAT, "Go", 70, tools=tools, tool_choice="required", **PLAIN)
    (choice,) = both_ways(server, CHAT, body)
    (call,) = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "length"
    assert call["function"]["arguments"].startswith('{"text": "')

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Cut off."}
    body["messages"] += [choice["message"], result]
    assert server.call(CHAT, body | {"max_tokens": 1})[0] == 200


@pytest.mark.parametrize(("name", "kind"), [("prime", "boolean"), ("count", "integer")])
def test_f12_f14_the_constraint_follows_reasoning_and_ends(server, name, kind):
    schema = tool("", **{name: {"type": kind}})["function"]["parameters"]
    blanks = [server.answer("/tokenize", {"prompt": blank})["tokens"][0] for blank in " \n"]
    body = ask(CHAT, "Is 91 prime?", 400, logit_bias={END_THINK: 25} | dict.fromkeys(blanks, 22))
    body["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema},
    }
    (choice,) = both_ways(server, CHAT, body)
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize("effort", ["none", "low"])
@pytest.mark.parametrize("text", ["\n\na\n", "\n", "b"])
def test_a_constrained_answer_keeps_its_newlines_and_gains_none(server, effort, text):
    (newline,) = server.answer("/tokenize", {"prompt": "\n"})["tokens"]
    body = ask(CHAT, "Go", 50, reasoning_effort=effort, structured_outputs={"choice": [text]})
    (choice,) = both_ways(server, CHAT, body | {"logit_bias": {END_THINK: 100, newline: 50}})
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_f15_tools_that_others_refuse(server):
    nested = {"type": "object", "properties": {"s": {"type": "string", "maxLength": 50000}}}
    loose = tool("d", v={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    tools = [tool("a"), tool("b", v=nested), tool("c", v={"pattern": r"\d\d:\w"}), loose]
    assert server.call(CHAT, ask(CHAT, "Go", 1, tools=tools))[0] == 200
    loose["function"]["strict"] = True
    status, reply = server.call(CHAT, ask(CHAT, "Go", 1, tools=tools, stream=True))
    assert status == 400
    assert "uniqueItems" in reply["error"]["message"]
    assert "/properties/v" in reply["error"]["message"]


def test_hints_nulls_and_whole_reals_change_nothing(server):
    body = ask(CHAT, "Hi", 5, seed=2**62 + 1, logprobs=True)
    nulls = "temperature top_p n stop tools tool_choice response_format logit_bias model stream"
    noisy = body | dict.fromkeys(nulls.split()) | {"max_tokens": 5.0, "top_k": -1, "bad_words": []}
    noisy |= {"store": True, "metadata": {"big": 10**30}, "prompt_cache_key": "k", "novel": [1]}
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    noisy["messages"] = [{"role": "user", "content": [part], "name": "ann", "tool_calls": None}]
    saved = b"\xef\xbb\xbf" + json.dumps(noisy, indent=1).replace("\n", "\r\n").encode()
    assert server.answer(CHAT, saved)["choices"] == server.answer(CHAT, body)["choices"]


def test_tokenize_and_detokenize(server):
    text = "Otter 🦦 <｜User｜>"
    reply = server.answer("/tokenize", {"prompt": text})
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert server.answer("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}
    body = ask(CHAT, text, 1, return_token_ids=True)
    assert (
        server.answer("/tokenize", body)["tokens"] == server.answer(CHAT, body)["prompt_token_ids"]
    )


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (CHAT, {"messages": None}, "messages: a value is required"),
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, {"messages": "Hi"}, 'messages: found "Hi", expected an array'),
        (CHAT, {"messages": [None]}, "messages[0]: a value is required"),
        (CHAT, {"messages": [{"role": "boss"}]}, 'messages[0].role: found "boss"'),
        (CHAT, {"messages": [{"role": "tool", "tool_call_id": "a"}]}, "must follow"),
        (CHAT, user(7), "messages[0].content: found 7"),
        (CHAT, user([{"type": "input_audio"}]), "audio and files are not supported"),
        (CHAT, user("\ud83d"), "not valid JSON"),
        (CHAT, {"temperature": "1"}, 'temperature: found "1", expected a number from 0 to 2'),
        (CHAT, {"top_p": 0}, "top_p: found 0, expected a number above 0"),
        (CHAT, {"max_tokens": 0}, "max_tokens: found 0"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens: found 1.5"),
        (CHAT, {"n": 10**6}, "n: found 1000000"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"stop": ["a", ""]}, "stop"),
        (CHAT, {"stop": ["a"] * 65}, "at most 64"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"512": 1}}, "logit_bias.512"),
        (CHAT, {"reasoning_effort": "lots"}, "reasoning_effort"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [tool("a"), tool("a")]}, 'repeats "a"'),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"functions": [{}]}, "functions: this parameter is not supported"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.schema"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "already constrained"),
        (CHAT, {"structured_outputs": {"json": {"$ref": "other.json"}}}, "$ref"),
        (COMPLETIONS, {"prompt": ""}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": [1, 512]}, "prompt[1]: found 512"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "more than 1024 samples"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305"}]}, "tools[0].type"),
        (MESSAGES, user([{"type": "tool_result"}]), "content[0].tool_use_id"),
    ],
)
def test_a_bad_request_is_named(server, path, change, cause):
    status, reply = server.call(path, ask(path, "Hi", 1) | change)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply["error"]["message"]
    assert set(reply) == ({"type", "error"} if path == MESSAGES else {"error"})


@pytest.mark.parametrize("body", [b"", b"null", b"[]", b"{", b'{"a": "\xff"}', b"[" * 10**5])
def test_a_body_that_is_no_request(server, body):
    for path in CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/tokenize", "/detokenize":
        assert server.call(path, body)[0] == 400


def test_smollm2_fills_a_nested_schema(serve):
    def closed(**properties):
        return tool("", **properties)["function"]["parameters"]

    word = {"type": "string", "maxLength": 12}
    pet = closed(name=word, kind={"enum": ["cat", "dog"]})
    schema = closed(
        name=word,
        age={"type": "integer", "minimum": 0, "maximum": 120},
        home=closed(zip={"type": "string", "pattern": "^[0-9]{5}$"}),
        pets={"type": "array", "items": pet, "minItems": 1, "maxItems": 2},
    )
    body = ask(CHAT, "Invent a person, as JSON.", 300, n=100, seed=1)
    body["structured_outputs"] = {"json": schema}
    flags = ["--threads=2", "--max-num-seqs=100", "--kv-cache-memory-bytes=1GB"]
    with serve(*flags, model="HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        choices = server.answer(CHAT, body)["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["stop"] * 100
    assert len({choice["message"]["content"] for choice in choices}) > 90
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
