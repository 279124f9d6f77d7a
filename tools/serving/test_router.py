"""Two replicas behind vllm-router, set up as docs/server.md says."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
from launch import SMOL, Server, bench, serve, wait_for

REPLICA = ["--model", SMOL, "--device", "cpu", "--kv-cache-tokens", "1024"]
ANSWERED = 'responses_total{status="200"}'


@contextmanager
def route_to(*replicas: Server) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as metrics:
        port, metrics_port = api.getsockname()[1], metrics.getsockname()[1]
    command = [sys.executable, "-m", "vllm_router.launch_router", "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-urls", *(replica.url for replica in replicas)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    # Below the router's five tries, so that no request can spend them all on a replica that has stopped.
    command += ["--cb-failure-threshold", "3"]
    with subprocess.Popen(command, text=True) as process:
        router = Server(process, port, "router")

        def is_ready() -> bool:
            assert process.poll() is None
            try:
                return router.call("/health")[0] == 200
            except ConnectionError:
                return False

        try:
            wait_for(is_ready, "the router")
            yield router.url
        finally:
            process.kill()


def ask(client: openai.OpenAI, stream: bool) -> str | None:
    create = client.chat.completions.create
    question: openai.types.chat.ChatCompletionUserMessageParam = {"role": "user", "content": "Capital of France?"}
    if stream:
        chunks = create(model=SMOL, messages=[question], temperature=0, max_tokens=4, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return create(model=SMOL, messages=[question], temperature=0, max_tokens=4).choices[0].message.content


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_requests_go_on_after_one_replica_stops(program: str, client: openai.OpenAI, how: str) -> None:
    expected = ask(client, stream=False)
    with serve(program, *REPLICA) as first, serve(program, *REPLICA) as second, route_to(first, second) as url:
        routed = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(ask, [routed] * 4, [True, False] * 2)) == {expected}
            assert first.metrics()[ANSWERED] == second.metrics()[ANSWERED] == 2
            # A crash loses the streams that are under way; a drain loses nothing.
            answers = pool.map(ask, [routed] * 12, [how == "terminate", False] * 6)
            wait_for(lambda: first.metrics()["sequences_running"], "the first replica to be busy")
            getattr(first.process, how)()
            assert set(answers) == {expected}
            assert first.process.wait(10) == (0 if how == "terminate" else -9)
            assert set(pool.map(ask, [routed] * 4, [True, False] * 2)) == {expected}
        flags = ["--chat", "--model", SMOL, "--input-len", "4", "--output-len", "2", "--num-prompts", "2"]
        assert bench(program, "--url", url, *flags)["output_tokens"] == 4
