"""The Open Inference Protocol, through the unmodified `tritonclient`."""

import gzip
import json
import re
from importlib import import_module

import grpc
import numpy as np
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tools.harness.cache import REPOSITORY

PAIR = "(float[n,3] x) => (float[n,3] minus, float[n,3] inverse)"
PAIR += " { minus = Neg(x) inverse = Reciprocal(x) }"
X = np.array([[1, 0.1, -3], [0, 5, 1e-30]], np.float32)
TYPES = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
TYPES += ["bool", "float16", "float", "double"]


class Client:
    def __init__(self, protocol, server):
        self.api, self.is_http = import_module(f"tritonclient.{protocol}"), protocol == "http"
        port = server.port if self.is_http else server.grpc_port
        self.own = self.api.InferenceServerClient(f"127.0.0.1:{port}")
        self.as_json = {} if self.is_http else {"as_json": True}

    def infer(self, model, arrays, binary=True, **options):
        inputs = []
        for name, array in arrays.items():
            inputs.append(self.api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, *[binary] * self.is_http)
        return self.own.infer(model, inputs, **options)


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def server(start, save):
    return start(f"--model=pair={save('pair.onnx', PAIR)}")


def test_health_and_metadata(server, protocol):
    client = Client(protocol, server)
    own, as_json = client.own, client.as_json
    assert own.is_server_live() and own.is_server_ready()  # noqa: PT018
    assert [own.is_model_ready(*it) for it in (["pair"], ["pair", "1"], ["pair", "2"], ["a"])] == [
        True,
        True,
        False,
        False,
    ]
    assert "binary_tensor_data" in own.get_server_metadata(**as_json)["extensions"]
    found = own.get_model_metadata("pair", **as_json)
    (x,) = found["inputs"]
    assert (found["versions"], x["name"], x["datatype"]) == (["1"], "x", "FP32")
    assert [*map(int, x["shape"])] == [-1, 3]
    config = own.get_model_config("pair", **as_json)
    config = config.get("config", config)
    assert (config["max_batch_size"], config["output"][1]["data_type"]) == (64, "TYPE_FP32")
    assert "READY" in str(own.get_model_repository_index(**as_json))


def test_inference(start, save, protocol, options):
    server = start(f"--model=pair={save('pair.onnx', PAIR)}", *options)
    client = Client(protocol, server)
    packed = "request_compression_algorithm" if client.is_http else "compression_algorithm"
    for more in {}, {packed: "gzip"}, {packed: "deflate"}, {"model_version": "1"}:
        result = client.infer("pair", {"x": X}, request_id='an "id"', **more)
        np.testing.assert_array_equal(result.as_numpy("minus"), -X, strict=True)
        assert result.get_response(**client.as_json)["id"] == 'an "id"'
    plain = {"binary_data": False} if client.is_http else {}
    wanted = [client.api.InferRequestedOutput("inverse", **plain)]
    result = client.infer("pair", {"x": X}, binary=False, outputs=wanted)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(result.as_numpy("inverse"), 1 / X, strict=True)
    assert result.as_numpy("minus") is None
    assert client.infer("pair", {"x": X[:0]}).as_numpy("minus").shape == (0, 3)


