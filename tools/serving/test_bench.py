"""`wustite bench --url`, and the load measurement that is built on it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from launch import Server, bench, serve

LENGTHS = ["--vocab-size", "256", "--input-len", "20", "--output-len", "5"]


@pytest.mark.parametrize("load", [["--concurrency", "3"], ["--rate", "40", "--top-k", "5"]])
def test_counts_agree_with_the_server(program: str, tiny: list[str], load: list[str]) -> None:
    with serve(program, *tiny, "--api-key", "k") as server:
        report = bench(program, "--url", f"{server.url}/v1/", "--api-key", "k", "--num-prompts", 20, *LENGTHS, *load)
        server.wait_until_idle()
        metrics = server.metrics()
    assert (report["model"], report["requests"], report["failed_requests"]) == ("tiny", 20, 0)
    assert report["input_tokens"] == metrics["prompt_tokens_total"] == 400
    assert report["output_tokens"] == metrics["generated_tokens_total"] == 100
    assert report["ttft_ms"]["mean"] >= metrics["time_to_first_token_seconds_sum"] / 20 * 1000
    assert report["rate"] is None or report["seconds"] > 0.25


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


def test_the_load_measurement_runs_and_plots(program: str, tiny: list[str], tmp_path: Path) -> None:
    folder, result, picture = Path(__file__).parent, tmp_path / "load.json", tmp_path / "load.svg"
    flags = ["--device", "cpu", "--concurrency", "1", "4", *LENGTHS[2:], "--json", str(result)]
    subprocess.run([sys.executable, folder / "load.py", program, tiny[1], *flags], check=False)
    checks = json.loads(result.read_text())["checks"]
    # So small a model is bound by HTTP, so its speed says nothing.
    assert [passed for name, passed in checks.items() if "5%" not in name] == [True] * 3
    table = subprocess.check_output([sys.executable, folder / "plot.py", result, picture], text=True)
    assert len(table.splitlines()) == 4 and picture.read_text().count("<circle") == 8
