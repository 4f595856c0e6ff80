"""Writes the named models into their folders. Paddle 2 writes the legacy format, and 3 PIR."""

import argparse
import warnings
from pathlib import Path

import numpy as np

from tools.harness.peers import save_optimised, translate_to_pir
from tools.paddle_networks import layers, published, sequences, vision, weights

JOBS = ["layers", "optimise", "published", "sequences", "translate", "vision", "weights"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("models", nargs="+", metavar="NAME=PATH")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, _, path in (model.partition("=") for model in arguments.models):
        match arguments.job:
            case "layers":
                layers.export(name, Path(path))
            case "optimise":
                save_optimised(Path(name), Path(path))
            case "published":
                published.export(name, Path(path))
            case "sequences":
                sequences.export(name, Path(path))
            case "vision":
                vision.export(name, Path(path))
            case "weights":
                weights.seed(Path(path), np.load(Path(path) / name))
            case "translate":
                translate_to_pir(Path(path), Path(path).with_suffix(".json"))


main()
