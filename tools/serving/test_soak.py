"""2,000 requests, good and bad, on SmolLM2."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from launch import SMOL, Server, serve

ROUNDS = 10
CLIENTS = 32
CONTEXT = 256
MAX_GROWTH_MIB = 6
WORDS = ["the", "sea", "is", "café", "🙂", "blue", "and", "why", "seven", "night"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# Each with its status, and what its message must say.
BAD: list[tuple[str, Any, int, str]] = [
    (COMPLETIONS, b'{"prompt": "a', 400, "not valid JSON"),
    (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
    (COMPLETIONS, b"[" * 10_000, 400, "not valid JSON"),
    (COMPLETIONS, '{"prompt": "a"}'.encode("utf-16"), 400, "UTF-8"),
    (COMPLETIONS, b"[]", 400, "JSON object"),
    (CHAT, b"", 400, "body is empty"),
    (COMPLETIONS, {"prompt": ""}, 400, "prompt is empty"),
    (COMPLETIONS, {"prompt": []}, 400, "prompt is empty"),
    (COMPLETIONS, {"prompt": ["a", ""]}, 400, "prompt is empty"),
    (CHAT, {"messages": [{"role": "user", "content": ""}]}, 400, "empty"),
    (COMPLETIONS, {"prompt": [1] * CONTEXT}, 400, "maximum context length"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * CONTEXT}]}, 400, "maximum context length"),
    (COMPLETIONS, {"prompt": "a " * 50_000}, 400, "bytes of text"),
    (COMPLETIONS, b'{"prompt": "' + b"a" * (5 << 20) + b'"}', 413, "4 MiB"),
    (COMPLETIONS, {"prompt": [10**6]}, 400, "outside the vocabulary"),
    (COMPLETIONS, {"prompt": [-1]}, 400, "prompt must be"),
    (CHAT, {"prompt": "a"}, 400, "messages is missing"),
]


def good(server: Server, dice: random.Random) -> None:
    text, samples, tokens = " ".join(dice.choices(WORDS, k=2)), dice.choice([1, 1, 1, 2]), dice.randint(1, 2)
    path = COMPLETIONS
    prompt: dict[str, Any] = {"prompt": dice.choice([text, [dice.randrange(49152)]])}
    if dice.random() < 0.1:
        path, prompt = CHAT, {"messages": [{"role": "user", "content": text}]}
    body: dict[str, Any] = {"n": samples, "max_tokens": tokens, "ignore_eos": True, "stream": dice.random() < 0.5}
    status, reply = server.call(path, {**body, **prompt, "stream_options": {"include_usage": True}})
    assert status == 200, reply
    if body["stream"]:
        *_, reply, done = (line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: "))
        assert done == b"[DONE]"
    assert json.loads(reply)["usage"]["completion_tokens"] == samples * tokens


def bad(server: Server, dice: random.Random) -> None:
    path, body, expected, cause = dice.choice(BAD)
    status, reply = server.call(path, body)
    assert status == expected and cause in json.loads(reply)["error"]["message"], reply


def leaves_while_streaming(server: Server, dice: random.Random) -> None:
    with server.stream(prompt=dice.choice(WORDS), max_tokens=CONTEXT - 8, n=dice.randint(1, 2)) as answer:
        answer.readline()


def leaves_at_once(server: Server, dice: random.Random) -> None:
    """Hangs up after the request, or partway through it."""
    body = json.dumps({"prompt": "the", "max_tokens": CONTEXT - 8, "ignore_eos": True})
    with closing(server.connect()) as connection:
        connection.request("POST", COMPLETIONS, dice.choice([body, body[:9]]), {"Content-Length": str(len(body))})


ROUND = [good] * 80 + [bad] * 90 + [leaves_while_streaming] * 15 + [leaves_at_once] * 15


def test_good_requests_are_answered_and_nothing_is_left_behind(program: str) -> None:
    # The cache is small enough to be all in use, and so in memory, from the first round.
    flags = ["--max-model-len", str(CONTEXT), "--kv-cache-tokens", "512"]
    dice, memory, sent = random.Random(0), [], Counter[str]()
    with serve(program, "--model", SMOL, "--device", "cpu", *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(ROUNDS):
            kinds = dice.sample(ROUND, len(ROUND))
            for request in [pool.submit(kind, server, random.Random(dice.random())) for kind in kinds]:
                request.result()
            server.wait_until_idle()
            sent.update(kind.__name__ for kind in kinds)
            memory.append(server.host_memory_mib("VmRSS"))
        metrics = server.metrics()
        assert server.call("/health")[0] == 200

    print(dict(sent), "MiB after each round:", [round(mib, 1) for mib in memory])
    assert metrics["kv_pages_used"] == metrics['answers_total{reason="error"}'] == 0
    assert metrics['answers_total{reason="cancelled"}'] >= sent["leaves_while_streaming"]
    # The allocator's arenas take about a thousand requests to reach their size.
    settled = memory[ROUNDS // 2 :]
    assert max(settled) - settled[0] < MAX_GROWTH_MIB
