"""Fixtures for the tests that drive the built programs."""

import json
import os
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from grammar_probe import Library, Vocabulary
from real_vocabulary import write_real_vocabulary
from serving import Server

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def root() -> Path:
    """The repository."""
    return ROOT


@pytest.fixture(scope="session")
def build() -> Path:
    """The build folder: $FINBACK_BUILD, or build/."""
    return ROOT / os.environ.get("FINBACK_BUILD", "build")


@pytest.fixture(scope="session")
def finback(build: Path) -> Path:
    """The program."""
    program = build / "finback"
    if not program.is_file():
        pytest.fail(f"{program} is not built; `./run test` builds it")
    return program


@pytest.fixture(scope="session")
def sanitized(build: Path) -> bool:
    return "FINBACK_SANITIZE:STRING=\n" not in (build / "CMakeCache.txt").read_text()


@pytest.fixture(scope="session")
def caps(sanitized: bool) -> Callable[..., Callable[[], None]]:
    """Makes a `preexec_fn` that caps memory and CPU time, unless a sanitizer needs both."""

    def cap(mebibytes: int = 1024, cpu_seconds: int = 20) -> Callable[[], None]:
        def apply() -> None:
            if not sanitized:
                resource.setrlimit(resource.RLIMIT_DATA, (mebibytes << 20, mebibytes << 20))
                resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))

        return apply

    return cap


@pytest.fixture(scope="session")
def tiny() -> Path:
    """The small V4.1 checkpoint, with its expected outputs under golden/."""
    return ROOT / "tests" / "data" / "tiny"


@pytest.fixture(scope="session")
def release_config() -> str:
    """The release's config.json: the benchmark's, with what that leaves out."""
    config = json.loads((ROOT / "bench" / "rank8" / "config.json").read_text())
    config["text_config"] |= {"n_routed_experts": 384, "dspark_n_routed_experts": 128}
    config["text_config"] |= {"engram_vocab_size": 16_000_000}
    config["text_config"] |= {"engram_num_embeddings": [384_006_168, 384_016_682]}
    return json.dumps(config)


@pytest.fixture(scope="session")
def shared() -> Path:
    """Test data that belongs to others, in $FINBACK_SHARED or beside the repository."""
    folder = Path(os.environ.get("FINBACK_SHARED", ROOT.parent / "shared"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def real_vocabulary(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with V4.1's tokenizer.json."""
    return write_real_vocabulary(tmp_path_factory.mktemp("real_vocabulary"))


@pytest.fixture(scope="session")
def smollm2_text() -> Path:
    """A folder with SmolLM2's tokenizer and chat template, from the hub."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(name, allow_patterns=["tokenizer*.json", "config.json"]))


@pytest.fixture(scope="session")
def grammars(build: Path) -> Library:
    """The grammar engine."""
    return Library(build)


@pytest.fixture(scope="session")
def small_index(grammars: Library, tiny: Path) -> Vocabulary:
    return Vocabulary(grammars, tiny)


@pytest.fixture(scope="session")
def real_index(grammars: Library, real_vocabulary: Path) -> Vocabulary:
    return Vocabulary(grammars, real_vocabulary)


@pytest.fixture(scope="session")
def serve(finback: Path, tiny: Path) -> Callable[..., Server]:
    """Starts a small server with these flags, on one thread: each more takes 32 MB of a cap."""

    def start(*flags: object, model: Path | str = tiny, **popen: object) -> Server:
        small = ["--device=cpu", "--threads=1", "--max-model-len=8192"]
        return Server(finback, model, *small, "--kv-cache-memory-bytes=200MB", *flags, **popen)

    return start


@pytest.fixture(scope="session")
def server(serve: Callable[..., Server]) -> Iterator[Server]:
    """The tiny checkpoint, served as "tiny" and as "alias"."""
    with serve("--served-model-name", "tiny", "alias") as running:
        yield running
