#!/usr/bin/env bash
# Build the wheel, and use it outside the checkout with NumPy 1.26 and no extras.
set -euo pipefail
python=$(realpath --no-symlinks "${1:-$(command -v python3)}")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv venv
venv/bin/python -m pip install --quiet "numpy==1.26.*" dist/*.whl
export OPPERF_ML_HOME="$scratch/home"
unset OPPERF_ML_HARDWARE

# Twice: compiling, then from the cache.
for _ in 1 2; do
  venv/bin/python - "$checkout/examples/small-model" <<'PYTHON'
import sys

import numpy
from opperf_ml import Predictor, StepModel, estimate, predict

assert numpy.__version__.startswith("1.26")
answer = estimate("gemm", (128, 4096, 7168))
assert answer.source == "model" and answer.low_us < predict("gemm", (128, 4096, 7168)) < answer.high_us, answer
assert Predictor("h100-sxm", strict=True).predict_many("gemm", {"m": [1, 999], "n": 4096, "k": 4096}).min() > 0
assert StepModel(sys.argv[1], "h100-sxm").max_tokens_within(50_000, [(1, 100)], limit=512) > 0
print(answer)
PYTHON
done

printf 'm,n,k\n128,4096,7168\n' >shapes.csv
venv/bin/opperf-ml predict --op gemm --shapes shapes.csv | grep ',model'
if venv/bin/opperf-ml train --op gemm 2>refusal.txt; then exit 1; fi
grep -F "opperf-ml[train]" refusal.txt
echo "the wheel works with NumPy 1.26 and no extras"
