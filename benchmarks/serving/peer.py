"""FastAPI over ONNX Runtime, with the same binary tensors. It takes a model's file and a port."""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

app = FastAPI()


async def infer(request: Request) -> Any:
    body, inputs = await request.body(), {}
    start = int(request.headers["Inference-Header-Content-Length"])
    for own in json.loads(body[:start])["inputs"]:
        end = start + own["parameters"]["binary_data_size"]
        inputs[own["name"]] = np.frombuffer(body[start:end], np.int64).reshape(own["shape"])
        start = end
    outputs = await run_in_threadpool(app.state.session.run, None, inputs)
    return Response(b"".join(own.tobytes() for own in outputs))


if __name__ == "__main__":
    app.state.session = onnxruntime.InferenceSession(sys.argv[1])
    app.post("/v2/models/m/infer")(infer)
    uvicorn.run(app, port=int(sys.argv[2]), log_level="error")
