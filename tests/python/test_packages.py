"""What is installed: by CMake, by the .deb and by the wheel. Each runs outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile

import pytest

ASK = ["--device=cpu", "--temperature=0", "--max-tokens=8", "--raw", "Hello"]

needs_dpkg = pytest.mark.skipif(not shutil.which("dpkg"), reason="this is not Debian or its kin")


@pytest.fixture
def run(tmp_path):
    def run(*words, **variables):
        env = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr
        return done.stdout

    return run


@pytest.fixture
def answer(run, finback, tiny):
    return run(finback, "generate", "-m", tiny, *ASK)


def test_programs_build_against_the_installed_library(run, root, build, tiny, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    (library,) = tmp_path.glob("prefix/**/libfinback.so")
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    header = (tmp_path / "prefix/include/finback.h").read_text()
    assert sorted(exported) == sorted(re.findall(r"^\w[\w *]*\b(fb_\w+)\(", header, re.MULTILINE))

    shutil.copy(root / "examples/generate.c", tmp_path)
    flags = run(
        "pkg-config", "--cflags", "--libs", "finback", PKG_CONFIG_PATH=library.parent / "pkgconfig"
    )
    run("cc", "generate.c", *flags.split(), "-o", "by_flags")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        "project(user C)\n"
        "find_package(finback REQUIRED)\n"
        "add_executable(by_cmake generate.c)\n"
        "target_link_libraries(by_cmake finback::finback)\n"
    )
    run("cmake", "-B", "made", "-G", "Ninja", CMAKE_PREFIX_PATH=tmp_path / "prefix")
    run("cmake", "--build", "made")
    by_flags = run("./by_flags", tiny, "Hello", LD_LIBRARY_PATH=library.parent)
    assert by_flags.strip()
    assert run("made/by_cmake", tiny, "Hello") == by_flags


@needs_dpkg
def test_the_deb(run, build, tiny, tmp_path, answer):
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", tmp_path)
    (deb,) = tmp_path.glob("finback_*.deb")
    depends = re.findall(r"(?:^|, )([\w.+-]+)", run("dpkg-deb", "--field", deb, "Depends"))
    assert {"ca-certificates", "libc6", "libjansson4"} <= set(depends)
    run("dpkg-deb", "--extract", deb, "files")
    assert run("files/usr/bin/finback", "generate", "-m", tiny, *ASK) == answer


@needs_dpkg
def test_the_wheel(run, root, build, tiny, tmp_path, answer):
    folder = build / "packages"
    shutil.rmtree(folder / "dist", ignore_errors=True)
    run(root / "packaging/wheel", "-DFINBACK_CUDA=OFF", FINBACK_BUILD=folder)
    (wheel,) = folder.glob("dist/finback-*-py3-none-manylinux*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "finback/py.typed" in names
    assert any("/licenses/bundled/libcurl" in name for name in names)
    assert not any("libmpi" in name for name in names)

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel)
    site = tmp_path / "site"
    for binary in "finback", "libfinback_python.so":
        found = re.findall(r"(\S+?)\.so\S* => (.*)", run("ldd", site / "finback" / binary))
        outside = {name for name, path in found if not path.startswith(str(site))}
        assert outside <= {"libc", "libm", "libz", "libresolv", "libgcc_s", "libstdc++"}
        dynamic = run("readelf", "--dynamic", site / "finback" / binary)
        assert "$ORIGIN/../nvidia/nccl/lib" in dynamic  # Where the nccl extra puts its library.
    assert run("site/bin/finback", "generate", "-m", tiny, *ASK, PYTHONPATH=site) == answer

    code = f"""if True:
        import json, finback
        params = finback.SamplingParams(temperature=0, max_tokens=8)
        (output,) = finback.LLM({str(tiny)!r}, device="cpu").generate("Hello", params)
        print(json.dumps([finback.__version__, output.outputs[0].text]))"""
    version, text = json.loads(run(sys.executable, "-c", code, PYTHONPATH=site))
    assert (wheel.name.split("-")[1], text + "\n") == (version, answer)


@needs_dpkg
def test_without_root_run_lists_what_is_missing(root):
    script = "source ./run; sudo() { false; }; install_packages bash no-such-package"
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:  # One that any user can reach.
        os.chmod(folder, 0o755)
        shutil.copy(root / "run", folder)
        done = subprocess.run(["bash", "-c", script], user=user, cwd=folder, capture_output=True)
    assert done.returncode == 1
    assert b"As root, run: apt-get install no-such-package\n" in done.stdout
