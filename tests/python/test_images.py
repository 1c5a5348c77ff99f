"""Images through the three chat APIs, batch files and `generate`, and where they may come from."""

import base64
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import deepseek_recipe as recipe
import pytest
from pictures import picture, saved
from serving import CHAT, MESSAGES, RESPONSES, Server
from text_probe import MODEL

IMAGE_TOKEN = 511
WIDE, TALL = saved(picture(81, 50)), saved(picture(90, 200), "JPEG")
GREEDY = {"temperature": 0, "max_tokens": 8, "reasoning_effort": "none"}


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def question(*urls):
    return {"messages": [{"role": "user", "content": [*map(image, urls), text("What?")]}], **GREEDY}


def logprobs(server, url):
    return server.answer(CHAT, question(url) | {"logprobs": True})["choices"][0]["logprobs"]


def refusal(server, body):
    status, reply = server.call(CHAT, body)
    assert status == 400
    return reply["error"]["message"]


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/wide.png")
        self.end_headers()
        self.wfile.write(bytes((32 << 20) + 1) if self.path == "/huge" else WIDE)

    def log_message(self, *_):
        pass


def serve_pictures():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as site:
        site.requests, site.host = 0, f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


@pytest.fixture
def site():
    yield from serve_pictures()


@pytest.fixture
def other_site():
    yield from serve_pictures()


@pytest.fixture(scope="module")
def served(finback, tiny):
    with Server(finback, tiny, "--device", "cpu", "--max-model-len", 2048) as running:
        yield running


def test_every_way_in_gives_the_same_answer(served, finback, tiny, tmp_path):
    body = question(data_url(WIDE), data_url(TALL))
    reply = served.answer(CHAT, body)
    expected, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]
    swapped = served.answer(CHAT, question(data_url(TALL), data_url(WIDE)))
    assert swapped["choices"][0]["message"]["content"] != expected

    parts = [{"type": "input_image", "image_url": data_url(file)} for file in (WIDE, TALL)]
    turn = {"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}
    settings = {"temperature": 0, "max_output_tokens": 8, "reasoning": {"effort": "none"}}
    reply = served.answer(RESPONSES, {"input": [turn], **settings})
    assert reply["output"][0]["content"][0]["text"] == expected

    sources = [{"type": "base64", "data": base64.b64encode(file).decode()} for file in (WIDE, TALL)]
    parts = [{"type": "image", "source": source} for source in sources]
    turn = {"role": "user", "content": [*parts, text("What?")]}
    asked = {"messages": [turn], "thinking": {"type": "disabled"}}
    reply = served.answer(MESSAGES, asked | {"temperature": 0, "max_tokens": 8})
    assert reply["content"][0]["text"] == expected
    assert served.answer(MESSAGES + "/count_tokens", asked)["input_tokens"] == tokens

    def run(*arguments):
        command = [finback, *arguments, "-m", tiny, "--device", "cpu"]
        return subprocess.check_output(command, cwd=tmp_path).decode()

    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    run("batch", "-i", "in", "-o", "out")
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == expected

    (tmp_path / "a, b.png").write_bytes(WIDE)
    (tmp_path / "c.jpg").write_bytes(TALL)
    flags = ["--temperature", "0", "--max-tokens", "8", "--reasoning-effort", "none"]
    assert (
        run("generate", "--image", "a, b.png", "--image", "c.jpg", *flags, "What?")
        == expected + "\n"
    )


def test_the_prompt_is_deepseeks(served):
    wide, tall = image(data_url(WIDE)), image(data_url(TALL))
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [wide]},
        {"role": "user", "content": [text("a"), tall, wide, text("b"), text(""), tall]},
        {"role": "assistant", "content": "", "tool_calls": [call | {"id": id} for id in "xy"]},
        {"role": "tool", "tool_call_id": "y", "content": [wide, text("second")]},
        {"role": "tool", "tool_call_id": "x", "content": [text("first"), tall]},
    ]
    body = {"messages": messages, "max_tokens": 1}
    ids = served.answer(CHAT, body | {"return_token_ids": True})["prompt_token_ids"]
    runs = [(is_image, list(run)) for is_image, run in groupby(ids, IMAGE_TOKEN.__eq__)]
    ours = "".join(
        "<｜image｜>" if is_image else served.answer("/detokenize", {"tokens": run})["prompt"]
        for is_image, run in runs
    )
    request = recipe.ChatCompletionRequest({"model": MODEL, **body})
    conversation = request.convert(recipe.ConversionOptions()).conversation
    assert ours == recipe.DeepseekV41Encoding().render_conversation(conversation).prompt
    assert [len(run) for is_image, run in runs if is_image] == [10, 22, 10, 22, 22, 10]


