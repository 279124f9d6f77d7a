"""Times Wustite and its peers in one process, on the same tensors and stream, against one reference."""

import argparse
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import statistics
import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from types import ModuleType

import attention
import flashinfer
import gemm
import pointwise
import step
import torch
from timing import OURS, Entry, Spec, best_us, ceilings, measure, summary

import wustite

DISTRIBUTIONS = {"torch", "nvidia-cublas", "nvidia-cudnn-cu13"}


def load_build(path: Path) -> ModuleType:
    """Another build's extension module, beside ours."""
    loader = importlib.machinery.ExtensionFileLoader("baseline._native", str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=str(path)))
    loader.exec_module(module)
    return module


def tools() -> dict[str, str]:
    installed = {found.name: found.version for found in importlib.metadata.distributions()}
    return {
        **{name: version for name, version in installed.items() if name in DISTRIBUTIONS},
        "flashinfer-python": flashinfer.__version__,
        "wustite's extension module": hashlib.sha256(Path(wustite._native.__file__).read_bytes()).hexdigest(),
    }


def run(entry: Entry, baseline: ModuleType | None, by_kernel: bool) -> tuple[Spec, float | None]:
    """Measures and prints one row, and gives its speed-up."""
    suite, name, make = entry
    torch.manual_seed(0)
    try:
        row = make()
        others = {"baseline": partial(row.ours, baseline)} if baseline else row.peers
        result = measure(row, {OURS: partial(row.ours, wustite), **others}, by_kernel)
        wustite.check()
    except Exception as failure:
        # One row's trouble must not cost the others their times.
        result = {"backends": {}, "failures": {"every backend": summary(failure)}}
    times = {backend: best_us(timed) for backend, timed in result["backends"].items()}
    peers = [us for backend, us in times.items() if backend != OURS]
    speedup = min(peers) / times[OURS] if peers and OURS in times else None
    shown = "  ".join(f"{backend} {us:.2f}" for backend, us in times.items())
    print(f"{suite:10}{name:20}{f'{speedup:5.2f}x' if speedup else '  none'}  {shown}", flush=True)
    for backend, why in result["failures"].items():
        print(f"    {backend} FAILED: {why}")
    for backend, timed in result["backends"].items():
        for kernel, us in timed.get("kernels", {}).items():
            print(f"    {backend:10}{us:10.2f}  {kernel}")
    return {"suite": suite, "name": name, **result}, speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="time only rows whose suite/name starts with one of these")
    parser.add_argument("--baseline", type=Path, help="another build's _native*.so, to time in place of the peers")
    parser.add_argument("--kernels", action="store_true", help="break each time down by kernel")
    parser.add_argument("--json", type=Path, help="write every sample to this file")
    args = parser.parse_args()
    workloads = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    entries = [entry for module in (attention, gemm, pointwise, step) for entry in module.entries(workloads)]
    entries = [entry for entry in entries if f"{entry[0]}/{entry[1]}".startswith(tuple(args.filters or [""]))]
    if not entries or not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU" if entries else "error: no row matches")
    if os.environ.get("FLASHINFER_USE_CUDA_NORM") != "1":
        sys.exit("error: set FLASHINFER_USE_CUDA_NORM=1, which selects the norm kernel that the method names")
    baseline, versions, rows, complete = args.baseline and load_build(args.baseline), tools(), [], True
    # Graphs cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    rates = ceilings()
    print(rates)
    for suite, group in groupby(entries, key=lambda entry: entry[0]):
        # Our plans allocate from the driver, which cannot take back what PyTorch has cached.
        torch.cuda.empty_cache()
        results = [run(entry, baseline, args.kernels) for entry in group]
        rows += [{**row, **rates} for row, _ in results]
        speedups = [speedup for _, speedup in results if speedup]
        complete &= len(speedups) == len(results)
        if speedups:
            print(f"{suite}: geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x")
        # Only whole suites are written.
        if args.json:
            args.json.write_text(json.dumps({"tools": versions, "rows": rows}))
    sys.exit(not complete)


if __name__ == "__main__":
    main()
