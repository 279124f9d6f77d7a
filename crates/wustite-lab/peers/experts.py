"""The suites of experts, from the router's logits to the summed output, against vLLM's Triton kernels."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from imports import vllm, vllm_on_path
from outcome import Spec
from quantized import BLOCK, FP8, LARGEST_FP8, activations
from timing import BF16, Backend, Call, Entry, Row, normal, worst_row

# Each call of a rotation has its own logits, and so finds its experts cold even where it shares their copy.
LOGITS, COPIES = 8, 4
# Either side may round the gated product to FP8, which keeps four bits of it.
FP8_LIMIT = 5e-2
ALPHA, CLAMP = 1.702, 7.0
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

# Takes an expert's number and its tokens, and gives its result in F32.
Expert = Callable[[int, torch.Tensor], torch.Tensor]


def router_logits(tokens: int, experts: int, top_k: int, skewed: bool) -> torch.Tensor:
    """Unit normal, with a gap below the chosen ones so that BF16 makes no tie there.

    A token takes an expert once at most, so skewed logits put a quarter of all choices on as few experts as can be.
    """
    logits = torch.randn(tokens, experts, device="cuda")
    if skewed:
        logits[:, : top_k // 4] = logits.amax(1, keepdim=True)
    chosen = logits.topk(top_k)
    return logits.scatter(1, chosen.indices, chosen.values + 1 / 16).to(BF16)


def clones(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    return [tensors, *(tuple(tensor.clone() for tensor in tensors) for _ in range(COPIES - 1))]


class Layer:
    """What the backends of one row share. The chosen experts' weights are a softmax of their logits."""

    def __init__(self, shape: Spec, tokens: int, skewed: bool) -> None:
        self.experts, self.top_k, self.hidden, self.width = (shape[k] for k in ("experts", "top_k", "hidden", "width"))
        self.x = activations(tokens, self.hidden)
        self.logits = [router_logits(tokens, self.experts, self.top_k, skewed) for _ in range(LOGITS)]
        self.out = torch.empty_like(self.x)

    def shapes(self) -> list[tuple[int, int, int]]:
        """Of the gate and up projections, and of the down projections."""
        return [(self.experts, 2 * self.width, self.hidden), (self.experts, self.hidden, self.width)]

    def plan(self, wustite: Any, **options: Any) -> Any:
        routing = wustite.Routing(self.experts, self.top_k, scores="softmax_of_chosen")
        sizes = len(self.x), self.hidden, self.width
        return wustite.Experts(BF16, *sizes, routing, device=self.x.device, constant_weights=True, **options)

    def call(self, plan: Any, weights: list[Any], **arguments: torch.Tensor) -> Backend:
        return Backend(
            lambda i: plan.run(self.x, *weights[i % COPIES], logits=self.logits[i], out=self.out, **arguments)
        )

    def packed(self, wustite: Any, name: str, layout: str, stored: list[tuple[torch.Tensor, ...]]) -> list[Any]:
        """Copies of both matrices, each from its codes and scales."""

        def pack(shape: tuple[int, int, int], codes: torch.Tensor, scales: torch.Tensor) -> Any:
            rows, weight_format = shape[0] * shape[1], wustite.WeightFormat(name)
            matrix = wustite.PackedWeights(BF16, rows, shape[2], weight_format, device=self.x.device)
            matrix.load(layout, codes.flatten(0, 1), scales=scales.flatten(0, 1))
            return matrix

        return [
            [pack(shape, *parts) for shape, parts in zip(self.shapes(), stored, strict=True)] for _ in range(COPIES)
        ]

    def reference(self, expert: Expert) -> torch.Tensor:
        chosen = self.logits[0].float().topk(self.top_k)
        weights, out = chosen.values.softmax(-1), torch.zeros_like(self.x, dtype=torch.float32)
        for number in chosen.indices.unique().tolist():
            tokens, places = (chosen.indices == number).nonzero(as_tuple=True)
            out[tokens] += weights[tokens, places, None] * expert(number, self.x[tokens].float())
        return out

    def row(
        self,
        expert: Expert,
        size: int,
        ours: Callable[[Any], Backend],
        peer: Callable[[], Backend],
        limit: float = 1e-2,
    ) -> Row:
        """`size` is the bytes of all the experts."""
        # Lazy, because the row is made again under the profiler, where the reference's launches would take long.
        expected = cache(partial(self.reference, expert))

        def error(call: Call) -> float:
            call(0).fill_(torch.nan)
            return worst_row(call(0), expected())

        used = sum(len(logits.topk(self.top_k).indices.unique()) for logits in self.logits) / LOGITS
        flops = 6 * len(self.x) * self.top_k * self.hidden * self.width
        return Row(int(size * used / self.experts), LOGITS, ours, {"triton": peer}, error, limit, flops)


