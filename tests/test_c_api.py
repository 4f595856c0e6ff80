"""The C library as its users get it: installed under a prefix, and found through pkg-config."""

import functools
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tools.harness.cache import REPOSITORY
from tools.harness.cases import Lines
from tools.harness.catalogue import Task
from tools.harness.inputs import case_inputs

CRATE = REPOSITORY / "crates/scull-capi"
EXAMPLES = REPOSITORY / "examples/c"
COMPILERS = {".c": ["cc", "-std=c11"], ".cc": ["c++", "-std=c++11"]}
VALGRIND = [
    *("valgrind", "-q", "--error-exitcode=99", "--leak-check=full", "--num-callers=40"),
    # An object that is never destroyed stays reachable, through the library's table of handles.
    *("--show-leak-kinds=all", "--errors-for-leak-kinds=all"),
    f"--suppressions={CRATE}/valgrind.supp",
    # Otherwise a spinning worker can starve the thread that it waits for.
    "--fair-sched=yes",
]
PASSED_THROUGH = {
    "i64": TensorProto.INT64,
    "i32": TensorProto.INT32,
    "u8": TensorProto.UINT8,
    "i8": TensorProto.INT8,
    "f64": TensorProto.DOUBLE,
    "bool": TensorProto.BOOL,
}


