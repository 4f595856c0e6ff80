"""The crates' manifests agree with the table in ARCHITECTURE.md."""

import re
import tomllib

import pytest

from harness.cache import REPOSITORY

ROW = re.compile(r"^\| `(scull[\w-]*)` \|.*\|(.*)\|$", re.MULTILINE)
TABLE = dict(ROW.findall((REPOSITORY / "ARCHITECTURE.md").read_text()))
PUBLIC = {"scull", "scull-cli", "scull-python", "scull-capi"}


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
