"""Networks of PP-StructureV3, PaddleDetection and PaddleSeg, with seeded weights.

They are narrower and shallower than the published ones, and have the same operators. PaddleX
decodes in Python, so the loops that an export holds are written here, around its layers.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static import convert_to_static
from paddle.nn import functional
from paddle.static import InputSpec

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

Value = Any
Network = tuple[Any, Callable[..., Value], list[InputSpec]]
VISION = {
    "hidden_size": 48,
    "mlp_dim": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "global_attn_indexes": [1],
    "image_size": 160,
    "window_size": 4,
    "output_channels": 32,
}
STEPS = 12


def pairs(*names: str) -> list[InputSpec]:
    return [InputSpec([None, 2], "float32", name) for name in names]


def slanext() -> Network:
    from paddlex.inference.models.table_structure_recognition.modeling import slanext as module

    sizes = {"post_conv_in_channels": 32, "post_conv_out_channels": 40, "hidden_size": 40}
    network = module.SLANeXt(module.SLANeXtConfig(vision_config=VISION, **sizes))

    def decode(image: Value) -> Value:
        features, head, count = network.backbone(image), network.head, paddle.shape(image)[0]
        state, token = paddle.zeros([count, 40]), paddle.zeros([count], "int64")
        scores, step = paddle.zeros([count, STEPS, 50]), paddle.zeros([], "int64")
        while step < STEPS:
            state, _ = head.structure_attention_cell(state, features, functional.one_hot(token, 50))
            logits = head.structure_generator(state)
            scores[:, step] = logits
            token, step = logits.argmax(1), step + 1
            if (token == 49).all():
                break
        return functional.softmax(scores[:, :step])

    return network, convert_to_static(decode), [InputSpec([2, 3, 160, 160], "float32", "image")]


def formulanet() -> Network:
    from paddlex.inference.models.formula_recognition.modeling import pp_formulanet as module

    vision = VISION | {f"post_conv_{end}_channels": 32 for end in ("in", "mid", "out")}
    text = {"vocab_size": 300, "d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 96}
    text |= {"decoder_attention_heads": 4, "max_position_embeddings": STEPS}
    network = module.PPFormulaNet(module.PPFormulaNetConfig(vision_config=vision, text_config=text))

    def decode(image: Value) -> Value:
        features, decoder = network.model.encoder(image), network.model.decoder
        count, step = paddle.shape(image)[0], paddle.zeros([], "int64")
        tokens, scores = paddle.full([count, 1], 2, "int64"), paddle.zeros([count, 300])
        # The cache starts with a row of zeros, since Paddle cannot join an empty tensor in a loop.
        caches = [paddle.zeros([count, 4, 1, 16]) for _ in range(4)]
        while step < STEPS:
            x = decoder.embed_tokens(tokens[:, -1:]) + decoder.embed_positions.weight[step + 2]
            x, grown = decoder.layernorm_embedding(x), []
            for index, layer in enumerate(decoder.layers):
                cache = {"self_k": caches[2 * index], "self_v": caches[2 * index + 1]}
                x = layer(x, encoder_hidden_states=features, cache=cache)
                grown += [cache["self_k"], cache["self_v"]]
            caches, scores = grown, network.lm_head(decoder.layer_norm(x))[:, 0]
            tokens, step = paddle.concat([tokens, scores.argmax(-1, keepdim=True)], 1), step + 1
            if (tokens[:, -1] == 2).all():
                break
        return tokens, scores

    return network, convert_to_static(decode), [InputSpec([2, 3, 160, 160], "float32", "image")]


def layout() -> Network:
    from paddlex.inference.models.object_detection.modeling import pp_doclayout_v2 as module

    # It leaves the last axis out of one transpose, which Paddle Inference does not take.
    transpose = paddle.pir.Value.transpose
    paddle.pir.Value.transpose = lambda x, perm: transpose(x, [*perm, *range(len(perm), x.ndim)])
    order = {"num_hidden_layers": 1, "intermediate_size": 64, "num_classes": 25}
    classes = {"class_thresholds": [0.5] * 25, "class_order": list(range(25))}
    # It sorts a mask, and Paddle keeps ties in order only among 16 items or fewer.
    sizes = {"decoder_layers": 2, "num_queries": 16, "reading_order_config": order}
    network = module.PPDocLayoutV2(module.PPDocLayoutV2Config(**classes, **sizes))
    # Its division in place is lost in a static graph. The published model has constant anchors too.
    sides = [(side, side) for side in (32, 16, 8)]
    anchors = [part.numpy() for part in network.model.generate_anchors(sides)]
    network.model.generate_anchors = lambda *_, **__: [*map(paddle.assign, anchors)]
    inputs = [InputSpec([1, 3, 256, 256], "float32", "image"), *pairs("im_shape", "scale_factor")]

    def detect(image: Value, size: Value, scale: Value) -> Value:
        return network([size, image, scale])

    return network, detect, inputs


def detector(network: Any, *names: str) -> Network:
    def detect(image: Value, scale: Value, size: Value = None) -> Value:
        outputs = network({"image": image, "im_shape": size, "scale_factor": scale})
        return [value for value in outputs.values() if value is not None]

    return network, detect, [InputSpec([None, 3, None, None], "float32", "image"), *pairs(*names)]


def solov2() -> Network:
    from ppdet import modeling

    # Its head was written for a Paddle in which an element of a vector was a vector.
    subscript = paddle.static.Variable.__getitem__
    paddle.static.Variable.__getitem__ = lambda x, index: paddle.atleast_1d(subscript(x, index))
    backbone = modeling.ResNet(depth=18, return_idx=[0, 1, 2, 3])
    neck = modeling.FPN([64, 128, 256, 512], 32, [1 / 4, 1 / 8, 1 / 16, 1 / 32])
    suppression = modeling.MaskMatrixNMS(update_threshold=0.0, pre_nms_top_n=50, post_nms_top_n=5)
    sizes = {"seg_feat_channels": 32, "stacked_convs": 1, "kernel_out_channels": 32}
    head = modeling.SOLOv2Head(3, 32, **sizes, score_threshold=0.0, mask_nms=suppression)
    masks = modeling.heads.solov2_head.SOLOv2MaskHead(32, 32, 32)
    return detector(modeling.SOLOv2(backbone, head, masks, neck), "scale_factor", "im_shape")


def ppyoloe_r() -> Network:
    from ppdet import modeling

    scale = {"width_mult": 0.25, "depth_mult": 0.33, "use_alpha": True}
    backbone = modeling.CSPResNet(return_idx=[1, 2, 3], use_large_stem=True, **scale)
    neck = modeling.CustomCSPPAN([64, 128, 256], [768, 384, 192], act="swish", spp=True, **scale)
    suppression = modeling.MultiClassNMS(0.05, 200, 30, nms_threshold=0.1, normalized=False)
    head = modeling.PPYOLOERHead([192, 96, 48], 3, nms=suppression)
    return detector(modeling.YOLOv3(backbone, neck, head, post_process=None), "scale_factor")


def segmenter() -> Network:
    from paddleseg.models import BiSeNetV2

    network = BiSeNetV2(5)

    def segment(image: Value) -> Value:
        return network(image)[0]

    return network, segment, [InputSpec([None, 3, None, None], "float32", "image")]


_ALL = slanext, formulanet, layout, solov2, ppyoloe_r, segmenter
NETWORKS = {own.__name__: own for own in _ALL}


def seed(network: Any, gain: float) -> None:
    """Heads start at zero for training, and would give every picture the same result."""
    random = np.random.default_rng(0)
    for name, weight in network.state_dict().items():
        if weight.dtype != paddle.float32 or "proj_conv" in name:
            continue
        shape, values = weight.shape, weight.numpy()
        if len(shape) > 1:
            depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
            values = random.standard_normal(shape) * np.sqrt(gain / depth)
        elif "bias" in name:
            values = random.uniform(-0.1, 0.1, shape)
        weight.set_value(values.astype("float32"))


class Exported(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, network: Any, call: Callable[..., Value]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, inputs: list[Value]) -> Value:
        return self.call(*inputs)


def export(name: str, folder: Path) -> None:
    network, call, inputs = NETWORKS[name]()
    seed(network, {"ppyoloe_r": 2.2, "layout": 1.8, "segmenter": 2}.get(name, 1))
    whole = Exported(network, call)
    whole.eval()
    static = paddle.jit.to_static(whole, input_spec=[inputs], full_graph=True)
    paddle.jit.save(static, str(folder / "inference"))
