"""Times Wustite and its peers in one process, on the same tensors and stream, against one reference."""

import argparse
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import signal
import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from types import ModuleType

import imports
import torch
from outcome import BASELINE, OURS, Spec, judge, show, summary
from timing import Entry, ceilings, measure

import wustite

DISTRIBUTIONS = {"torch", "nvidia-cublas", "nvidia-cudnn-cu13"}
TRACE_SECONDS = 60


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
        **imports.versions(),
        "wustite's extension module": hashlib.sha256(Path(wustite._native.__file__).read_bytes()).hexdigest(),
    }


def every_entry() -> list[Entry]:
    """The rows of each section of the workloads, from the script of its name. `model.py` times whole engines."""
    workloads = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    sections = [section for section in workloads if section.partition("-")[0] not in ("note", "model")]
    return [entry for section in sections for entry in importlib.import_module(section).entries(workloads)]


def run(entry: Entry, baseline: ModuleType | None, by_kernel: bool) -> Spec:
    """Measures and prints one row."""
    suite, name, make = entry
    torch.manual_seed(0)
    try:
        row = make()
        others = {BASELINE: partial(row.ours, baseline)} if baseline else row.peers
        result = measure(row, {OURS: partial(row.ours, wustite), **others}, by_kernel)
        wustite.check()
    except Exception as failure:
        # One row's trouble must not cost the others their times.
        result = {"backends": {}, "failures": {"every backend": summary(failure)}}
    result = {"suite": suite, "name": name, **result}
    show(result)
    return result


def launched(entries: list[Entry]) -> list[str]:
    """The kernels that run when our side plans each row and is called once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _, _, make in entries:
            torch.cuda.empty_cache()
            backend = make().ours(wustite)
            backend.call(0)
            torch.cuda.synchronize()
            del backend
    return sorted({event.name for event in profile.events() if event.device_type.name == "CUDA"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="time only rows whose suite/name starts with one of these")
    parser.add_argument("--baseline", type=Path, help="another build's _native*.so, to time in place of the peers")
    parser.add_argument("--vllm", type=Path, default=imports.vllm_folder, help="the folder that vLLM is installed in")
    parser.add_argument("--kernels", action="store_true", help="break each time down by kernel")
    parser.add_argument("--json", type=Path, help="write every sample to this file")
    args = parser.parse_args()
    entries = [entry for entry in every_entry() if f"{entry[0]}/{entry[1]}".startswith(tuple(args.filters or [""]))]
    if not entries or not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU" if entries else "error: no row matches")
    if not args.baseline:
        if os.environ.get("FLASHINFER_USE_CUDA_NORM") != "1":
            sys.exit("error: set FLASHINFER_USE_CUDA_NORM=1, which selects the norm kernel that the method names")
        # Before vLLM's folder can supply another version. Some suites have only vLLM as their peer.
        if importlib.util.find_spec("flashinfer"):
            imports.flashinfer()
        imports.vllm_folder = args.vllm
    baseline, rows, passed = args.baseline and load_build(args.baseline), [], True
    # Graphs cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    rates = ceilings()
    print(rates)
    for _, group in groupby(entries, key=lambda entry: entry[0]):
        # Our plans allocate from the driver, which cannot take back what PyTorch has cached.
        torch.cuda.empty_cache()
        results = [run(entry, baseline, args.kernels) for entry in group]
        rows += [row | rates for row in results]
        passed &= judge(results)
        # Only whole suites are written.
        if args.json:
            args.json.write_text(json.dumps({"tools": tools(), "rows": rows}))
    if args.json and passed and not baseline:
        # Last, since the profiler slows every later launch. The times are saved, so it may also fail or be cut short.
        signal.alarm(TRACE_SECONDS)
        args.json.write_text(json.dumps({"tools": tools(), "rows": rows, "launched": launched(entries)}))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
