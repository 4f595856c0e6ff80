"""Writes a small model for each use of an operator in the tests, as seeds for scripts/fuzz.

The Paddle models are cut out of those that record_operators.py wrote, one for each output. The ONNX
ones are those of the ONNX tests in tests/, and the node tests that the onnx package builds.
"""

import argparse
import hashlib
import importlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tools.harness.cache import REPOSITORY, models_folder

# As in fuzz/model.rs.
MARKER = b"\0parameters\0"
# A larger model is slow to run, and few changes hit its operator.
LARGEST = 12_000

# A protobuf field: its number, what it holds, and all its bytes.
Field = tuple[int, bytes, bytes]
# The numbers of some fields of a program, a block, a node, and a variable, slot or attribute.
BLOCK = 1
VARIABLE, NODE = 3, 4
INPUT, OUTPUT, OPERATOR, ATTRIBUTE = 1, 2, 3, 4
NAME, SLOT_VARIABLE, PERSISTABLE = 1, 2, 3


def varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    end = next(index for index in range(start, len(data)) if data[index] < 128) + 1
    return sum((byte & 127) << 7 * index for index, byte in enumerate(data[start:end])), end


def fields(data: bytes) -> Iterator[Field]:
    start = 0
    while start < len(data):
        key, body = varint(data, start)
        if key & 7 == 2:
            length, body = varint(data, body)
            end = body + length
        else:
            end = varint(data, body)[1] if key & 7 == 0 else body + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[body:end], data[start:end]
        start = end


def values(data: bytes, number: int) -> list[bytes]:
    return [body for found, body, _ in fields(data) if found == number]


def nested(number: int, body: bytes) -> bytes:
    """A field whose length takes three bytes, however small it is."""
    size = len(body)
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + body


def needed(uses: Sequence[tuple[set[Any], set[Any]]], last: int) -> list[int]:
    """The nodes that node `last` depends on, given what each reads and writes."""
    kept, wanted = [last], set(uses[last][0])
    for index in reversed(range(last)):
        if uses[index][1] & wanted:
            kept.insert(0, index)
            wanted |= uses[index][0]
    return kept


def without_notes(node: bytes) -> bytes:
    """Drops the attributes that hold call stacks and the like."""
    return b"".join(
        whole
        for number, body, whole in fields(node)
        if number != ATTRIBUTE or not values(body, NAME)[0].startswith(b"op_")
    )


def slot_names(node: bytes, side: int) -> set[bytes]:
    return {name for slot in values(node, side) for name in values(slot, SLOT_VARIABLE)}


def is_needed(variable: bytes, names: set[bytes]) -> bool:
    """A parameter stays even if it is unused, since the parameters file holds it."""
    return values(variable, NAME)[0] in names or values(variable, PERSISTABLE) == [b"\1"]


def legacy_parts(graph: bytes) -> Iterator[bytes]:
    blocks = [
        (values(block, VARIABLE), [without_notes(node) for node in values(block, NODE)])
        for block in values(graph, BLOCK)
    ]
    main = blocks[0][1]
    uses = [(slot_names(node, INPUT), slot_names(node, OUTPUT)) for node in main]
    for last in (index for index, node in enumerate(main) if values(node, OPERATOR) == [b"fetch"]):
        kept, part = [main[index] for index in needed(uses, last)], b""
        names: set[bytes] = set()
        # The other blocks stay whole, since nodes refer to them by number.
        for index, (variables, nodes) in enumerate(blocks):
            own = nodes if index else kept
            names.update(*(slot_names(node, side) for node in own for side in (INPUT, OUTPUT)))
            used = [v for v in variables if is_needed(v, names)]
            body = [*(nested(VARIABLE, v) for v in used), *(nested(NODE, node) for node in own)]
            part += nested(BLOCK, b"".join(body))
        yield part


def value_ids(tree: Any) -> set[int]:
    if isinstance(tree, dict):
        return {tree["%"]} if "%" in tree else value_ids(list(tree.values()))
    return (
        {found for item in tree for found in value_ids(item)} if isinstance(tree, list) else set()
    )


def pir_parts(graph: bytes) -> Iterator[bytes]:
    model = json.loads(graph)
    block = model["program"]["regions"][0]["blocks"][0]
    nodes = block["ops"]
    for node in nodes:
        if node["#"] not in ("p", "1.data"):
            node.pop("OA", None)
            node["O"] = [{"%": result["%"], "TT": {}} for result in node["O"]]
    uses = [(value_ids([n.get("I"), n.get("regions")]), value_ids(n["O"])) for n in nodes]
    for last in (index for index, node in enumerate(nodes) if node["#"] == "1.fetch"):
        kept = needed(uses, last)
        block["ops"] = [n for index, n in enumerate(nodes) if index in kept or n["#"] == "p"]
        yield json.dumps(model, separators=(",", ":")).encode()


def paddle_models(records: Path, extension: str) -> Iterator[bytes]:
    paths = sorted(records.glob(f"*/model.{extension}"))
    if not paths:
        sys.exit(f"error: '{records}' holds no models: run scripts/record_operators.py")
    for path in paths:
        params = path.with_suffix(".pdiparams")
        tail = MARKER + params.read_bytes() if params.exists() else b""
        cut = pir_parts if extension == "json" else legacy_parts
        yield from (part + tail for part in cut(path.read_bytes()))


def onnx_models() -> Iterator[bytes]:
    """Each model as it is, and with its inputs but the first as weights."""
    import onnx
    from onnx.backend.test.case.node import collect_testcases

    sys.path.append(str(REPOSITORY / "tests"))
    modules = map(importlib.import_module, ("test_onnx_operators", "test_onnx_graphs"))
    own = [case for module in modules for case in module.CASES]
    models = [(case.values[0], list(case.values[2].values())) for case in own]
    models += [(case.model, case.data_sets[0][0]) for case in collect_testcases()]
    for model, inputs in models:
        yield model.SerializeToString()
        for port, array in list(zip(model.graph.input, inputs, strict=False))[1:]:
            if hasattr(array, "dtype"):
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        yield model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=("onnx", "pdmodel", "json"))
    parser.add_argument("corpus", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    records = models_folder() / "operators"
    is_onnx = options.format == "onnx"
    for model in onnx_models() if is_onnx else paddle_models(records, options.format):
        if len(model) <= LARGEST:
            (options.corpus / hashlib.sha1(model).hexdigest()).write_bytes(model)


if __name__ == "__main__":
    main()
