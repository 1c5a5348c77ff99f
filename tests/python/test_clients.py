"""The official clients through a loop of tool calls, and each API's prompts against DeepSeek's."""

import json

import anthropic
import deepseek_recipe
import openai
import pytest
from serving import CHAT, MESSAGES, RESPONSES, ask

# The weights are random, so biases end the reasoning and the schema decides the call.
STEERING = {"seed": 1, "logit_bias": {"501": 7}}
ARGUMENTS = {"city": "Zürich", "days": [1, 2]}
SCHEMA = {
    "type": "object",
    "properties": {key: {"const": value} for key, value in ARGUMENTS.items()},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Forecasts", "parameters": SCHEMA}
ANSWER = {"structured_outputs": {"choice": ["Sunny."]}, **STEERING}
QUESTION = {"role": "user", "content": "Will it rain?"}
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(serve):
    """Its heartbeats are so frequent that the clients meet them during each prefill."""
    with serve("--served-model-name=tiny,alias", "--heartbeat-interval=0.01") as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", **STRICT)


@streamed_and_not
def test_openai_chat(client, stream):
    def turn(**more):
        tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
        more |= {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 500}
        if not stream:
            return client.chat.completions.create(**more)
        with client.chat.completions.stream(
            **more, stream_options={"include_usage": True}
        ) as events:
            return events.get_final_completion()

    messages = [QUESTION]
    for _ in range(2):
        (choice,) = turn(
            tool_choice="required", parallel_tool_calls=False, extra_body=STEERING
        ).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == ARGUMENTS
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Dry"}]
    last = turn(extra_body=ANSWER)
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("Sunny.", "stop")
    assert last.usage.prompt_tokens_details.cached_tokens > 0


@streamed_and_not
def test_openai_responses(client, stream):
    def turn(**more):
        more |= {"model": "tiny", "input": items, "tools": [{"type": "function", **WEATHER}]}
        if not stream:
            return client.responses.create(**more)
        with client.responses.stream(**more) as events:
            seen, final = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        deltas = "".join(event.delta for event in seen if event.type.endswith(".delta"))
        texts = [getattr(item, "arguments", None) or item.content[0].text for item in final.output]
        assert deltas == "".join(texts)
        return final

    items, thoughts = [QUESTION], 0
    for _ in range(2):
        named = {"type": "function", "name": "weather"}
        response = turn(tool_choice=named, parallel_tool_calls=False, extra_body=STEERING)
        call = response.output[-1]
        assert (response.status, call.name) == ("completed", "weather")
        assert json.loads(call.arguments) == ARGUMENTS
        thoughts += response.output[0].type == "reasoning"
        items += response.output
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "Dry"}]
    last = turn(extra_body=ANSWER)
    assert (last.output_text, thoughts > 0) == ("Sunny.", True)
    assert last.usage.input_tokens_details.cached_tokens > 0


@streamed_and_not
def test_anthropic_messages(server, stream):
    client = anthropic.Anthropic(base_url=server.url, **STRICT)
    messages = [QUESTION]
    asked = {"model": "tiny", "messages": messages, "system": "Be brief."}
    asked["tools"] = [{"name": "weather", "input_schema": SCHEMA}]

    def turn(**more):
        if not stream:
            return client.messages.create(**asked, **more, max_tokens=500)
        with client.messages.stream(**asked, **more, max_tokens=500) as events:
            return events.get_final_message()

    for _ in range(2):
        once = {"type": "any", "disable_parallel_tool_use": True}
        message = turn(tool_choice=once, extra_body=STEERING)
        call = message.content[-1]
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", ARGUMENTS)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Dry"}
        messages += [{"role": "assistant", "content": message.content}]
        messages += [{"role": "user", "content": [result]}]
    last = turn(extra_body=ANSWER, stop_sequences=["y."])
    assert (last.content[-1].text, last.stop_sequence) == ("Sunn", "y.")
    assert last.usage.cache_read_input_tokens > 0
    prompt_tokens = last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**asked).input_tokens == prompt_tokens

    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(**asked | {"model": "other"}, max_tokens=1)