def test_every_type_travels_whole(start, save, protocol):
    inputs, outputs = (", ".join(f"{own}[?] {end}_{own}" for own in TYPES) for end in "xy")
    nodes = " ".join(f"y_{own} = Identity(x_{own})" for own in TYPES)
    model = save("all.onnx", f"({inputs}) => ({outputs}) {{ {nodes} }}")
    client, arrays = Client(protocol, start(f"--model=all={model}")), {}
    for name in TYPES:
        dtype = np.dtype("float32" if name == "float" else name)
        info = None if name == "bool" else (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
        arrays[f"x_{name}"] = np.array([info.min, info.max, 1] if info else [1, 0], dtype)
    for binary in [True, False][: 1 + client.is_http]:
        form = {"binary_data": binary} if client.is_http else {}
        wanted = [client.api.InferRequestedOutput(f"y_{name}", **form) for name in TYPES]
        result = client.infer("all", arrays, binary, outputs=wanted)
        for name in TYPES:
            np.testing.assert_array_equal(
                result.as_numpy(f"y_{name}"), arrays[f"x_{name}"], strict=True
            )


def test_a_repository_with_labels(start, save, tmp_path, protocol):
    for version in (1, 2, 10):
        save(f"models/名前/{version}/model.onnx", PAIR)
    (tmp_path / "models/.DS_Store").touch()
    (tmp_path / "models/名前/labels.txt").write_bytes("\ufeffcat\r\n犬\r\neel\r\n".encode())
    (tmp_path / "models/名前/config.pbtxt").write_text("""
        platform: "onnxruntime_onnx" max_batch_size: 8 version_policy { latest { num_versions: 2 } }
        output [ { name: "minus" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" } ]
    """)
    client = Client(protocol, start("--repository", tmp_path / "models"))
    assert client.own.get_model_metadata("名前", **client.as_json)["versions"] == ["2", "10"]
    result = client.infer(
        "名前", {"x": X}, outputs=[client.api.InferRequestedOutput("minus", class_count=2)]
    )
    assert result.get_response(**client.as_json)["model_version"] == "10"
    assert [own.decode() for own in result.as_numpy("minus")[0]] == [
        "3.000000:2:eel",
        "-0.100000:1:犬",
    ]


def test_a_clients_mistakes_are_named(server, protocol):
    client = Client(protocol, server)
    for model, arrays, options, words in [
        ("other", {"x": X}, {}, "no model 'other'"),
        ("pair", {"x": X}, {"model_version": "7"}, "version 7"),
        ("pair", {"z": X}, {}, "no input 'z'"),
        ("pair", {"x": X.T}, {}, "'x'"),
        ("pair", {"x": X.astype(np.int32)}, {}, "'x'"),
        ("pair", {"x": np.array([b"a"], object)}, {}, "BYTES"),
        ("pair", {"x": X}, {"outputs": [client.api.InferRequestedOutput("z")]}, "no output 'z'"),
        ("pair", {"x": X}, {"sequence_id": 3}, "sequence_id"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            client.infer(model, arrays, **options)


def test_malformed_requests_over_http(server):
    def one(**changes):
        return {
            "inputs": [
                {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [[1, 2, 3]]} | changes
            ]
        }

    binary = json.dumps(one(data=None, parameters={"binary_data_size": 12})).encode()
    split = {"Inference_Header_Content_Length": str(len(binary))}
    for body, headers, status, words in [
        (b"", {}, 400, "no JSON"),
        (b"{", {}, 400, "EOF"),
        (b"\xff" * 50, {}, 400, "bad request"),
        (one(shape=[10**9, 3]), {}, 400, "3 elements"),
        (one(shape=[2**40, 2**40]), {}, 400, "input 'x'"),
        (one(shape=[-1, 3]), {}, 400, "negative"),
        (one(data=["1", 2, 3]), {}, 400, "list of numbers"),
        (one(datatype="UINT8", data=[1, 2, 256]), {}, 400, "256 is no UINT8"),
        (one(datatype="INT8", data=[1, 2, 0.5]), {}, 400, "0.5 is no INT8"),
        (
            json.dumps(one(data=7)).replace("7", "[" * 99999 + "]" * 99999).encode(),
            {},
            400,
            "recursion",
        ),
        (one(parameters={"shared_memory_region": "a"}), {}, 400, "shared_memory_region"),
        (binary + bytes(11), split, 400, "ends within"),
        (binary + bytes(13), split, 400, "1 bytes that belong to no input"),
        (binary[:-1], split, 400, "does not fit"),
        (gzip.compress(bytes(65 << 20), 1), {"Content_Encoding": "gzip"}, 413, "more than"),
        (b"abc", {"Content_Encoding": "gzip"}, 400, "decompressed"),
        (b"abc", {"Content_Encoding": "br"}, 415, "gzip"),
    ]:
        found, text = server.call("/v2/models/pair/infer", body, **headers)
        assert (found, words in json.loads(text)["error"]) == (status, True), text
    _, text = server.call("/v2/models/pair/infer", b"\xef\xbb\xbf" + json.dumps(one()).encode())
    assert json.loads(text)["outputs"][0]["data"] == [-1, -2, -3]
    assert [server.call(path)[0] for path in ("/", "/absent", "/v2/models/pair/infer")] == [
        404,
        404,
        405,
    ]


def test_typed_contents_and_malformed_requests_over_grpc(server):
    channel = grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}")
    stub, request = (
        service_pb2_grpc.GRPCInferenceServiceStub(channel),
        service_pb2.ModelInferRequest,
    )
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": [1, 2, 3]}}
    reply = stub.ModelInfer(request(model_name="pair", inputs=[x]))
    assert np.frombuffer(reply.raw_output_contents[0], np.float32).tolist() == [-1, -2, -3]
    raw = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    for body, code in [
        (b"\xff\xff", "INVALID_ARGUMENT"),
        (b"\x2a\x00" * 10**6, "INVALID_ARGUMENT"),
        (
            request(
                model_name="pair", inputs=[x], raw_input_contents=[b"", b""]
            ).SerializeToString(),
            "INVALID_ARGUMENT",
        ),
        (request(model_name="a" * 10**5).SerializeToString(), "NOT_FOUND"),
        (bytes(65 << 20), "RESOURCE_EXHAUSTED"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            raw(body)
        assert caught.value.code().name == code
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        stub.TraceSetting(service_pb2.TraceSettingRequest())


def test_a_token_guards_all_but_health(start, save, tmp_path, protocol):
    (tmp_path / "token.txt").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    model = f"--model=pair={save('pair.onnx', PAIR)}"
    from_file = protocol == "http"
    options = [f"--token-file={tmp_path}/token.txt"] * from_file
    server = start(model, "-v", *options, SCULL_SERVE_TOKEN="other" if from_file else "sesame")
    client = Client(protocol, server)
    assert client.own.is_server_ready()
    for headers in None, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}:
        with pytest.raises(InferenceServerException, match="token"):
            client.infer("pair", {"x": X}, headers=headers)
    assert (
        client.infer("pair", {"x": X}, headers={"authorization": "Bearer sesame"}).as_numpy(
            "minus"
        )[0, 0]
        == -1
    )
    assert [server.call(path)[0] for path in ("/metrics", "/v2", "/v2/models/pair")] == [401] * 3
    assert "sesam" not in server.log()


def test_metrics_and_logs_hold_none_of_a_clients_words(start, save, protocol):
    server = start(f"--model=pair={save('pair.onnx', PAIR)}", "-vv")
    client = Client(protocol, server)
    client.infer("pair", {"x": X + 7654}, request_id="private")
    for model, name in ("private", "x"), ("pair", "private"):
        with pytest.raises(InferenceServerException):
            client.infer(model, {name: X})
    server.call("/private?private")
    text = server.call("/metrics")[1].decode()
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert sum(sample.value for sample in families["scull_requests"]) == 4
    assert server.metric('run_requests_count{model="pair"') == 2
    assert "nfer" in server.log()
    assert "private" not in text + server.log()


def test_bad_settings_are_named(fails, save, server, tmp_path):
    model, free = f"--model=pair={save('pair.onnx', PAIR)}", ["--http-port=0", "--grpc-port=0"]
    save("models/chain/1/model.onnx", PAIR)
    (tmp_path / "models/chain/config.pbtxt").write_text("ensemble_scheduling { }")
    for arguments, words in [
        ([model, f"--http-port={server.port}"], "cannot listen"),
        ([*free, model, model], "two models"),
        ([*free, "--model=a/b=x.onnx"], "a/b"),
        ([*free, "--model=a=absent.onnx"], "absent.onnx"),
        ([*free, f"--repository={tmp_path}/models"], "ensemble_scheduling"),
        ([*free, f"--repository={tmp_path}/models/chain/1"], "no model"),
        ([*free, model, "--det=x"], "--det needs --ocr"),
        ([*free, model, "--token-file=/dev/null"], "not empty"),
    ]:
        assert words in fails("serve", *arguments)
    assert "--model" in fails("serve", code=2)


def test_the_container_and_kserve_give_arguments_that_work(start, save, tmp_path):
    folder = save("models/pair/1/model.onnx", PAIR).parent
    container = (REPOSITORY / "deploy/Containerfile").read_text()
    entry, command, _ = map(json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", container, re.M))
    runtime = re.findall(r"- (--\S+)", (REPOSITORY / "deploy/kserve-runtime.yaml").read_text())
    assert entry == ["scull", "serve", "--host=0.0.0.0"]
    assert runtime[1:] == ["--http-port=8080", "--grpc-port=9000"]
    named = runtime[0].replace("{{.Name}}", "pair").replace("/mnt/models", str(folder))
    for argument in command[0].replace("/models", f"{tmp_path}/models"), named:
        server = start(argument)
        assert [server.call(f"/v2/{own}/ready")[0] for own in ("health", "models/pair")] == [
            200,
            200,
        ]
