"""Time jaxreg beside its peers, and print a table. Each case runs in a process of its own."""

import argparse
import json
import os
import platform
import subprocess
import sys
import warnings
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import jax

import jaxreg
from bench.measure import Absent, measure
from bench.rows import EXTRA_ROWS, ROWS

ALL_ROWS = ROWS | EXTRA_ROWS
COLUMNS = ["row", "work", "jaxreg", "peer", "ratio", "target", "error", "peer differs"]
COLUMNS += ["first call", "peak MiB"]


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def times(ratio):
    return f"{ratio:.3g}×" if ratio < 1000 else f"{ratio:,.0f}×"


def cells(name, record):
    seconds, peer = record["seconds"], record["peer_seconds"]
    ratio = None if peer is None else peer / seconds
    targets = []
    if record["target"] is not None:
        targets.append(
            times(record["target"]) + " **missed**" * bool(ratio and ratio < record["target"])
        )
    if record["budget"] is not None:
        targets.append(duration(record["budget"]) + " **missed**" * (seconds > record["budget"]))
    return (
        name.split("_")[0],
        record["work"],
        duration(seconds),
        record["peer"] and f"{record['peer']}: {'absent' if peer is None else duration(peer)}",
        "" if ratio is None else times(ratio),
        ", ".join(targets),
        *("" if record[k] is None else f"{record[k]:.0e}" for k in ("error", "difference")),
        duration(record["first"]),
        f"{record['peak']:,.0f} (+{record['growth']:,.0f})",
    )


def child(*arguments):
    # These two would hold the peers' BLAS to an older processor's kernels.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leaves room for GPU peers
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


def report(names, check):
    """The lines of the results, and whether each belongs to a step that worked."""
    yield child("bench", "--describe").stdout, True
    if check:
        done = child("jaxreg")
        yield f"```\n{done.stdout}```\n", done.returncode == 0
    yield f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", True
    for name in names:
        for number in count():
            done = child("bench", "--measure", name, "--case", str(number))
            printed = done.stdout.splitlines()
            records = [json.loads(line) for line in printed if line.startswith("{")]
            if not records:
                yield (
                    f"| {name} | {'failed' if done.returncode else 'needs a GPU'} |",
                    not done.returncode,
                )
                break
            yield f"| {' | '.join(cells(name, records[0]))} |", True
            if "more" not in printed:
                break


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ALL_ROWS)}, or all")
    parser.add_argument("--check", action="store_true", help="run the accuracy checks first")
    parser.add_argument("--output", type=Path, help="also write the results to this file")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--describe", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.describe:
        print(
            f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}; "
            f"Python {platform.python_version()}, JAX {jax.__version__}"
        )
        return 0
    if options.measure:
        warnings.simplefilter("ignore", jaxreg.FitWarning)
        with suppress(Absent):
            cases = islice(ALL_ROWS[options.measure](), options.case, None)
            print(json.dumps(measure(next(cases))))
            print("more" * (next(cases, None) is not None))
        return 0

    asked = list(ALL_ROWS) if options.rows == ["all"] else options.rows or list(ROWS)
    if unknown := set(asked) - set(ALL_ROWS) - {"first"}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    names = [name for name in ALL_ROWS if name in asked or name.split("_")[0] in asked]
    lines, healthy = [], True
    for line, worked in report(names, options.check):
        print(line, flush=True)
        lines.append(line)
        healthy &= worked
        if options.output:
            options.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return int(not healthy)


if __name__ == "__main__":
    sys.exit(main())
