"""Serves a model with Ray Serve, one model in each replica.

POST one item, without the batch axis, as a .npy file. Requests that arrive together and have the
same shape run as one batch.
"""

import argparse
import asyncio
import io
from collections import defaultdict
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import scull

MAX_BATCH = 16
# An HTTP status and a JSON body.
Answer = tuple[int, dict[str, Any]]


class Service:
    def __init__(self, path: str, device: str, threads: int) -> None:
        # Ray shows a replica only its own GPU, so "gpu" is the right one.
        self.model = scull.Model(path, device, threads=threads)
        self.input, self.output = self.model.inputs[0].name, self.model.outputs[0].name

    def run_alike(self, items: list[NDArray[Any]]) -> list[Answer]:
        try:
            results = self.model.run({self.input: np.stack(items)})[self.output]
        except scull.Error as error:
            return [(400 if error.kind == "input" else 500, {"error": str(error)})] * len(items)
        return [(200, {"result": row.tolist(), "batch_size": len(items)}) for row in results]

    @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=0.01)  # type: ignore[untyped-decorator]
    async def run(self, items: list[NDArray[Any]]) -> list[Answer]:
        # Padding to one shape would change the results, and one bad item must not fail the rest.
        groups = defaultdict(list)
        for index, item in enumerate(items):
            groups[item.shape, item.dtype].append(index)
        answers: dict[int, Answer] = {}
        for group in groups.values():
            # The run releases the GIL, so the next batch gathers meanwhile.
            results = await asyncio.to_thread(self.run_alike, [items[index] for index in group])
            answers.update(zip(group, results, strict=True))
        return [answers[index] for index in range(len(items))]

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            item = np.lib.format.read_array(io.BytesIO(await request.body()))
        except (MemoryError, ValueError) as error:
            return JSONResponse({"error": f"not a .npy file: {error}"}, 400)
        status, body = await self.run(item)
        return JSONResponse(body, status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a path that every node can read, or hf://OWNER/REPO/PATH")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="CPUs for each replica")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    # Joins the cluster in RAY_ADDRESS, or starts a local one.
    ray.init(include_dashboard=False)
    serve.start(http_options={"host": options.host, "port": options.port})
    deployment = serve.deployment(
        Service,
        num_replicas=options.replicas,
        max_ongoing_requests=2 * MAX_BATCH,
        ray_actor_options={"num_cpus": options.threads, "num_gpus": int(options.device == "gpu")},
    )
    serve.run(deployment.bind(options.model, options.device, options.threads), blocking=True)


if __name__ == "__main__":
    main()
