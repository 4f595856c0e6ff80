"""PP-StructureV3's and PaddleDetection's networks, and files that Paddle's optimiser saved."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tools.harness.cases import PHOTOS, Lines, Pictures
from tools.harness.catalogue import Task
from tools.harness.coverage import Model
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


def published(name: str, writer: str, case: Pictures, others: str = "") -> Model:
    graph = f"published/{name}/inference.{'json' if writer == PIR_WRITER else 'pdmodel'}"
    cases = {"photos": partial(pictures, case, others)}
    return Model(name, (graph,), cases, make=export, environment=writer)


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
    published("solov2", LEGACY_WRITER, Pictures(PHOTOS[:1], 128, 160), "im_shape scale_factor"),
    published("ppyoloe_r", LEGACY_WRITER, Pictures(PHOTOS[:2], 128, 192), "scale_factor"),
    published("segmenter", LEGACY_WRITER, Pictures(PHOTOS[:2], 64, 96)),
    optimised("ppocrv4-rec", LEGACY_WRITER, "pdmodel"),
    optimised("ppocrv4-rec-pir", PIR_WRITER, "json"),
)