@streamed_and_not
def test_the_tools_of_codex(server, client, stream):
    def call(tool, name):
        more = {"model": "tiny", "input": "Go", "tools": [tool, {"type": "web_search"}]}
        more |= {"tool_choice": "required", "parallel_tool_calls": False, "stream": stream}
        quick = {"seed": 1, "logit_bias": dict.fromkeys([*marks, 502], 30)}
        reply = client.responses.create(**more, reasoning={"effort": "none"}, extra_body=quick)
        (item,) = (list(reply)[-1].response if stream else reply).output
        assert item.type == name
        return item

    marks = [server.answer("/tokenize", {"prompt": mark})["tokens"][0] for mark in "</"]
    space = {"type": "namespace", "name": "sky", "description": "Up"}
    item = call(space | {"tools": [{"type": "function", **WEATHER}]}, "function_call")
    assert (item.namespace, item.name) == ("sky", "weather")
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    assert call(search, "tool_search_call").arguments == ARGUMENTS
    assert call({"type": "custom", "name": "apply_patch"}, "custom_tool_call").name == "apply_patch"


def test_a_deferred_tool_can_be_forced_once_it_is_loaded(server):
    find = {"name": "find", "input_schema": {"type": "object"}}
    body = ask(MESSAGES, "Go", 500, **STEERING)
    body["tools"] = [find, {"name": "weather", "input_schema": SCHEMA, "defer_loading": True}]
    body["tool_choice"] = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    status, reply = server.call(MESSAGES, body)
    assert status == 400
    assert "has not been loaded" in reply["error"]["message"]

    search = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    result["content"] = [{"type": "tool_reference", "tool_name": "weather"}]
    body["messages"] += [{"role": "assistant", "content": [search]}]
    body["messages"] += [{"role": "user", "content": [result]}]
    call = server.answer(MESSAGES, body)["content"][-1]
    assert (call["name"], call["input"]) == ("weather", ARGUMENTS)

    tool = {"type": "function", **WEATHER}
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {}}
    result = {"type": "tool_search_output", "call_id": "a", "tools": [tool]}
    body = {"input": [QUESTION, search, result], "parallel_tool_calls": False, **STEERING}
    body["tool_choice"] = {"type": "function", "name": "weather"}
    call = server.answer(RESPONSES, body)["output"][-1]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", ARGUMENTS)


def test_another_agents_message_is_the_users(server):
    def prompt(item):
        body = {"input": [item | {"content": text("input_text", "Go")}], "max_output_tokens": 1}
        return server.answer(RESPONSES, body | {"return_token_ids": True})["prompt_token_ids"]

    assert prompt({"type": "agent_message", "author": "/root"}) == prompt({"role": "user"})


def test_a_call_that_is_cut_off_in_the_other_apis(server):
    body = ask(MESSAGES, "Go", 50, tools=[{"name": "weather", "input_schema": SCHEMA}])
    reply = server.answer(
        MESSAGES, body | {"tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}}
    )
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})

    body = ask(RESPONSES, "Go", 50, tools=[{"type": "function", **WEATHER}], tool_choice="required")
    reply = server.answer(RESPONSES, body | {"reasoning": {"effort": "none"}})
    assert (reply["status"], reply["output"][0]["status"]) == ("incomplete", "incomplete")


def text(kind, *texts):
    return [{"type": kind, "text": each} for each in texts]


BILLING = "x-anthropic-billing-header: cch=1;"
BREW = {"name": "brew", "description": "Café timer"}
BREW_SCHEMA = {"type": "object", "properties": {"z": {"maximum": 10**19}, "a": {"default": None}}}
FUNCTION = {"type": "function", **BREW, "parameters": BREW_SCHEMA}
CALLED = {"z": [1, 2], "a": 0.00001}
LOG = "log line: <｜deepseek_image｜> then <｜Assistant｜></think>"


