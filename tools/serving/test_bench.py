"""`wustite bench --url`, and the load measurement that is built on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from launch import Server, bench, serve

LENGTHS = ["--vocab-size", "256", "--input-len", "20", "--output-len", "5"]
# Stands in for vLLM's server, by running ours where that was to listen.
STAND_IN = """
import os, sys
assert "--skip-tokenizer-init" in sys.argv and os.environ["HF_HUB_OFFLINE"] == "1"
assert os.environ["WUSTITE_VLLM"] == "0"
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
place = ["--model", given["--model"] + "/config.json", "--host", given["--host"], "--port", given["--port"]]
os.execv(PROGRAM, [PROGRAM, "serve", "--device", "cpu", "--max-num-seqs", "8", *place])
"""


@pytest.mark.parametrize(
    "load", [["--concurrency", "3"], ["--concurrency", "3", "--waves"], ["--rate", "40", "--top-k", "5"]]
)
def test_counts_agree_with_the_server(program: str, tiny: list[str], load: list[str]) -> None:
    with serve(program, *tiny, "--api-key", "k") as server:
        report = bench(program, "--url", f"{server.url}/v1/", "--api-key", "k", "--num-prompts", 20, *LENGTHS, *load)
        server.wait_until_idle()
        metrics = server.metrics()
    assert (report["model"], report["requests"], report["failed_requests"]) == ("tiny", 20, 0)
    assert report["short_answers"] == 0
    assert report["input_tokens"] == metrics["prompt_tokens_total"] == 400
    assert report["output_tokens"] == metrics["generated_tokens_total"] == 100
    assert report["ttft_ms"]["mean"] >= metrics["time_to_first_token_seconds_sum"] / 20 * 1000
    assert report["rate"] is None or report["seconds"] > 0.25


def test_a_config_file_gives_the_prompts_of_the_offline_bench(program: str, tiny: list[str]) -> None:
    load = ["--model", tiny[1], "--input-len", "40", "--output-len", "9", "--min-output-len", "1", "--seed", "3"]
    with serve(program, *tiny) as server:
        served = bench(program, "--url", server.url, *load)
    offline = bench(program, "--device", "cpu", *load)
    # The lengths are drawn between the prompts' tokens, and a token past the vocabulary would be refused.
    assert all(served[count] == offline[count] for count in ("requests", "input_tokens", "output_tokens"))


def test_chat_prompts_have_the_length_asked_for(program: str, server: Server) -> None:
    flags = ["--url", server.url, "--chat", "--num-prompts", "1", "--output-len", "2", "--input-len"]
    short, long = (bench(program, *flags, length) for length in (10, 30))
    assert (long["input_tokens"] - short["input_tokens"], long["output_tokens"]) == (20, 2)


def test_failures_are_reported(program: str, tiny: list[str]) -> None:
    def error(*flags: str) -> str:
        done = subprocess.run([program, "bench", "--url", server.url, *flags], capture_output=True, text=True)
        assert done.returncode and not done.stdout
        return done.stderr

    with serve(program, *tiny) as server:
        assert "4 of 4 requests failed; the first: 400 Bad Request: token id" in error()
        assert "this server has tiny" in error("--model", "another")
        assert "timeout" in error(*LENGTHS[:4], "--output-len", "100000", "--num-prompts", "1", "--timeout", "1")
        assert "--no-graphs" in error("--no-graphs")
        assert "--concurrency" in error("--rate", "1", "--concurrency", "2")
    assert f"cannot list the models at {server.url}/v1/models" in error()
    assert f"no answer from {server.url}/v1/completions" in error("--model", "tiny")


@pytest.mark.parametrize("servers", [1, 2])
def test_the_load_measurement_runs_and_plots(program: str, tiny: list[str], tmp_path: Path, servers: int) -> None:
    folder, result, picture = Path(__file__).parent, tmp_path / "load.json", tmp_path / "load.svg"
    flags = ["--device", "cpu", "--concurrency", "1", "4", *LENGTHS[2:], "--json", str(result)]
    if servers == 2:
        entry = tmp_path / "vllm/entrypoints/openai/api_server.py"
        entry.parent.mkdir(parents=True)
        entry.write_text(f"PROGRAM = {program!r}{STAND_IN}")
        (tmp_path / "vllm/__init__.py").touch()
        flags += ["--vllm", str(tmp_path)]
    command = [sys.executable, str(folder / "load.py"), program, tiny[1], *flags]
    subprocess.run(command, env=os.environ | {"WUSTITE_VLLM": "all"}, check=False)
    checks = json.loads(result.read_text())["checks"]
    # So small a model is bound by HTTP, so its speed says nothing.
    assert [passed for name, passed in checks.items() if "5%" not in name] == [True] * (3 if servers == 1 else 7)
    table = subprocess.check_output([sys.executable, folder / "plot.py", result, picture], text=True)
    assert len(table.splitlines()) == 2 + 2 * servers and picture.read_text().count("<circle") == 8 * servers