@cache
def vllm_context() -> Any:
    """What vLLM's layers find in its engine. It stays in force for as long as it is cached."""
    config = vllm("config")
    vllm("v1.worker.workspace").init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
    with vllm_on_path():
        context = config.set_current_vllm_config(config.VllmConfig())
        context.__enter__()
    return context


def fused_moe(module: str = "") -> Any:
    vllm_context()
    return vllm(f"model_executor.layers.fused_moe{module}")


def triton_experts(layer: Layer, *tensors: torch.Tensor) -> Backend:
    """The kernel that vLLM's layer picks on Hopper. `tensors` are the two matrices, and then any scales of theirs."""
    config, silu = fused_moe(".config"), fused_moe(".activation").MoEActivation.SILU
    shape = config.FusedMoEConfig(
        num_experts=layer.experts,
        experts_per_token=layer.top_k,
        hidden_dim=layer.hidden,
        intermediate_size=layer.width,
        num_local_experts=layer.experts,
        num_logical_experts=layer.experts,
        activation=silu,
        device=layer.x.device,
        routing_method=config.RoutingMethodType.Renormalize,
        in_dtype=BF16,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )

    def kernel(*scales: torch.Tensor) -> Any:
        quant = config.FUSED_MOE_UNQUANTIZED_CONFIG
        if scales:
            quant = config.fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])
        prepare = fused_moe(".all2all_utils").maybe_make_prepare_finalize
        experts = fused_moe(".experts.triton_moe").TritonExperts(moe_config=shape, quant_config=quant)
        return fused_moe(".modular_kernel").FusedMoEKernel(
            prepare(moe=shape, quant_config=quant, allow_new_interface=True), experts
        )

    weights, route = clones(*tensors), fused_moe().fused_topk
    kernels = [kernel(*copy[2:]) for copy in weights]

    def call(i: int) -> Any:
        choices = route(layer.x, layer.logits[i], layer.top_k, True)[:2]
        return kernels[i % COPIES].apply(layer.x, *weights[i % COPIES][:2], *choices, silu, layer.experts, None, False)

    return Backend(call)


def swiglu(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = (x @ gate_up.float().T).chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up) @ down.float().T


def bf16(shape: Spec, tokens: int, skewed: bool) -> Row:
    layer = Layer(shape, tokens, skewed)
    gate_up, down = (normal(*sizes).mul_(sizes[2] ** -0.5) for sizes in layer.shapes())
    return layer.row(
        lambda number, x: swiglu(x, gate_up[number], down[number]),
        gate_up.nbytes + down.nbytes,
        lambda wustite: layer.call(layer.plan(wustite), clones(gate_up, down)),
        lambda: triton_experts(layer, gate_up, down),
    )


def fp8(shape: Spec, tokens: int, skewed: bool) -> Row:
    """With a scale for each block."""
    layer, deviation = Layer(shape, tokens, skewed), LARGEST_FP8 / 4

    def draw(experts: int, rows: int, inputs: int) -> tuple[torch.Tensor, ...]:
        codes = normal(experts, rows, inputs).mul_(deviation).clamp_(-LARGEST_FP8, LARGEST_FP8).to(FP8)
        scales = torch.rand(experts, rows // BLOCK, inputs // BLOCK, device=codes.device) + 0.5
        return codes, scales / (deviation * inputs**0.5)

    def expert(number: int, x: torch.Tensor) -> torch.Tensor:
        spread = [scales[number].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1) for _, scales in stored]
        return swiglu(x, *(codes[number].float() * each for (codes, _), each in zip(stored, spread, strict=True)))

    def ours(wustite: Any) -> Backend:
        plan = layer.plan(wustite, weight_format=wustite.WeightFormat("fp8_block"))
        return layer.call(plan, layer.packed(wustite, "fp8_block", "fp8", stored))

    stored = [draw(*sizes) for sizes in layer.shapes()]
    (gate_up, gate_up_scales), (down, down_scales) = stored
    peer = partial(triton_experts, layer, gate_up, down, gate_up_scales, down_scales)
    return layer.row(expert, sum(part.nbytes for parts in stored for part in parts), ours, peer, FP8_LIMIT)


