"""PP-StructureV3's and PaddleDetection's networks, and files that Paddle's optimiser saved."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tools.harness import agreement
from tools.harness.cases import PHOTOS, Lines, Pictures
from tools.harness.catalogue import Task
from tools.harness.coverage import Judge, Model, Outputs, outputs_fault
from tools.harness.exporting import LEGACY_WRITER, PIR_WRITER, packages_of, run_paddle
from tools.harness.inputs import case_inputs, task_cases
from tools.harness.peers import Inputs


def pictures(case: Pictures, others: str, models: Path) -> Inputs:
    pairs = {"im_shape": (case.height, case.width), "scale_factor": (1.0, 1.0)}
    image = case_inputs(Task.CLASSIFICATION, case, models)["x"]
    rows = {name: np.array([pairs[name]] * len(image), np.float32) for name in others.split()}
    return {"image": image, **rows}


def export(models: Path, wanted: Sequence[Model]) -> None:
    for model in wanted:
        job = (model.name, (models / model.graphs[0]).parent)
        run_paddle(model.environment, "published", [job], packages_of("clients"))


def same_masks(actual: Outputs, expected: Outputs, precision: str) -> str | None:
    """The masks are thresholded, so in f16 each is judged as a text detector's is."""
    if precision == "f32" or agreement.form_fault(actual[0], expected[0]):
        return outputs_fault(actual, expected, precision)
    overlap = min(map(agreement.mask_overlap, actual[0], expected[0]))
    fault = outputs_fault(actual[1:], expected[1:], precision)
    return fault if overlap >= agreement.MIN_OVERLAP else f"a mask overlaps by {overlap:.4f}"


def same_boxes(actual: Outputs, expected: Outputs, precision: str) -> str | None:
    """In f16, boxes whose scores are nearly equal may change places. All must still be there."""
    if precision == "f32" or agreement.form_fault(actual[0], expected[0]):
        return outputs_fault(actual, expected, precision)
    ours = actual[0][np.abs(expected[0][:, None] - actual[0]).max(-1).argmin(-1)]
    if len(np.unique(ours, axis=0)) < len(ours):
        return "a box is missing"
    parts = [
        [boxes[:, 0].astype(np.int64), boxes[:, 1], boxes[:, 2:]] for boxes in (ours, expected[0])
    ]
    return outputs_fault([*parts[0], *actual[1:]], [*parts[1], *expected[1:]], precision)


def published(
    name: str, writer: str, case: Pictures, others: str = "", judge: Judge = outputs_fault
) -> Model:
    graph = f"published/{name}/inference.{'json' if writer == PIR_WRITER else 'pdmodel'}"
    cases = {"photos": partial(pictures, case, others)}
    return Model(name, (graph,), cases, make=export, environment=writer, judge=judge)


def optimise(models: Path, wanted: Sequence[Model]) -> None:
    for model in wanted:
        saved = models / model.graphs[0]
        original = models / saved.parent.name / f"inference{saved.suffix}"
        run_paddle(model.environment, "optimise", [(str(original), saved.parent)])


def optimised(folder: str, writer: str, suffix: str) -> Model:
    graphs = (f"optimised/{folder}/_optimized.{suffix}",)
    cases = task_cases(Task.RECOGNITION, Lines((1, 2), 67))
    return Model(f"{folder}-optimised", graphs, cases, make=optimise, environment=writer)


MODELS = (
    published("layout", PIR_WRITER, Pictures(("page",), 256, 256), "im_shape scale_factor"),
    published("slanext", PIR_WRITER, Pictures(("page", "text"), 160, 160)),
    published("formulanet", PIR_WRITER, Pictures(("page", "text"), 160, 160)),
    published(
        "solov2", LEGACY_WRITER, Pictures(PHOTOS[:1], 128, 160), "im_shape scale_factor", same_masks
    ),
    published(
        "ppyoloe_r", LEGACY_WRITER, Pictures(PHOTOS[:2], 128, 192), "scale_factor", same_boxes
    ),
    published("segmenter", LEGACY_WRITER, Pictures(PHOTOS[:2], 64, 96)),
    optimised("ppocrv4-rec", LEGACY_WRITER, "pdmodel"),
    optimised("ppocrv4-rec-pir", PIR_WRITER, "json"),
)
