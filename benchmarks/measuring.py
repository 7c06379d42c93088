"""What the benchmarks share: fresh processes, peak memory and the table of results."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path


def report(**figures):
    """End a measurement: print its figures, with this process's peak memory, for `measure` to read."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({**figures, "peak_gb": peak / 1e9}))


def measure(script, job, *, python=sys.executable, on_cpu=True):
    """Run one job of a script in a fresh process, and return what it reports."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"} if on_cpu else None
    command = [python, str(Path(__file__).with_name(script)), job]
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(finished.stdout.splitlines()[-1])


def timed(function):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def peer_python(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer-python", help="a Python with Neural Tangents; see benchmarks/README.md")
    python = parser.parse_args().peer_python
    if python and not Path(python).is_file():
        parser.error(f"--peer-python: there is no file {python}")
    return python


def print_machine():
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")


def show(label, value, unit, *, at_least=None, under=None):
    line = f"{label:58}{value:>14,.{0 if value >= 100 else 2}f} {unit:12}"
    if at_least is not None:
        line += f"target {at_least:,} or more: {'met' if value >= at_least else 'MISSED'}"
    if under is not None:
        line += f"target under {under:,}: {'met' if value < under else 'MISSED'}"
    print(line.rstrip(), flush=True)
