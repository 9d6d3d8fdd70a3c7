"""The adapter and `simulate`, against the real scheduler of each vLLM release."""

import os
import subprocess
from pathlib import Path

import pytest

from scripts.fetch_vllm import CACHE, OFFLINE, VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_under_the_real_scheduler(version, tmp_path):
    if not (CACHE / version).is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs vLLM: run python scripts/fetch_vllm.py")
    python = CACHE / "env" / "bin" / "python"
    tests = sorted(Path(__file__).parent.glob("under_vllm*.py"))
    folders = {
        "PYTHONPATH": str(CACHE / version),
        "VLLM_CACHE_ROOT": str(tmp_path),
        "TMPDIR": str(tmp_path),
    }
    # The virtual engine sets vLLM's platform, so it is loaded before anything else imports vLLM.
    plugins = ["-p", "no:cacheprovider", "-p", "tests.engines.virtual_engine"]
    process = subprocess.run(
        [python, "-m", "pytest", "-q", *plugins, "--show-capture=no", *tests],
        env=os.environ | OFFLINE | folders,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]
