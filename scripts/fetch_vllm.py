"""Unpack the vLLM releases whose real schedulers the tests drive, into .cache/vllm.

Each release goes into a folder of its own, without its GPU dependencies. What its scheduler imports goes into one
environment, `env`, which also sees the packages of the one that runs this.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

VERSIONS = ("0.23.0", "0.35.0")
CACHE = Path(__file__).resolve().parents[1] / ".cache" / "vllm"
REQUIREMENTS = """transformers pydantic msgspec pyzmq cloudpickle psutil regex cachetools cbor2 pillow requests aiohttp
    openai openai-harmony prometheus_client blake3 pybase64 gguf py-cpuinfo uvloop llguidance loguru einops"""
WITHOUT_DEPENDENCIES = "xgrammar==0.2.9 apache-tvm-ffi==0.1.16 compressed-tensors"
OFFLINE = {  # So that vLLM sends nothing off the machine.
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
}


def install(*words: str) -> None:
    python = ["--python", str(CACHE / "env" / "bin" / "python")]
    subprocess.run(
        [sys.executable, "-m", "pip", *python, "install", "--quiet", "--no-compile", *words],
        check=True,
    )


def main() -> None:
    venv.create(CACHE / "env", symlinks=True)
    own = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": CACHE / "env"}))
    (own / "development.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )
    install(*REQUIREMENTS.split())
    install("--no-deps", *WITHOUT_DEPENDENCIES.split())
    for version in VERSIONS:
        target, partial = CACHE / version, CACHE / f"{version}.partial"
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            install("--no-deps", "--target", str(partial), f"vllm=={version}")
            partial.rename(target)


if __name__ == "__main__":
    main()
