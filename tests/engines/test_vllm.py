"""The adapter and `simulate`, against the real scheduler of each vLLM release."""

import os
import subprocess
from pathlib import Path

import pytest

from scripts.fetch_vllm import CACHE, OFFLINE, VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_under_the_real_scheduler(version, tmp_path):
    if not (CACHE / version).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs vLLM: run python scripts/fetch_vllm.py"
        )
    tests = Path(__file__).with_name("under_vllm.py")
    command = [
        CACHE / "env" / "bin" / "python",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        tests,
    ]
    own = {
        "PYTHONPATH": str(CACHE / version),
        "VLLM_CACHE_ROOT": str(tmp_path),
        "TMPDIR": str(tmp_path),
    }
    done = subprocess.run(command, env=os.environ | OFFLINE | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
