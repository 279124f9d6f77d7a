"""Runs `peers/model.py` with our real program on the CPU, and `model_plugin.py`, with a stand-in for vLLM."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pytest

PROGRAM = os.environ.get("WUSTITE", "target/debug/wustite")
SHAPE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 64,
    "max_position_embeddings": 64,
}
# A step takes 5 ms, or 50 with a prompt or the plug-in. Requests numbered in COMPILES leave a file in Triton's cache.
VLLM = """
import os, pathlib, time
from types import SimpleNamespace as Fields

__version__, SamplingParams, sampling_params = "0.0", Fields, Fields(RequestOutputKind=Fields(DELTA=1))

class LLM:
    def __init__(self, model, **options):
        assert options["max_num_batched_tokens"] == 32 and not options["enable_prefix_caching"]
        self.llm_engine, self.engine_core, self.left, self.prompted = self, Fields(shutdown=bool), {}, False
        self.model_config = Fields(get_vocab_size=lambda: 64)

    def add_request(self, name, prompt, sampling):
        self.left[name], self.prompted = sampling.max_tokens, True
        if int(name) in COMPILES:
            pathlib.Path(os.environ["TRITON_CACHE_DIR"], name).mkdir(parents=True)

    def collective_rpc(self, method, args=()):
        return [LAYERS if method == "plugin_layers" else float(os.environ["DISTINCT"])]

    def step(self):
        time.sleep(0.05 if self.prompted or os.environ["WUSTITE_VLLM"] == "all" else 0.005)
        outputs = [Fields(request_id=k, finished=n == 1, outputs=[Fields(token_ids=[0])]) for k, n in self.left.items()]
        self.left, self.prompted = {k: n - 1 for k, n in self.left.items() if n > 1}, False
        return outputs
