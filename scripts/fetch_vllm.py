"""Unpack the vLLM releases whose real schedulers the tests drive, into .cache/vllm.

Each release goes into a folder of its own, without its GPU dependencies. What its scheduler imports
goes into one environment, `env`, which also sees the packages of the one that runs this script.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

VERSIONS = ("0.23.0", "0.35.0")
CACHE = Path(__file__).resolve().parents[1] / ".cache" / "vllm"
ENVIRONMENT = CACHE / "env"
REQUIREMENTS = """
    transformers pydantic msgspec pyzmq cloudpickle psutil regex cachetools cbor2 pillow requests
    aiohttp openai openai-harmony prometheus_client blake3 pybase64 gguf py-cpuinfo uvloop
    llguidance loguru einops partial-json-parser
"""
WITHOUT_DEPENDENCIES = "xgrammar==0.2.9 apache-tvm-ffi==0.1.16 compressed-tensors"
# The environment variables with which vLLM sends nothing off the machine.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def install(*arguments: str) -> None:
    """Run `pip install` for the shared environment."""
    pip = [sys.executable, "-m", "pip", "--python", str(ENVIRONMENT / "bin" / "python")]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *arguments], check=True)


def create_environment() -> None:
    """Create the shared environment, with the running one's packages on its path."""
    venv.create(ENVIRONMENT, symlinks=True)
    new_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": ENVIRONMENT}))
    running_packages = sysconfig.get_path("purelib")
    (new_packages / "development.pth").write_text(
        f"import site; site.addsitedir({running_packages!r})\n"
    )
    install(*REQUIREMENTS.split())
    install("--no-deps", *WITHOUT_DEPENDENCIES.split())


def unpack(version: str) -> None:
    """Unpack one release. Its folder gets its name only once it is complete."""
    unfinished = CACHE / f"{version}.partial"
    shutil.rmtree(unfinished, ignore_errors=True)
    install("--no-deps", "--target", str(unfinished), f"vllm=={version}")
    unfinished.rename(CACHE / version)


def main() -> None:
    create_environment()
    for version in VERSIONS:
        if not (CACHE / version).exists():
            unpack(version)


if __name__ == "__main__":
    main()
