"""The built wheel, and installs from a git URL."""

import json
import os
import shutil
import venv
import zipfile

import pytest

from tools.harness.cache import REPOSITORY

TARGET = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
# Kept between runs, so that only Scull's own crates are compiled again.
BUILDS = {"CARGO_TARGET_DIR": TARGET / "installs"}
CLASSIFY = """
import sys, numpy, scull
(y,) = scull.Model(sys.argv[1]).run({"x": numpy.zeros((1, 3, 48, 192), "f4")}).values()
print(y.shape, round(float(y.sum()), 4))
"""


@pytest.fixture
def wheel():
    built = list(TARGET.glob("wheel/dist/*.whl"))
    if not built:
        pytest.skip("needs the wheel: run scripts/build-wheel")
    return built[0]


@pytest.fixture
def install(run, tmp_path, classifier):
    """Installs into a new environment, checks the package and the command, and gives its folder."""

    def into_environment(requirement):
        folder = tmp_path / "environment"
        venv.create(folder, with_pip=True, symlinks=True)
        run(folder / "bin/python", "-m", "pip", "install", requirement, **BUILDS)
        assert run(folder / "bin/python", "-c", CLASSIFY, classifier) == "(1, 2) 1.0\n"
        run(folder / "bin/scull", "check", classifier, "--shape", "x=1x3x48x192")
        return folder

    return into_environment


def test_the_wheel_is_small_portable_and_typed(wheel):
    assert wheel.stat().st_size < 15e6
    assert "-cp39-abi3-manylinux_2_28_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"scull/py.typed", "scull/_native.pyi", "scull/_native.abi3.so"} <= set(names)
    assert all(name.startswith(("scull/", "scull_infer-")) for name in names)


def test_the_gpu_extra_is_found_with_no_variable_set(install, wheel, run):
    folder = install(f"{wheel}[gpu]")
    report = json.loads(run("env", "-i", folder / "bin/scull", "devices", "--json"))
    in_extra = {"nvrtc", "cublaslt", "cudnn"}
    libraries = [library for library in report["libraries"] if library["component"] in in_extra]
    assert len(libraries) == 3
    for library in libraries:
        (used,) = (attempt for attempt in library["tried"] if attempt["problem"] is None)
        assert used["path"].startswith(str(folder))


def test_pip_installs_from_a_git_url(install):
    install(f"git+{REPOSITORY.as_uri()}")


def test_cargo_installs_from_a_git_url(run, tmp_path, classifier):
    source = ["--git", REPOSITORY.as_uri(), "scull-cli"]
    # Cargo would take the crates of an earlier commit for fresh.
    builds = TARGET / "cargo-installs"
    for fingerprint in builds.glob("release/.fingerprint/scull*"):
        shutil.rmtree(fingerprint)
    run("cargo", "install", "--locked", "--root", tmp_path, *source, CARGO_TARGET_DIR=builds)
    run(tmp_path / "bin/scull", "check", classifier, "--shape", "x=1x3x48x192")
