"""Where fetched and generated files live, and how they are written. Standard library only."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def cache_root() -> Path:
    return Path.home() / ".cache" / "scull"


def environment_folder(name: str) -> Path:
    return cache_root() / "environments" / name


def models_folder() -> Path:
    return Path(os.environ.get("SCULL_TEST_MODELS") or cache_root() / "test-models")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `destination` only if the block succeeds."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".partial-") as folder:
        partial = Path(folder) / destination.name
        yield partial
        partial.replace(destination)
