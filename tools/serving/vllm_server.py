"""Runs vLLM's server on loopback with random weights, set up as in the lab's suites of whole models."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch import Server, wait_for

LAB = Path(__file__).parents[2] / "crates/wustite-lab"
sys.path.append(str(LAB / "peers"))
from model_vllm import CACHES, ENVIRONMENT  # noqa: E402

START_SECONDS = 1200


@dataclass
class Vllm:
    server: Server
    caches: Path

    def compiled(self) -> set[Path]:
        """All that its compilers have written so far."""
        return set(self.caches.rglob("*"))

    def call_worker(self, method: str, *arguments: int) -> Any:
        """Calls a method of `model_routes.Routes`."""
        return self.server.post("/collective_rpc", method=method, args=arguments)["results"][0]

    def version(self) -> str:
        status, reply = self.server.call("/version")
        return str(json.loads(reply)["version"]) if status == 200 else "unknown"


def workload_of(shape: Path) -> dict[str, Any]:
    workloads = json.loads((LAB / "workloads.json").read_text())
    return dict(workloads["model"] | workloads.get(f"model-{shape.stem}", {}))


def flags(workload: dict[str, Any]) -> Iterator[str]:
    settings = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "no_enable_prefix_caching": True,
        "disable_uvicorn_access_log": True,
        "max_num_batched_tokens": workload["step_tokens"],
        **({"worker_extension_cls": "model_routes.Routes"} if workload.get("experts") else {}),
        **workload.get("vllm", {}),
    }
    for name, value in settings.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def is_up(server: Server) -> bool:
    if server.process.poll() is not None:
        sys.exit(f"error: vLLM's server ended as it started (exit status {server.process.returncode})")
    try:
        return server.call("/health")[0] == 200
    except (OSError, http.client.HTTPException):
        return False


@contextmanager
def serve_vllm(folder: Path, shape: Path, kept_caches: Path | None) -> Iterator[Vllm]:
    """`folder` is where vLLM is installed. It has left the GPU when the block ends."""
    if not (folder / "vllm").is_dir():
        sys.exit(f"error: vLLM is not installed in {folder}; see --vllm")
    folder, workload, config = folder.resolve(), workload_of(shape), json.loads(shape.read_text())
    if "architecture" in workload:
        config["architectures"] = [workload["architecture"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        model, caches = Path(scratch, "model"), kept_caches.resolve() if kept_caches else Path(scratch, "caches")
        model.mkdir()
        (model / "config.json").write_text(json.dumps(config))
        environment = os.environ | ENVIRONMENT | {name: str(caches / name) for name in CACHES}
        environment["PYTHONPATH"] = f"{folder}{os.pathsep}{LAB / 'peers'}"
        environment["PATH"] += f"{os.pathsep}{folder / 'bin'}"
        # This opens /collective_rpc.
        environment["VLLM_SERVER_DEV_MODE"] = "1"
        # The peer is stock vLLM, even in a shell that has turned our plug-in on.
        environment["WUSTITE_VLLM"] = "0"
        place = ["--model", str(model), "--host", "127.0.0.1", "--port", str(port)]
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *place, *flags(workload)]
        with subprocess.Popen(command, env=environment, text=True, start_new_session=True) as process:
            try:
                vllm = Vllm(Server(process, port, "vLLM"), caches)
                wait_for(lambda: is_up(vllm.server), "vLLM's server to start", START_SECONDS)
                if workload.get("experts"):
                    vllm.call_worker("spread_routes")
                yield vllm
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                # Its engine is a process of its own.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
