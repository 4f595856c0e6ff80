"""Exports BERT, ViT, DETR and GPT-2, with their trained weights, into $SCULL_TEST_MODELS.

Run it with the `exporters` environment's Python. A model that is already there is kept. BERT and
GPT-2 go through PyTorch's tracing exporter and the other two through `torch.export`, since each
spells attention and shape arithmetic in its own way. The two `-fused` models are what ONNX
Runtime's optimisers make of MiniLM and of the Piper voice, which must have been fetched. The
`-4bit` ones are what its quantiser makes.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

from tools.harness.cache import models_folder, staged

Tensors = tuple[torch.Tensor, ...]
Example = dict[str, tuple[torch.Tensor, dict[int, str]]]

REVISIONS = {
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}


class Positional(torch.nn.Module):  # type: ignore[misc]
    """A network with plain tensors as its inputs and outputs."""

    def __init__(self, network: torch.nn.Module, call: Callable[..., Tensors]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return self.call(self.network, *inputs)


def trained(kind: Any, repository: str) -> torch.nn.Module:
    return kind.from_pretrained(repository, revision=REVISIONS[repository]).eval()


def write(
    module: Positional, example: Example, outputs: list[str], path: Path, traced: bool
) -> None:
    """`example` holds each input, and the names of its open axes."""
    options: dict[str, Any]
    if traced:
        options = {"dynamic_axes": {name: axes for name, (_, axes) in example.items()}}
    else:
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in example.values()]
        options = {"dynamic_shapes": (tuple(shapes),)}
    torch.onnx.export(
        module.eval(),
        tuple(tensor for tensor, _ in example.values()),
        path,
        input_names=list(example),
        output_names=outputs,
        dynamo=not traced,
        opset_version=17 if traced else 20,
        external_data=False,
        verbose=False,
        **options,
    )


def tokens(length: int) -> torch.Tensor:
    return torch.ones(2, length, dtype=torch.int64)


def padded_mask(length: int) -> torch.Tensor:
    """With no padding in the example, the trace would leave the mask out."""
    return tokens(length).triu()


def bert(path: Path) -> None:
    def call(network: Any, ids: Any, mask: Any, types: Any) -> Tensors:
        result = network(input_ids=ids, attention_mask=mask, token_type_ids=types)
        return result.last_hidden_state, result.pooler_output

    axes = {0: "batch", 1: "length"}
    example = {
        "input_ids": (tokens(7), axes),
        "attention_mask": (padded_mask(7), axes),
        "token_type_ids": (tokens(7), axes),
    }
    module = Positional(trained(transformers.BertModel, "google-bert/bert-base-uncased"), call)
    write(module, example, ["last_hidden_state", "pooler_output"], path, traced=True)


def vit(path: Path) -> None:
    network = trained(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    module = Positional(network, lambda network, pixels: (network(pixels).logits,))
    example = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    write(module, example, ["logits"], path, traced=False)


def detr(path: Path) -> None:
    def call(network: Any, pixels: Any, mask: Any) -> Tensors:
        result = network(pixel_values=pixels, pixel_mask=mask)
        return result.logits, result.pred_boxes

    mask = torch.ones(2, 160, 224, dtype=torch.int64)
    example = {
        "pixel_values": (torch.zeros(2, 3, 160, 224), {0: "batch", 2: "height", 3: "width"}),
        "pixel_mask": (mask, {0: "batch", 1: "height", 2: "width"}),
    }
    network = trained(transformers.DetrForObjectDetection, "facebook/detr-resnet-50")
    write(Positional(network, call), example, ["logits", "pred_boxes"], path, traced=False)


def gpt2(path: Path) -> None:
    def call(network: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Tensors:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = network(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        layers = result.past_key_values.layers
        return result.logits, *(part for layer in layers for part in (layer.keys, layer.values))

    network = trained(transformers.GPT2LMHeadModel, "openai-community/gpt2")
    parts = [f"{layer}.{kind}" for layer in range(12) for kind in ("key", "value")]
    example = {
        "input_ids": (tokens(3), {0: "batch", 1: "length"}),
        "attention_mask": (padded_mask(8), {0: "batch", 1: "total"}),
        "position_ids": (tokens(3), {0: "batch", 1: "length"}),
    }
    for part in parts:
        example[f"past_key_values.{part}"] = (torch.zeros(2, 12, 5, 64), {0: "batch", 2: "past"})
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    write(Positional(network, call), example, outputs, path, traced=True)


def expect_operators(path: Path, names: str) -> None:
    if missing := set(names.split()) - {node.op_type for node in onnx.load(path).graph.node}:
        raise SystemExit(f"error: the optimiser wrote no {', '.join(sorted(missing))}")


def fused_minilm(path: Path) -> None:
    source = models_folder() / "minilm-onnx" / "model.onnx"
    path.write_bytes(optimize_model(str(source), "bert", opt_level=1).model.SerializeToString())
    expect_operators(path, "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization")


def fused_piper(path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(models_folder() / "piper-onnx" / "model.onnx", options)
    expect_operators(path, "FusedConv FusedMatMul Gelu")


def in_four_bits(name: str, path: Path) -> None:
    """The quantiser takes only `MatMul`, so GPT-2's `Gemm`s are first split."""
    model = onnx.load(exported(name))
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Gemm":
            product = f"{node.output[0]}.product"
            nodes += [onnx.helper.make_node("MatMul", node.input[:2], [product], product)]
            nodes += [onnx.helper.make_node("Add", [product, node.input[2]], node.output)]
        else:
            nodes += [node]
    model.graph.CopyFrom(onnx.GraphProto(node=nodes, **fields(model.graph)))
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=name == "gpt2")
    quantiser.process()
    path.write_bytes(quantiser.model.model.SerializeToString())
    expect_operators(path, "MatMulNBits")


def fields(graph: onnx.GraphProto) -> dict[str, Any]:
    return {field.name: value for field, value in graph.ListFields() if field.name != "node"}


def exported(name: str) -> Path:
    path = models_folder() / f"{name}-onnx" / "model.onnx"
    if not path.exists():
        with torch.no_grad(), staged(path) as unfinished:
            EXPORTS[name](unfinished)
    return path


EXPORTS: dict[str, Callable[[Path], None]] = {
    "bert-base": bert,
    "vit": vit,
    "detr": detr,
    "gpt2": gpt2,
    "minilm-fused": fused_minilm,
    "piper-fused": fused_piper,
    "minilm-4bit": partial(in_four_bits, "minilm"),
    "gpt2-4bit": partial(in_four_bits, "gpt2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    for name in parser.parse_args().models:
        print(exported(name))


if __name__ == "__main__":
    main()
