"""Unpack the torch-npu wheels that the tests bind the Ascend calls against.

Each goes into .cache/torch-npu/VERSION. They stay off `sys.path`, because where CANN is missing, an
installed torch-npu breaks `import torch`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

VERSIONS = ("2.9.0", "2.10.0.post4", "2.13.0")
CACHE = Path(__file__).resolve().parents[1] / ".cache" / "torch-npu"


def unpack(version: str) -> None:
    """Unpack one release. Its folder gets its name only once it is complete."""
    unfinished = CACHE / f"{version}.partial"
    shutil.rmtree(unfinished, ignore_errors=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", str(unfinished), f"torch-npu==={version}"], check=True)
    unfinished.rename(CACHE / version)


def main() -> None:
    for version in VERSIONS:
        if not (CACHE / version).exists():
            unpack(version)


if __name__ == "__main__":
    main()