def mxfp4(shape: Spec, tokens: int) -> Row:
    """As gpt-oss has them: with biases, and a clamped gate in the even rows."""
    layer = Layer(shape, tokens, skewed=False)
    values = torch.tensor(E2M1 + [-value for value in E2M1], device=layer.x.device)

    def draw(experts: int, rows: int, inputs: int) -> tuple[torch.Tensor, ...]:
        draw_bytes = partial(torch.randint, dtype=torch.uint8, device=layer.x.device)
        return draw_bytes(0, 256, (experts, rows, inputs // 2)), draw_bytes(119, 122, (experts, rows, inputs // 32))

    def project(which: int, number: int, x: torch.Tensor) -> torch.Tensor:
        codes, exponents = (part[number] for part in stored[which])
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
        matrix = values[nibbles] * (exponents.float() - 127).exp2().repeat_interleave(32, 1)
        result: torch.Tensor = x @ matrix.T + biases[which][number]
        return result

    def expert(number: int, x: torch.Tensor) -> torch.Tensor:
        both = project(0, number, x)
        gate, up = both[:, ::2].clamp(max=CLAMP), both[:, 1::2].clamp(-CLAMP, CLAMP)
        return project(1, number, (up + 1) * gate * (ALPHA * gate).sigmoid())

    def ours(wustite: Any) -> Backend:
        options = {"clamped_gate": (ALPHA, CLAMP), "interleaved": True, "bias": True}
        plan = layer.plan(wustite, weight_format=wustite.WeightFormat("mxfp4"), **options)
        weights = layer.packed(wustite, "mxfp4", "mxfp4", stored)
        return layer.call(plan, weights, gate_up_bias=biases[0], down_bias=biases[1])

    def triton() -> Backend:
        forward = fused_moe(".experts.gpt_oss_triton_kernels_moe").triton_kernel_moe_forward
        oracle, configure = fused_moe(".oracle.mxfp4"), fused_moe(".config").mxfp4_w4a16_moe_quant_config

        def swizzled() -> tuple[Any, Any, Any]:
            (gate_up, gate_up_scales), (down, down_scales) = ([part.clone() for part in parts] for parts in stored)
            # vLLM deletes these from the layer that it converts.
            module = torch.nn.Module()
            module.w13_weight, module.w2_weight = gate_up, down
            module.w13_weight_scale, module.w2_weight_scale = gate_up_scales, down_scales
            gate_up, down, *rest = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
                oracle.Mxfp4MoeBackend.TRITON, module, gate_up, down, gate_up_scales, down_scales, *biases
            )
            return gate_up, down, configure(*rest)

        weights = [swizzled() for _ in range(COPIES)]

        def call(i: int) -> Any:
            gate_up, down, quant = weights[i % COPIES]
            return forward(layer.x, gate_up, down, layer.logits[i], layer.top_k, True, quant_config=quant)

        return Backend(call)

    stored, biases = [draw(*sizes) for sizes in layer.shapes()], [normal(*sizes[:2]) / 4 for sizes in layer.shapes()]
    return layer.row(expert, sum(part.nbytes for parts in stored for part in parts), ours, triton)


def entries(workloads: Spec) -> Iterator[Entry]:
    section = workloads["experts"]
    for suite, sizes in {"moe": section["tokens"], "moe-skewed": section["skewed_tokens"]}.items():
        for experts, width in section["shapes"]:
            for row in (bf16, fp8):
                for tokens in sizes:
                    make = partial(row, section | {"experts": experts, "width": width}, tokens, suite != "moe")
                    yield suite, f"e{experts}w{width}-{row.__name__}-t{tokens}", make
    shape = section["mxfp4"]
    for tokens in shape["tokens"]:
        yield "moe-mxfp4", f"{shape['name']}-t{tokens}", partial(mxfp4, shape, tokens)
