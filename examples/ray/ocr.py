"""Reads a folder of pictures and PDFs with Ray Data, one reader in each worker."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

import scull

FIELDS = ("input_path", "page_index", "rec_texts", "rec_scores", "rec_polys")
ENDINGS = {".bmp", ".jpeg", ".jpg", ".pdf", ".png", ".tif", ".tiff", ".webp"}


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.reader = scull.ocr.Reader(**settings)

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, list[str]]]:
        # With a whole batch in one call, its pages overlap.
        errors: list[scull.Error] = []
        pages = self.reader.pages(list(batch["item"]), on_error=errors.append)
        records = [json.dumps({name: getattr(page, name) for name in FIELDS}) for page in pages]
        yield {
            "record": records + [""] * len(errors),
            "error": [""] * len(records) + [str(error) for error in errors],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="which every node can read")
    parser.add_argument("results", type=Path, help="the JSON Lines file to write")
    parser.add_argument("--det", default=argparse.SUPPRESS, help="as for `scull ocr`")
    parser.add_argument("--rec", default=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--threads", type=int, default=1, help="CPUs for each worker")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64, help="files")
    options = parser.parse_args()
    known = ("det", "rec", "device", "precision", "threads")
    settings = {name: value for name, value in vars(options).items() if name in known}
    found = sorted(options.folder.absolute().rglob("[!.]*"))
    files = [str(path) for path in found if path.suffix.lower() in ENDINGS and path.is_file()]
    if not files:
        sys.exit(f"error: {options.folder} holds no pictures or PDFs")

    # Joins the cluster in RAY_ADDRESS, or starts a local one.
    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    size = max(1, min(options.batch_size, len(files) // options.workers))
    rows = ray.data.from_items(files, override_num_blocks=len(files) // size).map_batches(
        Worker,
        fn_constructor_args=(settings,),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=None,
        num_cpus=options.threads,
        num_gpus=int(options.device == "gpu"),
    )
    has_failed = False
    with options.results.open("w") as results:
        for row in rows.iter_rows():
            has_failed |= bool(row["error"])
            print(row["error"] or row["record"], file=sys.stderr if row["error"] else results)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