"""


def start(
    folder: Path,
    compiles: list[int],
    *flags: str | Path,
    shape: dict[str, Any] = SHAPE,
    plugin_layers: dict[str, int] | None = None,
) -> subprocess.Popen[str]:
    """The first request of each run has a number that divides by 4. The first run is untimed."""
    shutil.copytree(Path(__file__).parents[2] / "peers", folder / "peers")
    model = {"input": 8, "output": 6, "step_tokens": 32, "loads": [[2, 4]]}
    suite = {"architecture": "", "vllm": {}, "experts": "num_experts" in shape}
    (folder / "workloads.json").write_text(json.dumps({"model": model, "model-tiny": suite}))
    (folder / "tiny.json").write_text(json.dumps(shape))
    (folder / "peer/vllm").mkdir(parents=True)
    (folder / "peer/vllm/__init__.py").write_text(f"COMPILES, LAYERS = {compiles}, {plugin_layers}\n{VLLM}")
    (folder / "peer/wustite_vllm-0.dist-info").mkdir()
    (folder / "peer/wustite_vllm-0.dist-info/METADATA").write_text("Name: wustite-vllm\nVersion: 0\n")
    paths = ["--shapes", folder, "--vllm", folder / "peer", "--json", folder / "times.json"]
    engine = [folder / "peers/model.py", PROGRAM, "model-tiny", "--device", "cpu"]
    script = engine if plugin_layers is None else [folder / "peers/model_plugin.py", "tiny"]
    command = [sys.executable, *script, *paths, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str], folder: Path) -> tuple[Any, str]:
    said = process.communicate(timeout=60)[0]
    (row,) = json.loads((folder / "times.json").read_text())["rows"]
    return row, said


@pytest.mark.parametrize("compiles", [[0], [4, 12]])
def test_a_row_has_two_runs_in_which_nothing_compiled(tmp_path: Path, compiles: list[int]) -> None:
    process = start(tmp_path, compiles)
    row, said = finish(process, tmp_path)
    assert (process.returncode, row["name"], row["failures"]) == (0, "tiny-b2", {})
    assert said.count("does not count") == len(compiles)
    (first,), (second,) = row["backends"]["vllm"]["orders"]
    assert min(first, second) >= 5e3
    assert row["backends"]["vllm"]["engine"]["tokens_per_second"] <= 24 / 0.15
    assert len(row["backends"]["wustite"]["orders"]) == 2


def test_a_row_is_void_if_vllm_keeps_compiling(tmp_path: Path) -> None:
    process = start(tmp_path, [4, 8, 12, 16, 20])
    row, _ = finish(process, tmp_path)
    assert (process.returncode, list(row["backends"])) == (1, ["wustite"])
    assert "void" in row["failures"]["vllm"]


@pytest.mark.parametrize(("distinct", "timed"), [(3.2, ["wustite", "vllm"]), (3.1, ["wustite"])])
def test_a_row_is_void_if_a_step_reads_few_experts(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, distinct: float, timed: list[str]
) -> None:
    """Two tokens that each take 2 of 64 experts at random read 3.94 of them."""
    monkeypatch.setenv("DISTINCT", str(distinct))
    experts = {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    row, _ = finish(start(tmp_path, [], shape=SHAPE | experts), tmp_path)
    assert list(row["backends"]) == timed
    assert row["backends"]["wustite"]["engine"]["distinct_experts"] > 3.15
    assert "vllm" in timed or "3.1 experts in a step, where uniform routing gives 3.9" in row["failures"]["vllm"]


def test_timing_waits_for_the_file(tmp_path: Path) -> None:
    process = start(tmp_path, [], "--wait-for", tmp_path / "go")
    assert "warm" in process.stdout.readline()
    time.sleep(1)
    assert process.poll() is None and not (tmp_path / "times.json").exists()
    (tmp_path / "go").touch()
    assert finish(process, tmp_path)[0]["failures"] == {}


def test_a_baseline_takes_the_place_of_vllm(tmp_path: Path) -> None:
    row, _ = finish(start(tmp_path, [], "--baseline", PROGRAM), tmp_path)
    assert {name: len(timed["orders"]) for name, timed in row["backends"].items()} == {"wustite": 2, "baseline": 2}


@pytest.mark.parametrize("together", [False, True])
def test_only_our_side_has_the_plugin(tmp_path: Path, together: bool) -> None:
    flags = ["--wait-for", tmp_path] if together else []
    row, _ = finish(start(tmp_path, [], *flags, plugin_layers={"linear": 4}), tmp_path)
    assert (row["suite"], row["name"], row["failures"]) == ("vllm", "tiny-b2", {})
    ours, stock = (min(row["backends"][name]["orders"])[0] for name in ("wustite", "vllm"))
    assert stock < 5e4 <= ours


def test_a_plugin_that_ran_no_layer_is_not_timed(tmp_path: Path) -> None:
    process = start(tmp_path, [], plugin_layers={})
    process.communicate(timeout=60)
    assert process.returncode == 1 and not (tmp_path / "times.json").exists()


def test_the_invariant_suite_times_each_mode_twice(tmp_path: Path) -> None:
    shutil.copytree(Path(__file__).parents[2] / "peers", tmp_path / "peers")
    model = {"input": 8, "output": 6, "step_tokens": 32, "loads": [[2, 4]]}
    (tmp_path / "workloads.json").write_text(json.dumps({"model": model}))
    (tmp_path / "tiny.json").write_text(json.dumps(SHAPE))
    program = tmp_path / "program"
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec {Path(PROGRAM).resolve()} "$@"\n')
    program.chmod(0o755)
    command = [sys.executable, tmp_path / "peers/model_invariant.py", program, tmp_path / "tiny.json"]
    subprocess.run([*command, "--device", "cpu", "--json", tmp_path / "times.json"], check=True)
    (row,) = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert (row["suite"], row["name"], list(row["backends"])) == ("invariant", "tiny-b2", ["wustite", "default"])
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ["--batch-invariant" in call for call in calls] == [True, False, False, True]
