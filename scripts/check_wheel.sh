#!/usr/bin/env bash
# Build the wheel, and use it outside the checkout with NumPy 1.26 and no extras.
#
#     bash scripts/check_wheel.sh [PYTHON]
set -euo pipefail

python=$(realpath --no-symlinks "${1:-$(command -v python3)}")
checkout=$(cd "$(dirname "$0")/.." && pwd)

install_wheel() {
  if ! "$python" -m build --outdir dist "$checkout" >build.log 2>&1; then
    cat build.log
    exit 1
  fi
  "$python" -m venv venv
  venv/bin/python -m pip install --quiet "numpy==1.26.*" dist/*.whl
}

check_library() {
  venv/bin/python - "$checkout/examples/small-model" <<'PYTHON'
import sys

import numpy

from opperf_ml import Predictor, StepModel, estimate, predict

assert numpy.__version__.startswith("1.26")

shape = (128, 4096, 7168)
answer = estimate("gemm", shape)
assert answer.source == "model", answer
assert answer.low_us < predict("gemm", shape) < answer.high_us, answer

predictor = Predictor("h100-sxm", strict=True)
assert predictor.predict_many("gemm", {"m": [1, 999], "n": 4096, "k": 4096}).min() > 0

step = StepModel(sys.argv[1], "h100-sxm")
assert step.max_tokens_within(50_000, [(1, 100)], limit=512) > 0

print(answer)
PYTHON
}

check_command_answers_from_a_shipped_model() {
  printf 'm,n,k\n128,4096,7168\n' >shapes.csv
  venv/bin/opperf-ml predict --op gemm --shapes shapes.csv | grep ',model'
}

check_training_asks_for_its_extra() {
  if venv/bin/opperf-ml train --op gemm 2>refusal.txt; then
    echo "train ran without its extra" >&2
    exit 1
  fi
  grep -F "opperf-ml[train]" refusal.txt
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export OPPERF_ML_HOME="$scratch/home"
unset OPPERF_ML_HARDWARE PYTHONPATH  # The latter could put the checkout before the wheel.

install_wheel
check_library  # This compiles.
check_library  # This loads from the cache.
check_command_answers_from_a_shipped_model
check_training_asks_for_its_extra
echo "the wheel works with NumPy 1.26 and no extras"
