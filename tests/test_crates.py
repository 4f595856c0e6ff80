"""The crates agree with the table in ARCHITECTURE.md, and the backends' folders with theirs."""

import re
import tomllib

import pytest

from tools.harness.cache import REPOSITORY

ROW = re.compile(r"^\| `(scull[\w-]*)` \|.*\|(.*)\|$", re.MULTILINE)
TABLE = dict(ROW.findall((REPOSITORY / "ARCHITECTURE.md").read_text()))
PUBLIC = {"scull", "scull-cli", "scull-python", "scull-capi", "scull-ocr"}


def test_every_crate_has_a_row():
    assert set(TABLE) == {path.parent.name for path in REPOSITORY.glob("crates/*/Cargo.toml")}


@pytest.mark.parametrize("crate", TABLE)
def test_a_crate_uses_what_its_row_says_and_is_public_or_marked(crate):
    folder = REPOSITORY / "crates" / crate
    manifest = tomllib.loads((folder / "Cargo.toml").read_text())
    tables = [manifest, *manifest.get("target", {}).values()]
    used = {name for table in tables for name in table.get("dependencies", {})}
    own = {name.removeprefix("scull-") for name in used if name in TABLE}
    assert own == set(TABLE[crate].replace(",", " ").split())

    source = "".join(path.read_text() for path in folder.rglob("*.rs"))
    named = {name for table in tables for name in table.get("dev-dependencies", {})} | used
    assert [name for name in named if f"{name.replace('-', '_')}::" not in source] == []

    package = manifest["package"]
    is_marked = package["description"].startswith("Internal") or package.get("publish") is False
    assert crate in PUBLIC or is_marked


def named_modules(text):
    """The top-level modules in a file's `crate::` paths."""
    for rest in re.split(r"\bcrate::", text)[1:]:
        if rest.startswith("{"):
            yield from re.findall(r"[{,]\s*(\w+)", rest.split(";")[0])
        else:
            yield re.match(r"\w*", rest)[0]


@pytest.mark.parametrize("crate", ["scull-cpu", "scull-gpu"])
def test_a_backends_folders_use_only_those_before_them(crate):
    root = REPOSITORY / "crates" / crate / "src"
    order = re.findall(r"^//! \| `(\w+)` \|", (root / "lib.rs").read_text(), re.MULTILINE)
    assert set(order) == {path.name for path in root.iterdir() if path.is_dir()} - {"tests"}
    exported = re.findall(r"^pub use (\w+)::([^;]*)", (root / "lib.rs").read_text(), re.MULTILINE)
    homes = {name: home for home, names in exported for name in re.findall(r"\b[A-Z]\w+", names)}
    upward = []
    for index, folder in enumerate(order):
        for path in (path for path in (root / folder).rglob("*.rs") if path.stem != "tests"):
            text = re.sub("//.*", "", path.read_text().split("#[cfg(test)]\nmod tests")[0])
            used = {homes.get(name, name) for name in named_modules(text)}
            upward += [f"{path} uses {name}" for name in used.intersection(order[index + 1 :])]
    assert upward == []


def test_only_the_gpu_module_names_the_gpus_types():
    root = REPOSITORY / "crates/scull/src"
    users = {path.parent.name for path in root.rglob("*.rs") if "scull_gpu::" in path.read_text()}
    assert users == {"gpu"}
