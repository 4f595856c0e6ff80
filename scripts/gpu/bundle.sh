#!/bin/bash
# Builds a folder that runs every GPU test and benchmark on a machine with no Rust: FOLDER/scripts/gpu/run.py.
#
#   bundle.sh FOLDER [MODEL...]
#
# Each MODEL is a path in the test models' folder (see fetch_models.py) to take along. A coverage model also needs its
# records, as in `picodet coverage-v1/picodet`. The default is PP-OCRv4 and PP-OCRv6 detection, which keeps the bundle
# under 60 MiB. PROFILE=dev builds `scull` sooner, for checks only.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 FOLDER [MODEL...]" >&2; exit 2; }
bundle=$(realpath -m "$1")
shift
[ $# -gt 0 ] || set -- ppocrv4-det ppocrv4-rec ppocrv4-cls ppocrv6-det-onnx
models=${SCULL_TEST_MODELS:-$HOME/.cache/scull/test-models}
cd "$(dirname "$0")/../.."
mkdir -p "$bundle"/{bin,models,scripts,tests}

# Runs cargo, and installs the executable that it built last under a name.
install_built() {
    local name=$1 built
    shift
    built=$(cargo "$@" --message-format=json-render-diagnostics | grep -o '"executable":"[^"]*"' | tail -n 1 | cut -d'"' -f4)
    strip -o "$bundle/bin/$name" "$built"
}
install_built scull build --profile "${PROFILE:-release}" -p scull-cli
install_built gpu-tests test --no-run -p scull-gpu --lib
install_built device-tests test --no-run -p scull-device --test device

cp -r scripts/gpu scripts/harness scripts/suites scripts/fetch_models.py "$bundle/scripts"
cp tests/conftest.py tests/test_parity.py tests/test_coverage.py "$bundle/tests"
cp pyproject.toml "$bundle"
(cd "$models" && cp -r --parents records-v1 "$@" "$bundle/models")
echo "on the GPU machine, run: python3 $bundle/scripts/gpu/run.py"
