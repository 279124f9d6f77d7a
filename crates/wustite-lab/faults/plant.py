"""Shows that the gates can fail: plants each fault of faults.toml in turn, and runs the gates on the emulator.

It works on a copy of the tree under target/. One build holds every fault, each behind a switch that is read at run
time. The same gates must pass with every switch off.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[3]
WORK = ROOT / "target" / "planted"
SWITCH = """
#[doc(hidden)]
pub fn planted(number: usize) -> bool {
    static CHOSEN: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
    *CHOSEN.get_or_init(|| std::env::var("PLANTED_FAULT").ok()?.parse().ok()) == Some(number)
}
"""


@dataclass
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    gates: str


def build(faults: list[Fault]) -> Path:
    """Builds the lab with each `right` expression replaced by a choice between it and the `wrong` one."""
    tree = WORK / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns("target", ".git", ".venv"), copy_function=shutil.copy)
    with (tree / "crates/wustite-simt/src/lib.rs").open("a") as library:
        library.write(SWITCH)
    for number, fault in enumerate(faults):
        path = tree / "crates" / fault.file
        text = path.read_text()
        if fault.right not in text:
            sys.exit(f"error: `{fault.right}` is no longer in {fault.file}; update faults.toml")
        choice = f"(if wustite_simt::planted({number}) {{ {fault.wrong} }} else {{ {fault.right} }})"
        path.write_text(text.replace(fault.right, choice, 1))
    command = ["cargo", "build", "--package", "wustite-lab", "--target-dir", str(WORK)]
    built = subprocess.run(command, cwd=tree, capture_output=True, text=True, check=False)
    if built.returncode:
        sys.exit(built.stderr)
    return WORK / "debug" / "wustite-lab"


def failures(lab: Path, gates: list[str], number: int | None) -> dict[str, str]:
    """The gates that fail with this fault switched on, and what each says."""
    outcomes = WORK / "outcomes.json"
    outcomes.unlink(missing_ok=True)
    command = [str(lab), "gates", *gates, "--on", "emulator", "--json", str(outcomes)]
    ran = subprocess.run(
        command, env={**os.environ, "PLANTED_FAULT": str(number)}, capture_output=True, text=True, check=False
    )
    if not outcomes.exists():
        sys.exit(f"error: the gates {gates} did not finish:\n{ran.stderr}")
    return {gate["name"]: gate["failure"] for gate in json.loads(outcomes.read_text()) if gate["failure"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the results to this file")
    target = parser.parse_args().json
    faults = [Fault(**fault) for fault in tomllib.loads(Path(__file__).with_name("faults.toml").read_text())["fault"]]
    print(f"building with {len(faults)} faults", flush=True)
    lab = build(faults)
    if broken := failures(lab, sorted({fault.gates for fault in faults}), None):
        sys.exit(f"error: gates fail with no fault planted: {broken}")

    caught, figures = {}, {}
    for number, fault in enumerate(faults):
        caught[fault.name] = found = failures(lab, [fault.gates], number)
        figures[fault.name] = f"caught on the emulator by {next(iter(found))}" if found else "MISSED"
        print(f"{fault.name}: {figures[fault.name]}", flush=True)
    if target:
        checks = {f"the gates catch {name}": bool(found) for name, found in caught.items()}
        excluded = ["That the gates catch a fault which only a GPU shows, such as a race between blocks or kernels."]
        target.write_text(json.dumps({"checks": checks, "figures": figures, "excluded": excluded, "failures": caught}))
    sys.exit(not all(caught.values()))


if __name__ == "__main__":
    main()
