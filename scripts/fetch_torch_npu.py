"""Unpack the torch-npu wheels that the tests bind the Ascend calls against, into .cache/torch-npu/VERSION.

They stay off `sys.path`: where CANN is missing, an installed torch-npu breaks `import torch`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

VERSIONS = ("2.9.0", "2.10.0.post4", "2.13.0")
CACHE = Path(__file__).resolve().parents[1] / ".cache" / "torch-npu"


def main() -> None:
    for version in VERSIONS:
        target, partial = CACHE / version, CACHE / f"{version}.partial"
        if target.exists():
            continue
        shutil.rmtree(partial, ignore_errors=True)
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(partial)]
        subprocess.run(
            [sys.executable, "-m", "pip", *install, f"torch-npu==={version}"], check=True
        )
        partial.rename(target)


if __name__ == "__main__":
    main()
