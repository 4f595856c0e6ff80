"""Whole applications, unmodified: on Paddle, on Scull beside Paddle, and on Scull alone."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.clients.compare import agree
from tools.harness.clients import client_packages
from tools.harness.exporting import packages_of
from tools.harness.ocr_folders import described_folder

OFFLINE = {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": True, "HF_HUB_OFFLINE": 1}
OFFLINE |= {"NO_ALBUMENTATIONS_UPDATE": 1}
# With PIR, Paddle 3.3 fails on a program that calls `enable_memory_optim`.
LEGACY = {"FLAGS_enable_pir_api": 0}
WORDS = "determine markers of the coins"
VERSION_2 = """
import json, sys
from paddleocr import PaddleOCR
folders = dict(zip(["det_model_dir", "rec_model_dir", "cls_model_dir"], sys.argv[2:]))
(lines,) = PaddleOCR(use_angle_cls=True, show_log=False, **folders).ocr(sys.argv[1])
print(json.dumps([[box, text] for box, (text, _) in lines]))
"""
VERSION_3 = """
import json, sys
import paddleocr
kind, picture, options = sys.argv[1:]
(page,) = getattr(paddleocr, kind)(enable_mkldnn=False, **json.loads(options)).predict(picture)
found = page.json["res"]
blocks = [[own["block_label"], own["block_content"]] for own in found.get("parsing_res_list", [])]
found = found.get("overall_ocr_res", found)
print(json.dumps([found["rec_texts"], found["rec_polys"], blocks]))
"""
NORMALISE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture
def everywhere(client_python, paddle_python, run, tmp_path):
    """Runs a program in the three ways. What `read` makes of each run must agree, and is given."""

    def compare(*arguments, read=lambda text: json.loads(text.splitlines()[-1]), first=(), **more):
        results, dropin = [], ["-m", "scull.dropin"]
        for command in [paddle_python], [paddle_python, *dropin], [client_python, *dropin]:
            path = os.pathsep.join(map(str, [*first, client_packages()]))
            variables = OFFLINE | more | {"HOME": tmp_path, "PYTHONPATH": path}
            results.append(read(run(*command, *arguments, **variables)))
        assert agree(results[1:], results[:1] * 2), results
        return results[0]

    return compare


@pytest.fixture
def checkout():
    """Neither repository's `deploy` folder is in a package."""

    def find(name):
        folder = Path(os.environ.get("SCULL_CHECKOUTS", "/absent"), name)
        if not (folder / "deploy/python/infer.py").exists():
            pytest.skip(f"needs a checkout of {name} in the folder SCULL_CHECKOUTS")
        return folder

    return find


def configured(source, folder, settings, name="inference.yml", graph="inference.pdmodel"):
    folder.mkdir()
    for file in (graph, "inference.pdiparams"):
        shutil.copy(source / file, folder)
    (folder / name).write_text(json.dumps({"Global": {"model_name": folder.name}} | settings))
    return folder


def detector_settings(side, labels, **normalise):
    resize = {"type": "Resize", "interp": 2, "keep_ratio": False, "target_size": [side, side]}
    steps = [resize, {"type": "NormalizeImage", "is_scale": True, **normalise}, {"type": "Permute"}]
    fixed = {"arch": "GFL", "min_subgraph_size": 3, "use_dynamic_shape": False}
    return fixed | {"draw_threshold": 0.5, "Preprocess": steps, "label_list": labels}


@pytest.mark.parametrize("face", ["class", "command"])
def test_paddleocr_2(everywhere, needed, tmp_path, face):
    page, first = needed("pictures/page.png"), [packages_of("paddleocr-2")]
    folders = {name: needed(f"ppocrv4-{name}") for name in ("det", "rec", "cls")}
    if face == "class":
        (tmp_path / "read.py").write_text(VERSION_2)
        lines = everywhere("read.py", page, *folders.values(), first=first)
    else:
        options = [f"--{name}_model_dir={folder}" for name, folder in folders.items()]
        command = first[0].parents[2] / "bin/paddleocr"
        texts = re.compile(r"\]\], \(['\"](.*)['\"], 0").findall
        lines = everywhere(command, f"--image_dir={page}", *options, read=texts, first=first)
    assert WORDS in str(lines)


@pytest.fixture
def text_models(needed, tmp_path):
    options = {"use_doc_orientation_classify": False, "use_doc_unwarping": False}
    for task, short in [("text_detection", "det"), ("text_recognition", "rec")]:
        name = options[f"{task}_model_name"] = f"PP-OCRv4_mobile_{short}"
        options[f"{task}_model_dir"] = described_folder(needed(f"ppocrv4-{short}"), tmp_path / name)
    name = options["textline_orientation_model_name"] = "PP-LCNet_x0_25_textline_ori"
    source = needed(f"ocr/{name}", "prepare_coverage.py paddle_ocr")
    steps = [{"ResizeImage": {"size": [160, 80]}}]
    steps += [{"NormalizeImage": NORMALISE | {"scale": 1 / 255, "order": ""}}, {"ToCHWImage": None}]
    labels = {"Topk": {"topk": 1, "label_list": ["0_degree", "180_degree"]}}
    settings = {"PreProcess": {"transform_ops": steps}, "PostProcess": labels}
    folder = configured(source, tmp_path / name, settings, graph="inference.json")
    (tmp_path / "read.py").write_text(VERSION_3)
    return options | {"textline_orientation_model_dir": str(folder)}