def test_only_the_pixels_matter(served):
    files = [WIDE, WIDE + b"?", WIDE + b"??", saved(picture(81, 50), "WEBP", lossless=True)]
    urls = [data_url(file) for file in files]
    urls += ["data:;base64," + base64.encodebytes(WIDE).decode().replace("\n", "\r\n")]
    urls += ["data:;base64," + base64.urlsafe_b64encode(f).decode().rstrip("=") for f in files]
    expected = logprobs(served, urls[0])
    assert all(logprobs(served, url) == expected for url in urls)
    assert logprobs(served, data_url(saved(picture(81, 50, seed=1)))) != expected


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "expected a data, http, https or file URL"),
        ("cat.png", "expected a data, http, https or file URL"),
        ("data:image/png,abc", "expected a data URL to start like"),
        ("data:image/png;base64,a*cd", "the image's data is not valid base64"),
        ("data:image/png;base64,", "found an empty file"),
        (data_url(b"GIF89a"), "found a GIF"),
        (data_url(WIDE[:-99]), "the PNG is damaged"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_image_is_named(served, url, cause):
    message = refusal(served, question(data_url(WIDE), url))
    assert message.startswith("messages[0].content[1].image_url.url: " + cause)


def test_limits(served):
    assert "at most 256 images" in refusal(served, question(*[data_url(WIDE)] * 257))
    assert "maximum context length" in refusal(served, question(*[data_url(TALL)] * 100))
    body = question(data_url(WIDE))
    body["messages"][0]["role"] = "assistant"
    assert "only user, system and tool messages" in refusal(served, body)


def test_nothing_is_read_or_fetched_by_default(served, site, tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    assert "-media-path" in refusal(served, question((tmp_path / "wide.png").as_uri()))
    assert "-media-domains" in refusal(served, question(f"http://{site.host}/wide.png"))
    assert site.requests == 0


def test_the_operator_allows_places(finback, tiny, site, other_site, tmp_path):
    inside, beside = tmp_path / "media", tmp_path / "media2"
    for folder in inside, beside:
        folder.mkdir()
        (folder / "a b.png").write_bytes(WIDE)
    (inside / "link.png").symlink_to(beside / "a b.png")
    os.mkfifo(inside / "pipe.png")
    flags = ["--allowed-local-media-path", inside, "--allowed-media-domains"]
    flags += [f"127.0.0.1,{site.host}", "--device", "cpu"]
    with Server(finback, tiny, *flags, env=os.environ | {"no_proxy": "*"}) as server:
        expected = logprobs(server, data_url(WIDE))
        assert logprobs(server, (inside / "a b.png").as_uri()) == expected
        assert logprobs(server, f"http://{site.host}/wide.png") == expected
        for name in ["../media2/a b.png", "link.png", "pipe.png", "none.png", "."]:
            assert "no such file under" in refusal(server, question((inside / name).as_uri()))
        for url, cause in {
            f"http://{other_site.host}/wide.png": "this is not one",
            f"http://{site.host}@{other_site.host}/wide.png": "this is not one",
            f"ftp://{site.host}/wide.png": "expected a data, http",
            f"http://{site.host}/moved": "redirects are not followed",
            f"http://{site.host}/missing": "HTTP 404",
            f"http://{site.host}/huge": "over 32 MiB",
        }.items():
            assert cause in refusal(server, question(url))
    assert (site.requests, other_site.requests) == (4, 0)


def test_generate_names_a_bad_file(finback, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("no picture")
    for name, cause in {"notes.txt": "found an unknown format", "none.png": "No such"}.items():
        command = [finback, "generate", "-m", tiny, "--image", tmp_path / name, "What?"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 2
        assert f"{name}: {cause}" in done.stderr


def test_a_checkpoint_without_the_encoder_takes_text(finback, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("golden"))
    path = model / "model.safetensors.index.json"
    shards = json.loads(path.read_text())["weight_map"]
    kept = {name: shards[name] for name in shards if not re.search("vision|align|image|_vl", name)}
    path.write_text(json.dumps({"weight_map": kept}))
    with Server(finback, model, "--device", "cpu") as server:
        assert server.answer(CHAT, question())["usage"]["completion_tokens"] == 8
        assert "no vision encoder" in refusal(server, question(data_url(WIDE)))