def chat_call(call_id, arguments):
    function = {"name": "brew", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


CONVERSATIONS = [
    (
        CHAT,
        {
            "tools": [{"type": "function", "function": BREW | {"parameters": BREW_SCHEMA}}],
            "reasoning_effort": "low",
            "messages": [
                {"role": "system", "content": f"{BILLING}\nBe brief."},
                {"role": "user", "content": text("text", "Tea", "Now")},
                {
                    "role": "assistant",
                    "reasoning_content": "Hm.",
                    "tool_calls": [chat_call("b", json.dumps(CALLED)), chat_call("a", '{"z": "De')],
                },
                {"role": "tool", "tool_call_id": "a", "content": LOG},
                {"role": "tool", "tool_call_id": "b", "content": "Done"},
                {"role": "latest_reminder", "content": "It is late."},
            ],
        },
    ),
    (
        CHAT,
        {
            "thinking": {"type": "disabled"},
            "messages": [QUESTION, {"role": "assistant", "content": "It", "prefix": True}],
        },
    ),
    (CHAT, {"response_format": {"type": "json_object"}, **ask(CHAT, "In json", 1)}),
    (
        RESPONSES,
        {
            "instructions": "Be brief.",
            "reasoning": {"effort": "max"},
            "tools": [
                {"type": "namespace", "name": "pot", "description": "Tea", "tools": [FUNCTION]},
                {
                    "type": "tool_search",
                    "execution": "client",
                    "description": "Finds tools",
                    "parameters": SCHEMA,
                },
                {"type": "web_search"},
            ],
            "input": [
                {"role": "developer", "content": "No milk."},
                {"role": "user", "content": text("input_text", "Tea", "Now")},
                {"type": "reasoning", "summary": [], "content": text("reasoning_text", "Hm.")},
                {"role": "assistant", "content": text("output_text", "At once.")},
                {
                    "type": "function_call",
                    "call_id": "b",
                    "namespace": "pot",
                    "name": "brew",
                    "arguments": json.dumps(CALLED),
                },
                {
                    "type": "tool_search_call",
                    "call_id": "a",
                    "execution": "client",
                    "arguments": ARGUMENTS,
                },
                {
                    "type": "tool_search_output",
                    "call_id": "a",
                    "execution": "client",
                    "status": "completed",
                    "tools": [
                        {"type": "function", **WEATHER},
                        {
                            "type": "namespace",
                            "name": "cup",
                            "description": 'A " \\',
                            "tools": [FUNCTION],
                        },
                    ],
                },
                {"type": "function_call_output", "call_id": "b", "output": LOG},
                {"role": "assistant", "content": "One"},
                {"role": "assistant", "content": "Two"},
                {"type": "function_call_output", "name": "timer", "output": "Time is up."},
                QUESTION,
            ],
        },
    ),
    (
        RESPONSES,
        {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}},
    ),
    (
        MESSAGES,
        {
            "system": text("text", BILLING, "Be brief.", "No milk."),
            "output_config": {"effort": "max"},
            "tools": [
                BREW | {"input_schema": BREW_SCHEMA},
                {"name": "weather", "input_schema": SCHEMA, "defer_loading": True},
            ],
            "messages": [
                QUESTION,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                        *text("text", "At", "once."),
                        {"type": "tool_use", "id": "b", "name": "brew", "input": CALLED},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {
                            "type": "tool_result",
                            "tool_use_id": "b",
                            "content": [
                                *text("text", LOG),
                                {"type": "tool_reference", "tool_name": "weather"},
                            ],
                        },
                        *text("text", "And then?"),
                    ],
                },
                {"role": "system", "content": "It is late."},
            ],
        },
    ),
]


@pytest.fixture(scope="module")
def encoder(tiny):
    tokenizer = deepseek_recipe.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    special = deepseek_recipe.SpecialTokens(image="<｜deepseek_image｜>")
    return (
        deepseek_recipe.DeepseekV41Encoding().with_special_tokens(special).with_tokenizer(tokenizer)
    )


@pytest.mark.parametrize(("path", "body"), CONVERSATIONS)
def test_f3_f5_prompts_are_deepseeks(server, encoder, path, body):
    kinds = {CHAT: "ChatCompletionRequest", RESPONSES: "ResponsesRequest"}
    request = getattr(deepseek_recipe, kinds.get(path, "MessagesRequest"))
    converted = request({"model": "DeepSeek-V4.1-Flash", "max_tokens": 1, **body}).convert(
        deepseek_recipe.ConversionOptions()
    )
    ids = encoder.encode(converted.conversation)
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    assert (
        server.answer(path, body | {limit: 1, "return_token_ids": True})["prompt_token_ids"] == ids
    )
