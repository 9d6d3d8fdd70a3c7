"""The name of this machine's CPU, without which a time means little. It needs Linux."""

import subprocess

from llvmlite import binding


def cpu_name() -> str:
    """Give the name of its design too, as a virtual machine often hides the model."""
    table = subprocess.check_output(["lscpu"], env={"LC_ALL": "C"}, text=True)
    model = next(line for line in table.splitlines() if line.strip().startswith("Model name:"))
    return f"{model.partition(':')[2].strip()} ({binding.get_host_cpu_name()})"
