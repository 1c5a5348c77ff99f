"""Fixtures for the tests that drive the built programs."""

import os
from pathlib import Path

import pytest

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
def tiny() -> Path:
    """The small V4.1 checkpoint, with its expected outputs under golden/."""
    return ROOT / "tests" / "data" / "tiny"


@pytest.fixture(scope="session")
def shared() -> Path:
    """Test data that belongs to others, in $FINBACK_SHARED or beside the repository."""
    folder = Path(os.environ.get("FINBACK_SHARED", ROOT.parent / "shared"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
