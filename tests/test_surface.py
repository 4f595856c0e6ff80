"""Records the public Rust, Python, C and command-line names, so that none changes by accident.

After a deliberate change, run with SCULL_UPDATE_SURFACE=1. docs/testing.md says what may change.
"""

import inspect
import os
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest

from tools.harness.cache import REPOSITORY

RECORDS = Path(__file__).parent / "surface"


def one_line(text):
    return re.sub(r"\( |,? \)", lambda found: found[0].strip(", "), " ".join(text.split()))


MEMBERS = {"impl": r"pub ((?:unsafe )?fn [^{]*)", "struct": r"pub (\w+: .*),", "enum": r"(\w.*),"}


def members(text, public):
    blocks = re.findall(
        r"^(?:pub )?(impl|struct|enum)(?:<'a>)? (\w+)(?:<'a>)? \{\n(.*?)^\}", text, re.M | re.S
    )
    for kind, name, body in blocks:
        if name in public:
            for item in re.findall("^    " + MEMBERS[kind], body, re.M):
                yield f"{name}: {item}".replace("(mut self", "(self")


def rust():
    """The `scull` crate's exports, and the members of the types that it defines itself."""
    root = REPOSITORY / "crates/scull/src"
    texts = {path: path.read_text() for path in root.rglob("*.rs")}
    outer = "".join(text for path, text in texts.items() if path.parent.name != "hub")
    public = re.findall(r"^pub (?:struct|enum) (\w+)", outer, re.M)
    for path, whole in texts.items():
        text = re.sub(r"//.*|^ *#\[.*", "", whole, flags=re.M)
        items = [*members(text, public)]
        for names in re.findall(r"^pub use \w+::\{?([^;}]*)", text, re.M):
            items += names.split(",")
        if path.stem in ("mod", "report"):
            items += re.findall(r"^pub (fn [^{]*)", text, re.M)
        module = path.relative_to(root).parts[0].removesuffix(".rs")
        module = f"{module}::" if module in ("analysis", "gpu", "hosting") else ""
        yield from (module + one_line(item) for item in items)


def c():
    header = (REPOSITORY / "crates/scull-capi/include/pd_inference_api.h").read_text()
    yield from map(one_line, re.findall(r"^\w[\w *]*?\b(?:PD|scull)_\w+\([^)]*\)", header, re.M))
    yield from re.findall(r"^#define ((?:PD|SCULL)_\w+ \S+)$", header, re.M)
    types = re.findall(r"^typedef [^{;]*(?:\{[^}]*\}[^;]*)?;", re.sub("//.*", "", header), re.M)
    yield from map(one_line, types)


def parameters(thing):
    """Names and defaults, which callers rely on, without the annotations."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    bare = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r" at 0x\w+", "", text)


def description(member):
    if isinstance(member, Enum):
        return f" = {member.value}"
    # An enum's signature is Python's, and changes with its version.
    return "" if inspect.isclass(member) else parameters(member)


# Classes that only Scull makes, so that how they are made is no promise.
HANDED_OUT = {"Context", "Info", "MemoryStats", "Pending", "Stream", "Tensor"}


def python():
    pytest.importorskip("scull", reason="needs the Python package: see docs/testing.md")
    for module in map(
        import_module,
        ["scull", "scull.dropin", "scull.gpu", "scull.inference", "scull.ocr", "scull.onnxruntime"],
    ):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield path + parameters(thing)
                continue
            yield path
            own = [kind for kind in thing.__mro__ if kind.__module__.startswith("scull")]
            for member in {member for kind in own for member in vars(kind)}:
                if (member == "__init__" and name not in HANDED_OUT) or member[0] != "_":
                    yield f"{path}.{member}{description(getattr(thing, member))}"
            if "__init__" not in vars(thing) and thing.__text_signature__:
                yield path + parameters(thing)


def check(name, found):
    record, found = RECORDS / f"{name}.txt", set(found)
    if os.environ.get("SCULL_UPDATE_SURFACE"):
        record.write_text("".join(f"{line}\n" for line in sorted(found)))
    recorded = set(record.read_text().splitlines())
    assert (sorted(recorded - found), sorted(found - recorded)) == ([], [])


@pytest.mark.parametrize("language", [rust, c, python])
def test_the_names_are_those_recorded(language):
    check(language.__name__, language())


def test_no_command_option_or_flag_is_lost(scull, fails):
    commands = set(re.findall(r"^  (\w+)  ", scull.call("--help"), re.M)) - {"help"}
    found = [
        f"{command} {option}"
        for command in commands
        for option in re.findall(r"^ +(?:-\w, )?(--[\w-]+)", scull.call(command, "--help"), re.M)
    ]
    flags = fails("inspect", "model.onnx", "--flag=none=1").partition("the flags are ")[2]
    check("command", [*found, *(f"FLAGS_{flag.strip()}" for flag in flags.split(","))])
