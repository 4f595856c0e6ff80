"""Runs a model on every item of an array with Ray Data, one model in each worker."""

import argparse
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import scull

Batch = dict[str, NDArray[Any]]


class Worker:
    def __init__(self, path: str, device: str, threads: int) -> None:
        # Ray shows a worker only its own GPU, so "gpu" is the right one.
        self.model = scull.Model(path, device, threads=threads)
        self.input, self.output = self.model.inputs[0].name, self.model.outputs[0].name

    def __call__(self, batch: Batch) -> Batch:
        return {"result": self.model.run({self.input: batch["data"]})[self.output]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a path that every node can read, or hf://OWNER/REPO/PATH")
    parser.add_argument("items", help="a .npy file whose first axis counts the items")
    parser.add_argument("results", help="the .npy file to write")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="CPUs for each worker")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()

    # Joins the cluster in RAY_ADDRESS, or starts a local one.
    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    items, size = np.load(options.items), options.batch_size
    blocks = [items[start : start + size] for start in range(0, len(items), size)]
    results = ray.data.from_numpy(blocks).map_batches(
        Worker,
        fn_constructor_args=(options.model, options.device, options.threads),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=size,
        num_cpus=options.threads,
        num_gpus=int(options.device == "gpu"),
    )
    np.save(options.results, np.concatenate([part["result"] for part in results.iter_batches()]))


if __name__ == "__main__":
    main()