def test_paddleocr_3s_pipeline(everywhere, text_models, needed, tmp_path):
    Image.open(needed("pictures/page.png")).rotate(180).save(tmp_path / "turned.png")
    texts, *_ = everywhere("read.py", "PaddleOCR", "turned.png", json.dumps(text_models))
    assert WORDS in str(texts)


def test_pp_structure_v3(everywhere, text_models, needed, tmp_path):
    """Its layout network has seeded weights, so the blocks lie anywhere."""
    source = needed("published/layout", "prepare_coverage.py layout")
    labels = ["text", "paragraph_title", "abstract", "doc_title", "content"] * 5
    settings = detector_settings(256, labels, mean=[0, 0, 0], std=[1, 1, 1], norm_type="none")
    name = "PP-DocLayoutV2"
    folder = configured(
        source, tmp_path / name, settings | {"arch": "DETR"}, graph="inference.json"
    )
    options = {"layout_detection_model_name": name, "layout_detection_model_dir": str(folder)}
    for part in ("table_recognition", "formula_recognition", "region_detection"):
        options[f"use_{part}"] = False
    page, options = needed("pictures/page.png"), json.dumps(text_models | options)
    texts, _, blocks = everywhere("read.py", "PPStructureV3", page, options)
    assert WORDS in str(texts)
    assert blocks


def test_paddledetections_script(everywhere, checkout, needed, tmp_path):
    script = checkout("PaddleDetection") / "deploy/python/infer.py"
    settings = detector_settings(416, [f"class{index}" for index in range(80)], **NORMALISE)
    source = needed("picodet", "prepare_coverage.py picodet")
    folder = configured(source, tmp_path / "picodet", settings, "infer_cfg.yml")
    for file in folder.glob("inference.*"):
        file.rename(file.with_stem("model"))

    def boxes(text):
        lines = (line for line in text.splitlines() if line.startswith("class_id"))
        return [[*map(float, re.findall(r"-?[\d.]+", line))] for line in lines]

    picture = needed("pictures/coffee.png")
    # Only its lane models use this package, which does not import under NumPy 2.
    (tmp_path / "imgaug").mkdir()
    (tmp_path / "imgaug/augmenters.py").touch()
    options = [f"--model_dir={folder}", f"--image_file={picture}"]
    found = everywhere(script, *options, read=boxes, first=[tmp_path], **LEGACY)
    assert 41 in [box[0] for box in found], "COCO's cup"


def test_paddlesegs_script(everywhere, checkout, needed, tmp_path):
    repository, source = checkout("PaddleSeg"), needed("published/segmenter", "prepare_coverage.py")
    files = {"model": "inference.pdmodel", "params": "inference.pdiparams"}
    settings = {"Deploy": files | {"transforms": [{"type": "Normalize"}]}}
    folder = configured(source, tmp_path / "segmenter", settings, "deploy.yaml")
    options = [f"--config={folder}/deploy.yaml", f"--image_path={needed('pictures/chelsea.png')}"]

    def areas(_):
        classes = np.array(Image.open(tmp_path / "output/chelsea.png"))
        shutil.rmtree(tmp_path / "output")
        return np.bincount(classes.ravel()).astype(float).tolist()

    script = repository / "deploy/python/infer.py"
    options += ["--device=cpu", "--with_argmax"]
    found = everywhere(script, *options, read=areas, first=[repository])
    assert np.count_nonzero(found) > 1


def test_paddleclass_script(everywhere, needed, tmp_path):
    deploy = client_packages() / "paddleclas/deploy"
    source = needed("pplcnetv2", "prepare_coverage.py pplcnetv2")
    folder = configured(source, tmp_path / "net", {})
    settings = {"infer_imgs": needed("pictures/chelsea.png"), "inference_model_dir": folder}
    settings |= {"use_gpu": False, "enable_mkldnn": False, "cpu_num_threads": 1}
    options = [f"-oGlobal.{name}={value}" for name, value in settings.items()]
    script, configuration = deploy / "python/predict_cls.py", deploy / "configs/inference_cls.yaml"
    ranking = re.compile(r"class id\(s\): \[(\d+), .*?\]").findall
    (best,) = everywhere(script, "-c", configuration, *options, read=ranking, **LEGACY)
    assert int(best) in range(281, 286), "ImageNet's cats"
