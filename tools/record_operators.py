"""Writes a model for each case in tools/paddle_cases, and records Paddle's results for it.

check_operators.py compares Scull with the records. The environments are installed as needed.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tools.environment import ensure_environment
from tools.harness.cache import REPOSITORY, models_folder

if TYPE_CHECKING:
    from tools.paddle_cases.draw import Case

# The environment of each process. That of `pir` also converts what `legacy` wrote.
WRITERS = {"legacy": "paddle-2", "pir": "peers", "legacy3": "peers"}
TIMEOUT_SECONDS = 60


def flattened(values: Any) -> list[Any]:
    if isinstance(values, list | tuple):
        return [value for item in values for value in flattened(item)]
    return [values]


def describe_pir(folder: Path) -> dict[str, Any]:
    """An operator that runs in place counts as the plain one."""
    kinds = re.findall(r'"#": ?"1\.(?!a_)(\w+)"', (folder / "model.json").read_text())
    return {"format": "paddle-pir", "operators": sorted({kind.removesuffix("_") for kind in kinds})}


def record(case: "Case", writer: str, seed: int, root: Path) -> None:
    import numpy as np
    import paddle

    from tools.paddle_cases.draw import Draw, Fused

    folder = root / f"{case.name}-{writer}"
    feed: dict[str, Any] = {}
    results, labels = [], []
    program, executor = paddle.static.Program(), paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.program_guard(program, startup := paddle.static.Program()):
        for index in range(case.draws):
            draw = Draw([seed, zlib.crc32(case.name.encode())], index, writer, feed)
            values = flattened(case.build(draw))
            results += values
            labels += [f"draw {index}, result {position}" for position in range(len(values))]
    executor.run(startup)
    # Paddle refuses to save an input that nothing reads, such as an option that a draw passed over.
    if writer == "pir":
        ports = [op.result(0) for op in program.global_block().ops if op.name() == "pd_op.data"]
        ports = [port for port in ports if not port.use_empty()]
    else:
        read = {name for block in program.blocks for op in block.ops for name in op.input_arg_names}
        ports = [program.global_block().var(name) for name in feed if name in read]
    # Old operators and the converter need the training outputs that saving would drop.
    options = {"program": program, "clip_extra": "pir" in case.writers}

    pairs = [value if isinstance(value, Fused) else Fused(value, value) for value in results]

    def saved(prefix: Path, values: list[Any]) -> Any:
        paddle.static.save_inference_model(str(prefix), ports, values, executor, **options)
        return paddle.static.load_inference_model(str(prefix), executor)

    written = saved(folder / "model", [pair.fused for pair in pairs])
    with tempfile.TemporaryDirectory() as scratch:
        program, names, targets = saved(Path(scratch) / "model", [pair.plain for pair in pairs])
    feed = {name: feed[name] for name in names}
    arrays = dict(feed)
    for index, output in enumerate(executor.run(program, feed, targets, return_numpy=False)):
        arrays[f"output_{index}"] = np.array(output)
        arrays |= {f"output_{index}.lod": np.array(level, np.int64) for level in output.lod()}
    np.savez(folder / "arrays.npz", **arrays)
    program = written[0]
    summary = {"inputs": names, "outputs": labels}
    if writer == "pir":
        graph = folder / "model.json"
        for twin, name in case.renamed.items():
            graph.write_text(graph.read_text().replace(f'"1.{twin}', f'"1.{name}'))
        summary |= describe_pir(folder)
    else:
        for op in program.global_block().ops:
            op.desc.set_type(case.renamed.get(op.type, op.type))
        if case.renamed:
            (folder / "model.pdmodel").write_bytes(program.desc.serialize_to_string())
        operators = {op.type for block in program.blocks for op in block.ops}
        summary |= {"format": "paddle-legacy", "operators": sorted(operators)}
    (folder / "record.txt").write_text(json.dumps(summary))


def convert(source: Path, folder: Path) -> None:
    """Translates a legacy record to PIR."""
    from tools.harness.peers import translate_to_pir

    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.pdmodel", "record.txt"), dirs_exist_ok=True
    )
    translate_to_pir(source / "model.pdmodel", folder / "model.json")
    summary = json.loads((source / "record.txt").read_text()) | describe_pir(folder)
    (folder / "record.txt").write_text(json.dumps(summary))


def record_all(writer: str, seed: int, pattern: str, root: Path) -> bool:
    warnings.simplefilter("ignore")
    import paddle

    from tools import paddle_cases
    from tools.paddle_cases.draw import CASES

    for module in pkgutil.iter_modules(paddle_cases.__path__):
        importlib.import_module(f"tools.paddle_cases.{module.name}")
    paddle.enable_static()
    succeeded = True
    for case in CASES:
        tasks: list[Any] = [(record, case, writer, seed, root)] if writer in case.writers else []
        if writer == "pir" and "converted" in case.writers:
            tasks.append((convert, root / f"{case.name}-legacy", root / f"{case.name}-converted"))
        for task, *arguments in tasks if re.search(pattern, case.name) else []:
            # A process each, since Paddle can crash or hang on what it does not expect.
            name = f"{case.name}-{writer}"
            child = multiprocessing.get_context("fork").Process(None, task, name, arguments)
            child.start()
            child.join(TIMEOUT_SECONDS)
            child.kill()
            if child.exitcode != 0:
                print(f"error: {name} was not recorded", file=sys.stderr)
                succeeded = False
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=models_folder() / "operators")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", default="", help="a regular expression for the cases' names")
    parser.add_argument("--writer", choices=WRITERS, help="record in this process, for one writer")
    options = parser.parse_args()
    if options.writer:
        sys.exit(not record_all(options.writer, options.seed, options.cases, options.folder))

    for folder in {path.parent for path in options.folder.glob("*-*/record.txt")}:
        if re.search(options.cases, folder.name.rpartition("-")[0]):
            shutil.rmtree(folder)
    failed = []
    for writer, environment in WRITERS.items():
        # oneDNN changes some results.
        flags = {"FLAGS_use_mkldnn": "0", "GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1"}
        flags["FLAGS_enable_pir_api"] = str(int(writer == "pir"))
        command = [
            str(ensure_environment(environment)),
            str(REPOSITORY / "scripts/record_operators.py"),
            *sys.argv[1:],
            "--writer",
            writer,
        ]
        if subprocess.run(command, env=os.environ | flags, check=False).returncode != 0:
            failed.append(writer)
    if failed:
        sys.exit(f"error: not every case was recorded for {', '.join(failed)}")


if __name__ == "__main__":
    main()