def call(*command, status=0, **variables):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | variables
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="session")
def prefix(scull, tmp_path_factory):
    if missing := [tool for tool in ("cc", "c++", "pkg-config") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    library = scull.binary.with_name("libscull_c.so")
    if not library.exists():
        pytest.skip(f"needs {library}: cargo build -p scull-capi")
    folder = tmp_path_factory.mktemp("c") / "a prefix"
    call(REPOSITORY / "scripts/install-c", "--library", library, folder)
    return folder


@pytest.fixture(scope="session")
def build(prefix):
    search = str(prefix / "lib/pkgconfig")
    flags = call("pkg-config", "--cflags", "--libs", "scull", PKG_CONFIG_PATH=search).stdout
    flags = [*shlex.split(flags), f"-Wl,-rpath,{prefix}/lib", "-pthread", "-ldl"]

    @functools.cache
    def build(source):
        program = prefix.parent / source.name.replace(".", "_")
        strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        call(*COMPILERS[source.suffix], *strict, source, "-o", program, *flags)
        return program

    return build


@pytest.fixture(params=["plain", "valgrind"])
def runner(request):
    if request.param == "plain":
        return []
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind")
    return VALGRIND


def save_model(path, nodes, inputs, outputs):
    graph = helper.make_graph(nodes, "test", inputs, outputs)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.fixture
def contract_model(tmp_path):
    value = helper.make_tensor_value_info
    nodes = [helper.make_node("Add", ["x", "x"], ["y"])]
    nodes += [helper.make_node("Identity", ["x"], ["same"])]
    inputs = [value("x", TensorProto.FLOAT, ["n", 2])]
    outputs = [value(name, TensorProto.FLOAT, None) for name in ("y", "same")]
    for name, dtype in PASSED_THROUGH.items():
        nodes += [helper.make_node("Identity", [name], [f"out_{name}"])]
        inputs += [value(name, dtype, [f"n_{name}"])]
        outputs += [value(f"out_{name}", dtype, None)]
    return save_model(tmp_path / "model.onnx", nodes, inputs, outputs)


@pytest.mark.parametrize("source", ["contract.c", "contract.cc"])
def test_keeps_paddles_contract(source, build, runner, contract_model):
    assert call(*runner, build(CRATE / "tests" / source), contract_model).stdout == "ok\n"


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_threads_pass_a_predictor_on_and_children_fork_meanwhile(build, tmp_path, request, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy")
    model = save_model(
        tmp_path / "model.onnx", [helper.make_node("Add", ["x", "x"], ["y"])], [x], [y]
    )
    assert call(build(CRATE / "tests/callers.cc"), model, device).stdout == "ok\n"


@pytest.mark.usefixtures("gpu")
def test_runs_on_the_callers_gpu_memory_and_streams(build, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy")
    model = save_model(
        tmp_path / "model.onnx", [helper.make_node("Add", ["x", "x"], ["y"])], [x], [y]
    )
    done = call(build(CRATE / "tests/gpu.cc"), model)
    assert (done.stdout, "no Kunlun backend" in done.stderr) == ("ok\n", True)


def test_offsets_reach_sequence_operators_and_come_back(build, segmenter, tmp_path):
    source = tmp_path / "offsets.cc"
    source.write_text("""
        #include <iostream>
        #include "paddle_inference_api.h"
        int main(int, char** argv) {
          const auto predictor = paddle_infer::CreatePredictor(paddle_infer::Config(argv[1]));
          const auto words = predictor->GetInputHandle(predictor->GetInputNames().back());
          words->Reshape({5, 1});
          words->CopyFromCpu(std::vector<int64_t>(5, 100).data());
          words->SetLoD({{0, 2, 5}});
          predictor->Run();
          const auto lod = predictor->GetOutputHandle(predictor->GetOutputNames().back())->lod();
          for (size_t offset : lod.at(0)) std::cout << offset;
        }
    """)
    assert call(build(source), segmenter).stdout == "025"


@pytest.mark.parametrize("source", ["classify.c", "classify_pool.cc"])
def test_example_tells_which_line_is_upside_down(
    source, build, runner, classifier, models, scull, tmp_path
):
    lines = Lines((1, 1), 192, turn_every_second=True)
    pixels = case_inputs(Task.ORIENTATION, lines, models)["x"]
    pixels.tofile(tmp_path / "pixels")
    arguments = [classifier, tmp_path / "pixels", *map(str, pixels.shape)]
    printed = call(*runner, build(EXAMPLES / source), *arguments).stdout
    classes, scores = np.loadtxt(printed.splitlines(), unpack=True)
    assert classes.tolist() == [0, 1]

    np.save(tmp_path / "x.npy", pixels)
    [expected] = scull.run(classifier, ["--input", f"x={tmp_path}/x.npy"], tmp_path / "outputs")
    # The examples print six digits, and under valgrind the CPU has fewer instruction sets.
    np.testing.assert_allclose(scores, expected.max(-1), atol=1e-4)


def test_an_unchecked_failure_is_printed(build, tmp_path):
    arguments = [tmp_path, os.devnull, "1", "1", "1", "1"]
    assert "holds no .onnx" in call(build(EXAMPLES / "classify.c"), *arguments, status=1).stderr


def test_a_folder_and_a_name_or_two_buffers_give_a_paddle_model(build, classifier, tmp_path):
    source = tmp_path / "paths.cc"
    source.write_text("""
        #include <fstream>
        #include <iostream>
        #include <sstream>
        #include "paddle_inference_api.h"
        static std::string Read(const std::string& path) {
          std::ostringstream bytes;
          bytes << std::ifstream(path, std::ios::binary).rdbuf();
          return bytes.str();
        }
        int main(int, char** argv) {
          paddle_infer::Config files(argv[1], "inference"), buffers;
          const auto graph = Read(files.prog_file()), params = Read(files.params_file());
          buffers.SetModelBuffer(graph.data(), graph.size(), params.data(), params.size());
          for (const auto& config : {files, buffers})
            std::cout << paddle_infer::CreatePredictor(config)->GetInputNames()[0];
        }
    """)
    assert call(build(source), classifier).stdout == "xx"


def test_shrinking_frees_a_large_arena_and_the_next_run_works(build, tmp_path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"]),
        helper.make_node("MatMul", ["x", "t"], ["square"]),
        helper.make_node("ReduceMax", ["square"], ["y"], axes=[1]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 2])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    source = tmp_path / "shrink.c"
    source.write_text("""
        #include "pd_inference_api.h"
        int main(int argc, char** argv) {
          PD_Config* config = PD_ConfigCreate();
          PD_ConfigSetProgFile(config, argv[argc - 1]);
          PD_Predictor* predictor = PD_PredictorCreate(config);
          PD_Tensor* x = PD_PredictorGetInputHandle(predictor, "x");
          for (int32_t rows = 6144; rows; rows /= 1024) {
            PD_TensorReshape(x, 2, (int32_t[]){rows, 2});
            PD_TensorMutableDataFloat(x, PD_PLACE_CPU);
            if (!PD_PredictorRun(predictor)) return 1;
            printf("%zu ", (size_t)PD_PredictorTryShrinkMemory(predictor));
          }
        }
    """)
    model = save_model(tmp_path / "model.onnx", nodes, [x], [y])
    large, small = map(int, call(build(source), model).stdout.split())
    assert large >= 4 * 6144**2
    assert small == 0


@pytest.mark.parametrize("way", ["copy", "mutable", "share"])
def test_large_tensors_of_varying_size_touch_no_new_memory(build, tmp_path, way):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "xy")
    model = save_model(tmp_path / "model.onnx", [helper.make_node("Neg", ["x"], ["y"])], [x], [y])
    before, after = map(int, call(build(CRATE / "tests/memory.cc"), model, way).stdout.split())
    # The largest tensor has 3,072 pages.
    assert after - before < 500


def test_every_function_survives_nulls(build, tmp_path):
    header = (CRATE / "include/pd_inference_api.h").read_text()
    functions = re.findall(r"^\w[\w *]*?\b((?:PD|scull)_\w+)\((?!void\))([^)]*)\);", header, re.M)
    assert len(functions) > 130
    lines = ['#include "pd_inference_api.h"', "int main(void) {", "PD_GetVersion();"]
    for name, parameters in functions:
        zeros = ", ".join("0" for _ in parameters.split(","))
        expected = "!" if name.endswith("Destroy") else "!!"
        lines += [f'{name}({zeros}); if (!({expected}scull_last_error())) puts("{name}");']
        lines += ["PD_GetVersion();"]
    source = tmp_path / "nulls.c"
    source.write_text("\n".join([*lines, "}"]))
    assert call(build(source)).stdout == ""


def test_cmake_finds_a_prefix_that_was_moved(prefix, contract_model, tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    moved = shutil.copytree(prefix, tmp_path / "moved here", symlinks=True)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(user CXX)
        find_package(Scull 0.1 REQUIRED)
        find_package(Threads REQUIRED)
        add_executable(user "{CRATE}/tests/contract.cc")
        target_link_libraries(user Scull::scull Threads::Threads)
    """)
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={moved}")
    call("cmake", "--build", tmp_path / "build")
    assert call(tmp_path / "build/user", contract_model).stdout == "ok\n"
