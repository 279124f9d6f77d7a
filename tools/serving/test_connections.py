"""Clients that send too much, too slowly or nothing at all, and web pages."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pytest
import scripted
from launch import Server, serve, wait_for
from test_lifecycle import ENDLESS, SHORT

COMPLETIONS = "/v1/completions"
SLOW_SCHEMA = {"type": "object", "properties": {f"p{n}": {"type": "string", "maxLength": n} for n in range(1300)}}
# They differ, since equal ones would share a compilation.
SLOW_GRAMMARS = [{"prompt": "a", "max_tokens": 1, "guided_json": SLOW_SCHEMA | {"title": title}} for title in "abcd"]
LARGE = json.dumps({"prompt": "word " * 60_000}).encode().ljust(600_000)


def send(server: Server, body: bytes, length: int | None = None) -> socket.socket:
    """Starts a completion, and leaves its connection open."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: here\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def cpu_cost(server: Server, path: str, body: bytes) -> float:
    before = server.cpu_seconds()
    server.call(path, body)
    return server.cpu_seconds() - before


@pytest.mark.parametrize(
    ("path", "slow", "quick"),
    [
        ("/tokenize", [LARGE] * 4, {"prompt": "a"}),
        (COMPLETIONS, SLOW_GRAMMARS, {"prompt": "a", "guided_choice": ["b"]}),
    ],
    ids=["prompts", "schemas"],
)
def test_slow_requests_hold_up_no_other(scripted_server: Server, path: str, slow: Any, quick: dict[str, Any]) -> None:
    server, before = scripted_server, scripted_server.cpu_seconds()
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(server.call, path, body) for body in slow]
        wait_for(lambda: server.cpu_seconds() > before + 0.2, "the slow work to start")
        for _ in range(3):
            server.post(COMPLETIONS, **quick)
        assert sum(other.done() for other in others) <= 1
        assert {other.result()[0] for other in others} == {200}


def test_a_prompt_that_cannot_fit_is_not_tokenized_to_its_end(program: str, tmp_path: Path) -> None:
    scripted.write(tmp_path, context=30_000)
    body = json.dumps({"prompt": "word " * 96_000}).encode()
    with serve(program, "--model", tmp_path, "--device", "cpu", "--max-num-seqs", 1) as server:
        assert b"prompt alone exceeds the maximum context length" in server.call(COMPLETIONS, body)[1]
        assert cpu_cost(server, COMPLETIONS, body) < cpu_cost(server, "/tokenize", body) / 3


def test_work_for_clients_that_left_is_dropped(scripted_server: Server) -> None:
    server = scripted_server
    one, start = cpu_cost(server, "/tokenize", LARGE), server.cpu_seconds()
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(closing(server.connect())).request("POST", "/tokenize", LARGE)
    server.call("/tokenize", LARGE)
    assert server.cpu_seconds() - start < 8 * one


def test_unfinished_uploads_hold_bounded_memory(program: str, tiny: list[str]) -> None:
    with serve(program, *tiny, "--max-queue", 4) as server:
        before = server.host_memory_mib("VmRSS")
        with ExitStack() as stack:
            uploads = [stack.enter_context(send(server, b" " * ((4 << 20) - 1), 4 << 20)) for _ in range(200)]
            assert b" 429 " in uploads[-1].recv(64)
            assert server.call(COMPLETIONS, SHORT)[0] == 200
            assert server.host_memory_mib("VmHWM") - before < 160
        large = json.dumps(SHORT).encode().ljust(4 << 20)
        wait_for(lambda: server.call(COMPLETIONS, large)[0] == 200, "room for a large body")


@pytest.mark.parametrize(("size", "status"), [(480 << 10, b"200"), (512 << 10, b"200"), ((512 << 10) + 1, b"431")])
def test_headers_may_take_what_release_1_took(scripted_server: Server, size: int, status: bytes) -> None:
    head = b"GET /health HTTP/1.1\r\nHost: here\r\nPadding: ".ljust(size - 4, b"x") + b"\r\n\r\n"
    with socket.create_connection(("127.0.0.1", scripted_server.port), timeout=60) as connection:
        connection.sendall(head)
        assert connection.makefile("rb").readline().split()[1] == status


def test_clients_that_do_nothing_time_out(program: str, tiny: list[str]) -> None:
    with serve(program, *tiny, "--client-timeout", 1) as server, server.stream(**ENDLESS) as running:
        silent = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        with silent, send(server, b"{", 2) as unfinished, send(server, json.dumps(SHORT).encode()) as served:
            statuses = [connection.makefile("rb").read()[9:12] for connection in [silent, unfinished, served]]
        assert statuses == [b"", b"408", b"200"]
        assert all(running.readline() for _ in range(100))
    with serve(program, *tiny, "--client-timeout", 1) as server, server.stream(**ENDLESS, logprobs=20):
        server.wait_until_idle()
        assert server.metrics()["generated_tokens_total"] < 1 << 16


@pytest.mark.parametrize("trailer", [b"\r\n", b"GET /health HTTP/1.1\r\n\r\n"])
def test_a_client_that_leaves_after_more_bytes_is_cancelled(program: str, tiny: list[str], trailer: bytes) -> None:
    body = json.dumps(ENDLESS).encode()
    with serve(program, *tiny) as server:
        with send(server, body + trailer, len(body)):
            wait_for(lambda: server.metrics()["sequences_running"], "the answer to start")
        wait_for(lambda: server.metrics()['answers_total{reason="cancelled"}'], "it to be cancelled", seconds=10)


def test_sigterm_drains_with_standard_error_closed(program: str, tiny: list[str]) -> None:
    with serve(program, *tiny) as server:
        assert server.process.stderr
        server.process.stderr.close()
        with server.stream(prompt=[1], max_tokens=3000, unknown=1) as answer:
            server.process.send_signal(signal.SIGTERM)
            assert answer.read().count(b'"text_completion"') == 3000
        assert server.process.wait(10) == 0


def test_an_unknown_field_is_logged_once(program: str, tiny: list[str]) -> None:
    with serve(program, *tiny) as server:
        for _ in range(3):
            server.post(COMPLETIONS, **SHORT, **{"mood\n": "sunny"}, temperature=1, absent=None)
        server.process.terminate()
        warnings = [line for line in server.process.stderr or [] if "ignoring" in line]
        assert len(warnings) == 1 and r'"mood\n"' in warnings[0]


def test_only_listed_origins_may_call(program: str, tiny: list[str]) -> None:
    def allowed(server: Server, method: str, origin: str) -> tuple[int, str | None, str | None]:
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with closing(server.connect()) as connection:
            connection.request(method, COMPLETIONS, headers={"Origin": origin, **asks})
            reply = connection.getresponse()
            origins, headers = (reply.getheader(f"Access-Control-Allow-{what}") for what in ["Origin", "Headers"])
            return reply.status, origins, headers

    page = "https://chat.example"
    with serve(program, *tiny) as server:
        assert allowed(server, "OPTIONS", page) == (405, None, None)
    with serve(
        program, *tiny, "--api-key", "k", "--allowed-origins", "http://a.example,HTTPS://chat.example:443/"
    ) as s:
        assert allowed(s, "OPTIONS", page) == (200, page, "authorization")
        assert allowed(s, "POST", page)[:2] == (401, page)
        assert allowed(s, "OPTIONS", f"{page}.org")[1] is None
    with serve(program, *tiny, "--allowed-origins", "*") as server:
        assert allowed(server, "OPTIONS", page)[1] == "*"
    command = [program, "serve", *tiny, "--port", "0", "--allowed-origins", "chat.example"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "is not an origin" in done.stderr
