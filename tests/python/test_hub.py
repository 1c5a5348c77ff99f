"""Downloads from a mock hub, into a cache that huggingface_hub shares."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import MODEL, MockHub, address

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00007.safetensors"


@pytest.fixture
def files(tiny):
    return {path.name: path.read_bytes() for path in sorted(tiny.iterdir()) if path.is_file()}


@pytest.fixture
def hub(files):
    hub = MockHub()
    hub.publish(files | {"pytorch_model.bin": b"old", "onnx/extra.safetensors": b"other"})
    yield hub
    hub.close()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def blob(cache, files):
    return cache / "models--acme--tiny/blobs" / hashlib.sha256(files[SHARD]).hexdigest()


@pytest.fixture
def drive(build, hub, tmp_path):
    def drive(action, model=MODEL, *revision, **variables):
        env = {"HOME": str(tmp_path), "HF_ENDPOINT": address(hub.front) + "/", **variables}
        command = [build / "tests/hub_driver", action, model, *revision]
        return json.loads(subprocess.check_output(command, env=env, cwd=tmp_path, timeout=60))

    return drive


def assert_whole(result, files):
    assert "error" not in result
    assert {path.name: path.read_bytes() for path in Path(result["folder"]).iterdir()} == files


def ranges(hub):
    return [r.range for r in hub.requests if r.on_cdn and r.path.endswith(SHARD)]


def test_weights_wait_for_the_second_stage(drive, hub, files):
    total = sum(len(content) for name, content in files.items() if name.endswith(".safetensors"))
    first = drive("open")
    assert first["weight_bytes"] == first["missing_bytes"] == total
    assert_whole(first, {n: c for n, c in files.items() if not n.endswith(".safetensors")})
    assert not any(request.path.endswith(".safetensors") for request in hub.requests)

    second = drive("pull")
    assert_whole(second, files)
    assert second["progress"] == [total, total]


def test_plan_fetches_the_default_models_small_files(finback, hub, files, release_config, tmp_path):
    def plan(*flags):
        env = {"HOME": str(tmp_path), "HF_ENDPOINT": address(hub.front)}
        command = [finback, "plan", "--gpu", "96GB", "--host-memory", "128GB", *flags]
        return subprocess.check_output(command, env=env, text=True, timeout=60).splitlines()

    hub.model = "deepseek-ai/DeepSeek-V4.1-Flash-1017"
    hub.publish(files | {"config.json": release_config.encode()})
    model, download, *placement = plan()
    assert model.split() == ["Model", hub.model]
    assert download.startswith("Download")
    assert not any(request.path.endswith(".safetensors") for request in hub.requests)

    (tmp_path / "config.json").write_text(release_config)
    assert plan("-m", tmp_path)[1:] == placement


def test_a_cached_model_needs_no_network(drive, hub, files, cache):
    drive("pull")
    hub.requests.clear()
    assert drive("open")["missing_bytes"] == 0
    assert_whole(drive("refresh", HF_HUB_OFFLINE="1"), files)
    shutil.rmtree(cache / "models--acme--tiny/trees")  # As older clients leave it.
    assert_whole(drive("pull"), files)
    assert hub.requests == []


def test_offline_says_what_is_missing(drive, hub):
    assert "HF_HUB_OFFLINE" in drive("open", HF_HUB_OFFLINE="true")["error"]
    assert hub.requests == []
    drive("open")
    assert ".safetensors: not in the cache" in drive("pull", HF_HUB_OFFLINE="1")["error"]


def test_huggingface_hub_reads_our_cache(drive, cache, files):
    folder = drive("pull")["folder"]
    for name in files:
        found = huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, local_files_only=True)
        assert found == f"{folder}/{name}"
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings
    assert [repo.nb_files for repo in scan.repos] == [len(files)]


def test_we_read_its_cache(drive, hub, cache, files):
    folder = huggingface_hub.snapshot_download(
        MODEL, cache_dir=cache, endpoint=address(hub.front), allow_patterns=list(files), token=False
    )
    hub.requests.clear()
    result = drive("pull")
    assert_whole(result, files)
    assert result["folder"] == folder
    assert hub.requests == []


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_variables_move_the_cache(drive, tmp_path, variable, below):
    folder = Path(drive("open", **{variable: "~/moved"})["folder"])
    assert folder.parents[2] == tmp_path / "moved" / below


def test_revisions(drive, hub, files):
    old = drive("pull")
    changed = files | {SHARD: files[SHARD][:-1] + bytes([files[SHARD][-1] ^ 1])}
    commit = hub.publish(changed, "refs/pr/1")
    hub.refs["main"] = commit
    assert drive("pull")["folder"] == old["folder"]

    hub.faults[SHARD] = lambda handler, *_: handler.reply(404)
    assert SHARD in drive("refresh")["error"]
    assert drive("pull")["folder"] == old["folder"]  # A failed update loses nothing.

    hub.faults.clear()
    new = drive("refresh")
    assert_whole(new, changed)
    assert new["identity"] != old["identity"]
    for revision in "main", "refs/pr/1", commit:
        assert drive("open", MODEL, revision)["folder"] == new["folder"]
    assert "revision v9: not found" in drive("open", MODEL, "v9")["error"]


def test_the_token_stays_with_the_endpoint(drive, hub, files):
    hub.token, hub.link_host = "hf_secret", address(hub.cdn)
    assert "needs HF_TOKEN" in drive("open")["error"]
    for token in "hf_wrong", "hf_wrong\r\nX-Other: 1":
        error = drive("open", HF_TOKEN=token)["error"]
        assert "token" in error
        assert "hf_wrong" not in error
    assert_whole(drive("pull", HF_TOKEN="hf_secret"), files)
    assert {request.authorization for request in hub.requests if request.on_cdn} == {None}


def test_a_saved_token_is_used(drive, hub, cache):
    hub.token = "hf_secret"
    cache.mkdir(parents=True)
    (cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    assert "error" not in drive("open")


def test_a_broken_connection_resumes(drive, hub, files):
    def send_a_little(handler, content, start):
        rest = content[start:]
        handler.reply(206 if start else 200, rest[:400_000], Content_Length=len(rest))

    hub.faults[SHARD] = send_a_little
    assert_whole(drive("pull"), files)
    assert ranges(hub) == [None] + [f"bytes={n * 400_000}-" for n in range(1, 6)]


def test_a_cancelled_download_has_no_final_name_and_resumes(drive, hub, files, blob):
    def stall(handler, content, _):
        handler.reply(200, content[:1000], Content_Length=len(content))
        release.wait()

    release = threading.Event()
    hub.faults |= {name: stall for name in files if name.endswith(".safetensors")}
    try:
        cancelled = drive("cancel")
    finally:
        release.set()
    assert "cancelled" in cancelled["error"]
    assert not list(Path(cancelled["folder"]).glob("*.safetensors"))
    kept = sum(path.stat().st_size for path in blob.parent.glob("*.incomplete"))
    assert kept >= 1000

    hub.faults.clear()
    resumed = drive("pull")
    assert resumed["missing_bytes"] == resumed["weight_bytes"] - kept
    assert_whole(resumed, files)


@pytest.mark.parametrize(
    ("left_behind", "expected_ranges"),
    [
        (lambda content: content[:500], ["bytes=500-"]),
        (lambda content: content, []),
        (lambda _: b"?" * 500, ["bytes=500-", None]),
        (lambda content: content + b"?", [None]),
    ],
    ids=["part", "all", "damaged", "too long"],
)
def test_a_partial_file_is_checked(drive, hub, files, blob, left_behind, expected_ranges):
    drive("open")
    blob.with_suffix(".incomplete").write_bytes(left_behind(files[SHARD]))
    assert_whole(drive("pull"), files)
    assert ranges(hub) == expected_ranges


def test_a_server_may_ignore_ranges_or_be_busy(drive, hub, files, blob):
    drive("open")
    blob.with_suffix(".incomplete").write_bytes(files[SHARD][:500])
    codes = iter([503, 429, 200])
    hub.faults[SHARD] = lambda handler, content, _: handler.reply(next(codes), content)
    assert_whole(drive("pull"), files)


@pytest.mark.parametrize("name", [SHARD, "config.json"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content + b"?", "listed size"),
        (lambda content: content[:100], "partial"),
    ],
    ids=["flipped", "long", "short"],
)
def test_wrong_content_never_gets_a_name(drive, hub, files, cache, name, damage, words):
    hub.faults[name] = lambda handler, content, _: handler.reply(200, damage(content))
    error = drive("pull")["error"]
    assert f"{name}: " in error
    assert words in error
    assert not list(cache.rglob(name))
    hub.faults.clear()
    assert_whole(drive("pull"), files)


def test_a_cut_or_deleted_shard_is_fetched_again(drive, files, blob):
    drive("pull")
    for damage in lambda: os.truncate(blob, 1000), blob.unlink:
        damage()
        result = drive("pull")
        assert result["missing_bytes"] == len(files[SHARD])
        assert_whole(result, files)


def test_processes_download_each_file_once(drive, hub, files):
    with ThreadPoolExecutor(3) as pool:
        for result in list(pool.map(drive, ["pull"] * 3)):
            assert_whole(result, files)
    assert ranges(hub) == [None]


def index_naming(files, shard):
    index = files[INDEX].replace(json.dumps(SHARD).encode(), json.dumps(shard).encode())
    return files | {INDEX: index, shard: files[SHARD]}


def test_shards_may_be_in_subfolders(drive, hub, files):
    hub.publish(index_naming(files, "more weights/#2?.safetensors"))
    assert drive("pull")["tensors"] == len(json.loads(files[INDEX])["weight_map"])


@pytest.mark.parametrize("name", ["../../../../../../out", "{home}/out", "a/../../out", "out\0"])
def test_file_names_cannot_leave_the_snapshot(drive, hub, files, tmp_path, name):
    hub.publish(index_naming(files, name.format(home=tmp_path)))
    assert "error" in drive("pull")
    assert not list(tmp_path.rglob("out*"))


def test_hashes_and_commits_cannot_leave_the_cache(drive, hub, files, tmp_path):
    hub.listing_edits[SHARD] = {"lfs": {"oid": "../../../../../out"}}
    assert "no valid size and checksum" in drive("pull")["error"]
    hub.commits["../../out"], hub.refs["odd"] = files, "../../out"
    assert "names no commit" in drive("pull", MODEL, "odd")["error"]
    assert "expected a branch" in drive("pull", MODEL, "../../out")["error"]
    assert not list(tmp_path.rglob("out*"))


def test_what_is_no_model_is_explained(drive, hub, files, tiny):
    for name in "", "./absent", "a/b/c", "../x", "a b":
        assert "no such folder" in drive("open", name)["error"]
    assert "expected the folder" in drive("open", tiny / "config.json")["error"]
    assert "HF_ENDPOINT" in drive("open", HF_ENDPOINT="127.0.0.1")["error"]
    assert hub.requests == []
    assert "not found on the hub" in drive("open", "acme/other")["error"]
    hub.publish({"config.json": files["config.json"], "pytorch_model.bin": b"old"})
    assert "has no model.safetensors" in drive("open")["error"]


def test_identity_follows_content_not_place(drive, tmp_path, tiny):
    identity = drive("pull")["identity"]
    copy = shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copyfile)
    notes = tmp_path / ".cache/finback/sha256"
    time.sleep(3)  # The hashes of newer files are not kept.
    assert drive("pull", copy)["identity"] == identity
    written = {note: note.stat().st_ino for note in notes.iterdir()}
    assert len(written) == 10
    assert drive("pull", copy)["identity"] == identity
    assert {note: note.stat().st_ino for note in notes.iterdir()} == written

    seen = {identity}
    for name in SHARD, "config.json", "tokenizer.json":
        before, content = (copy / name).stat(), (copy / name).read_bytes()
        (copy / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(copy / name, ns=(before.st_atime_ns, before.st_mtime_ns))
        seen.add(drive("pull", copy)["identity"])
    assert len(seen) == 4
