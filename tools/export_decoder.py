"""Writes T5-small's decoder into a folder, merged with its cached form as optimum exports it."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from optimum.exporters.onnx import main_export

from tools.harness.cache import staged

REVISION = "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"

if __name__ == "__main__":
    # optimum was written when tracing was PyTorch's default.
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    with tempfile.TemporaryDirectory() as scratch, staged(Path(sys.argv[1], "model.onnx")) as path:
        task = "text2text-generation-with-past"
        main_export("google-t5/t5-small", scratch, task, revision=REVISION, do_validation=False)
        path.write_bytes(Path(scratch, "decoder_model_merged.onnx").read_bytes())
