"""The native operators.

In a list of arrays, "float" is the plan's ``dtype``, or for a function the one type that its arrays share: bfloat16
or float16, and on the CPU and in some operators float32. "int" is int32 or int64.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, SupportsFloat, TypeAlias, TypedDict, TypeVar, final, type_check_only

from typing_extensions import Self, disjoint_base

__all__ = [
    "VERSION",
    "Append",
    "Argmax",
    "Attention",
    "DeltaRule",
    "DraftVerifier",
    "Experts",
    "Gemm",
    "Graph",
    "GraphRegistry",
    "KvPager",
    "PackedWeights",
    "Rope",
    "Router",
    "Routing",
    "Sampler",
    "SequenceId",
    "WeightFormat",
    "check",
    "embedding",
    "gated_activation",
    "merge_states",
    "rms_norm",
    "scale",
]

@type_check_only
class Array(Protocol):
    """A PyTorch tensor, a NumPy array, or anything else with DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...

_A = TypeVar("_A", bound=Array)
# A name such as "bfloat16", or a dtype of PyTorch's or NumPy's.
_DType: TypeAlias = object
# "cpu", "cuda", "cuda:N", N or a torch.device.
_Device: TypeAlias = object
_Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]
_WeightLayout: TypeAlias = Literal[
    "unquantized", "fp8", "compressed_int4", "gptq", "gptq_v2", "awq", "mxfp4", "nvfp4", "compressed_nvfp4"
]

VERSION: str

def check() -> None:
    """Raises ``MetadataError`` if work that has finished on a GPU was rejected."""

def rms_norm(
    x: _A,
    weight: Array,
    *,
    epsilon: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    accumulate: bool = False,
    residual: Array | None = None,
    out: _A | None = None,
) -> _A:
    """RMSNorm over the last dimension. With ``residual``, first adds ``x`` to it in place, and normalises the sum.

    Arrays:
        x, residual, out: float [width], [rows, width] or [tokens, heads, width]
        weight: float [width]
    """

def scale(x: _A, *, factor: float = 1.0, soft_cap: float | None = None, out: _A | None = None) -> _A:
    """``factor * x``, or ``soft_cap * tanh(factor * x / soft_cap)``.

    Arrays:
        x, out: float [rows, width]
    """

def gated_activation(gate: _A, up: Array, *, activation: _Activation = "silu", out: _A | None = None) -> _A:
    """``activation(gate) * up``.

    Arrays:
        gate, up, out: float [rows, width], or for the sigmoid also [tokens, heads, width]
    """

def embedding(ids: Array, table: _A, *, out: _A | None = None) -> _A:
    """``table[ids]``.

    Arrays:
        ids: int [tokens]
        table: float [vocabulary, width]
        out: float [tokens, width]
    """

def merge_states(
    first: _A,
    first_lse: _A,
    second: Array,
    second_lse: Array,
    *,
    lse_base_2: bool = False,
    out: _A | None = None,
    out_lse: _A | None = None,
) -> tuple[_A, _A]:
    """Merges two results of attention over different keys, and returns ``(out, out_lse)``.

    Arrays:
        first, second, out: float [tokens, heads, head_dim]
        first_lse, second_lse, out_lse: float32 [tokens, heads]
    """

@disjoint_base
class DeltaRule:
    def __new__(
        cls,
        dtype: _DType,
        key_heads: int,
        value_heads: int,
        head_dim: int,
        *,
        device: _Device,
        max_requests: int = 256,
        max_tokens: int = 8192,
        longest_request: int | None = None,
        layout: Literal["plain", "journaled"] = "plain",
        scale: float | None = None,
        epsilon: float = 1e-6,
        normalize: bool = True,
        batch_invariant: bool = False,
    ) -> Self: ...
    @property
    def state_shape(self) -> tuple[int, int, int]: ...
    @property
    def history_shape(self) -> tuple[int, int]: ...
    def update(self, query_indptr: Array, sources: Array, destinations: Array, slots: int) -> None:
        """Starts a step in which request r goes from slot ``sources[r]`` to ``destinations[r]``, in pools of ``slots``.

        Arrays:
            query_indptr: int [requests + 1]
            sources: int [requests], where -1 starts from zero
            destinations: int [requests], where -1 is padding
        """
    def run(
        self,
        qkv: Array,
        z: _A,
        a: Array,
        b: Array,
        conv: Array,
        a_log: Array,
        dt_bias: Array,
        norm: Array,
        states: Array,
        history: Array,
        *,
        out: _A | None = None,
    ) -> _A:
        """Runs one layer, from its projections to the gated norm.

        Arrays:
            qkv: float [tokens, channels], where channels = (2 * key_heads + value_heads) * head_dim
            z, out: float [tokens, value_heads * head_dim]
            a, b: float [tokens, value_heads]
            conv: float [channels, 4]
            a_log, dt_bias: float or float32 [value_heads]
            norm: float or float32 [head_dim]
            states: float32 [slots, *state_shape], written
            history: float [slots, *history_shape], written
        """
    def run_recurrence(
        self, q: Array, k: Array, v: _A, log_decay: Array, beta: Array, states: Array, *, out: _A | None = None
    ) -> _A:
        """Runs the recurrence alone.

        Arrays:
            q, k: float [tokens, key_heads * head_dim]
            v, out: float [tokens, value_heads * head_dim]
            log_decay, beta: float32 [tokens, value_heads]
            states: float32 [slots, *state_shape], written
        """
    def run_convolution(self, qkv: _A, conv: Array, history: Array, *, out: _A | None = None) -> _A:
        """Runs the convolution and its SiLU alone. The arrays are those of ``run``, and ``out`` is like ``qkv``."""

@disjoint_base
class Attention:
    def __new__(
        cls,
        dtype: _DType,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        device: _Device,
        page_size: int | None = 16,
        max_requests: int = 256,
        max_tokens: int = 16384,
        max_page_ids: int = 1048576,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        lse_base_2: bool = False,
        batch_invariant: bool = False,
        algorithm: Literal["warps", "warpgroups"] | None = None,
        cache_dtype: _DType | None = None,
        value_dim: int | None = None,
        latent: int | None = None,
        trees: bool = False,
        longest_query: int | None = None,
        output_gate: bool = False,
    ) -> Self: ...
    def update_csr(
        self,
        query_indptr: Array,
        page_indptr: Array,
        page_ids: Array,
        last_page_lengths: Array,
        pool_pages: int,
        *,
        parents: Array | None = None,
    ) -> None:
        """Starts a step in which request r has the pages ``page_ids[page_indptr[r]:page_indptr[r + 1]]``.

        Arrays:
            query_indptr, page_indptr: int [requests + 1]
            page_ids: int [at most max_page_ids]
            last_page_lengths: int [requests]
            parents: int [tokens]
        """
    def update_block_table(
        self, query_indptr: Array, table: Array, kv_lengths: Array, pool_pages: int, *, parents: Array | None = None
    ) -> None:
        """Starts a step in which request r has ``kv_lengths[r]`` keys on the pages ``table[r]``.

        Arrays:
            query_indptr: int [requests + 1]
            table: int [requests, width], of at most max_page_ids elements
            kv_lengths: int [requests]
            parents: int [tokens]
        """
    def update_ragged(
        self, query_indptr: Array, kv_indptr: Array, kv_tokens: int, *, parents: Array | None = None
    ) -> None:
        """Starts a step in which request r has the keys ``kv_indptr[r]:kv_indptr[r + 1]``, for ``page_size=None``.

        Arrays:
            query_indptr, kv_indptr: int [requests + 1]
            parents: int [tokens]
        """
    def run(
        self,
        queries: _A,
        keys: Array,
        values: Array,
        *,
        sinks: Array | None = None,
        lse: Array | None = None,
        out: _A | None = None,
        key_scales: Array | None = None,
        value_scales: Array | None = None,
        gate: Array | None = None,
    ) -> _A:
        """Attends for one layer.

        Arrays:
            queries: float [tokens, query_heads, head_dim]
            keys: cache_dtype [pages, page_size, kv_heads, head_dim], or [kv_tokens, kv_heads, head_dim]
            values: like the keys, with heads of value_dim
            sinks: float32 [query_heads]
            lse: float32 [tokens, query_heads], written
            out: float [tokens, query_heads, value_dim]
            key_scales, value_scales: float32 [1] or [kv_heads], for an FP8 cache
            gate: like out, for a plan with output_gate
        """

@disjoint_base
class Rope:
    def __new__(
        cls,
        dtype: _DType,
        head_dim: int,
        *,
        device: _Device,
        theta: float | None = None,
        rotary_dim: int | None = None,
        interleaved: bool = False,
        scaling: Mapping[str, Any] | None = None,
    ) -> Self: ...
    def run(
        self,
        positions: Array,
        q: Array,
        k: Array,
        *,
        table: Array | None = None,
        q_weight: Array | None = None,
        k_weight: Array | None = None,
        epsilon: float = 1e-6,
        norm_weight_offset: float = 0.0,
    ) -> None:
        """Rotates ``q`` and ``k`` in place, after an RMSNorm of each head if there are weights.

        Arrays:
            positions: int [tokens]
            q, k: float [tokens, heads, head_dim], each with its own number of heads
            table: float or float32 [positions, rotary_dim], with the cosines and then the sines in each row
            q_weight, k_weight: float [head_dim]
        """

@disjoint_base
class Append:
    def __new__(
        cls,
        dtype: _DType,
        kv_heads: int,
        head_dim: int,
        *,
        device: _Device,
        page_size: int = 16,
        max_tokens: int = 16384,
        cache_dtype: _DType | None = None,
        latent: int | None = None,
    ) -> Self: ...
    def update(self, slots: Array, reference_counts: Array) -> None:
        """Starts a step. Each page that is written must have one reference, and no two tokens may share a slot.

        Arrays:
            slots: int [tokens], each ``page * page_size + offset``, or -1 for padding
            reference_counts: int [pages]
        """
    def update_without_counts(self, slots: Array, pool_pages: int) -> None:
        """As ``update``, for an engine with no counts to give. Only a slot outside the pool is rejected."""
    def run(
        self,
        k: Array,
        v: Array,
        keys: Array,
        values: Array,
        *,
        key_scales: Array | None = None,
        value_scales: Array | None = None,
    ) -> None:
        """Copies ``k`` and ``v`` to their slots.

        Arrays:
            k, v: float [tokens, kv_heads, head_dim]; for a latent cache, heads of head_dim - latent and of latent
            keys, values: cache_dtype [pages, page_size, kv_heads, head_dim], written; latent values have that width
            key_scales, value_scales: float32 [1] or [kv_heads], for an FP8 cache
        """
    def run_with_rope(
        self,
        rope: Rope,
        positions: Array,
        q: Array,
        k: Array,
        v: Array,
        keys: Array,
        values: Array,
        *,
        table: Array | None = None,
        q_weight: Array | None = None,
        k_weight: Array | None = None,
        epsilon: float = 1e-6,
        norm_weight_offset: float = 0.0,
        key_scales: Array | None = None,
        value_scales: Array | None = None,
    ) -> None:
        """In one kernel: rotates ``q`` in place as ``Rope.run`` does, and appends the rotated ``k``, and ``v``."""

@final
class WeightFormat:
    def __new__(
        cls,
        name: Literal["fp8", "fp8_block", "int4", "mxfp4", "nvfp4"],
        *,
        group: int | None = None,
        zero_points: bool = False,
    ) -> Self: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@disjoint_base
class PackedWeights:
    def __new__(
        cls, dtype: _DType, rows: int, in_features: int, weight_format: WeightFormat, *, device: _Device
    ) -> Self: ...
    def load(
        self,
        layout: _WeightLayout,
        codes: Array,
        *,
        scales: Array | None = None,
        zero_points: Array | None = None,
        group: int | None = None,
        global_scale: SupportsFloat | None = None,
        first_row: int = 0,
    ) -> None:
        """Repacks a checkpoint's arrays into the rows from ``first_row`` on, and waits for that.

        Arrays:
            codes, scales, zero_points: of the types and shapes that ``layout`` stores, which docs/quantization.md lists
        """
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def weight_format(self) -> WeightFormat: ...
    @property
    def nbytes(self) -> int: ...

@disjoint_base
class Gemm:
    def __new__(
        cls,
        dtype: _DType,
        max_rows: int,
        out_features: int,
        in_features: int,
        *,
        device: _Device,
        weight_dtype: _DType | None = None,
        output_dtype: _DType | None = None,
        norm_epsilon: float | None = None,
        bias: bool = False,
        activation: _Activation | None = None,
        accumulate: bool = False,
        constant_weights: bool = False,
        provider: Literal["native", "cublaslt"] | None = None,
        weight_format: WeightFormat | None = None,
        norm_weight_offset: float = 0.0,
        scale: float = 1.0,
        quantize_activations: bool = True,
        batch_invariant: bool = False,
    ) -> Self: ...
    def run(
        self,
        x: _A,
        w: Array | PackedWeights,
        *,
        norm: Array | None = None,
        bias: Array | None = None,
        out: _A | None = None,
    ) -> _A:
        """``x @ w.T``, with the plan's options.

        Arrays:
            x: float [rows, in_features]
            w: [out_features, in_features]; with an activation, the gate's rows and then as many others
            norm: [in_features]
            bias: a value for each row of ``w``
            out: output_dtype [rows, out_features]
        """
    @property
    def out_features(self) -> int: ...
    @property
    def quantizes_activations(self) -> bool: ...
    @property
    def provider(self) -> Literal["native", "cublaslt"]: ...
    @property
    def output_dtype(self) -> str: ...
    @property
    def accumulate(self) -> bool: ...

@final
class Routing:
    def __new__(
        cls,
        experts: int,
        top_k: int,
        *,
        scores: Literal["softmax", "softmax_of_chosen", "sigmoid"] = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        groups: int = 1,
        kept_groups: int = 1,
    ) -> Self: ...
    @property
    def experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...

@disjoint_base
class Router:
    def __new__(cls, routing: Routing, *, device: _Device) -> Self: ...
    def run(
        self,
        logits: _A,
        *,
        correction_bias: Array | None = None,
        expert_scales: Array | None = None,
        ids: _A | None = None,
        weights: _A | None = None,
    ) -> tuple[_A, _A]:
        """Returns each token's ``(ids, weights)``, best first.

        Arrays:
            logits: float32, bfloat16 or float16 [tokens, experts]
            correction_bias, expert_scales: float32 [experts]
            ids: int32 [tokens, top_k]
            weights: float32 [tokens, top_k]
        """
    @property
    def routing(self) -> Routing: ...

@disjoint_base
class Experts:
    def __new__(
        cls,
        dtype: _DType,
        max_tokens: int,
        hidden: int,
        width: int,
        routing: Routing,
        *,
        device: _Device,
        activation: _Activation | None = None,
        clamped_gate: tuple[float, float] | None = None,
        interleaved: bool = False,
        weight_dtype: _DType | None = None,
        weight_format: WeightFormat | None = None,
        bias: bool = False,
        norm_epsilon: float | None = None,
        norm_weight_offset: float = 0.0,
        shared_experts: int = 0,
        shared_gate: bool = False,
        local_experts: int | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        constant_weights: bool = False,
        quantize_activations: bool = True,
        batch_invariant: bool = False,
    ) -> Self: ...
    def run(
        self,
        x: _A,
        gate_up: Array | PackedWeights,
        down: Array | PackedWeights,
        *,
        logits: Array | None = None,
        correction_bias: Array | None = None,
        expert_scales: Array | None = None,
        ids: Array | None = None,
        weights: Array | None = None,
        live_tokens: Array | None = None,
        norm: Array | None = None,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        expert_map: Array | None = None,
        out: _A | None = None,
    ) -> _A:
        """Runs the layer, by ``logits`` or by ``ids`` and ``weights``. L counts the local and the shared experts.

        Arrays:
            x, out: float [tokens, hidden]; they may be one array
            gate_up: [L, 2 * width, hidden], or packed as [L * 2 * width, hidden]
            down: [L, hidden, width], or packed as [L * hidden, width]
            logits: float32, bfloat16 or float16 [tokens, experts], and one more column for a shared gate
            correction_bias, expert_scales: float32 [experts]
            ids: int [tokens, top_k], where -1 is skipped
            weights: float32 [tokens, top_k], and one more column for a shared gate
            live_tokens: int [1]; later rows are padding
            norm: [hidden]
            gate_up_bias, down_bias: [L, 2 * width] and [L, hidden]
            expert_map: int32 [experts], each a place among the local experts, or -1
        """
    @property
    def accumulate(self) -> bool: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def quantizes_activations(self) -> bool: ...

@disjoint_base
class Sampler:
    def __new__(
        cls,
        dtype: _DType,
        vocabulary: int,
        *,
        device: _Device,
        max_rows: int = 256,
        logit_processing: bool = False,
        probabilities: bool = False,
    ) -> Self: ...
    def run(
        self,
        logits: _A,
        seeds: Array,
        positions: Array,
        *,
        temperature: Array | float | None = None,
        top_k: Array | int | None = None,
        top_p: Array | float | None = None,
        min_p: Array | float | None = None,
        logprobs: Array | None = None,
        faults: Array | None = None,
        out: _A | None = None,
        history: Array | None = None,
        prompt_lengths: Array | None = None,
        lengths: Array | None = None,
        history_rows: Array | None = None,
        repetition: Array | float | None = None,
        presence: Array | float | None = None,
        frequency: Array | float | None = None,
        append: bool = False,
        bias_offsets: Array | None = None,
        bias_tokens: Array | None = None,
        bias_values: Array | None = None,
        masks: Array | None = None,
        mask_rows: Array | None = None,
        top_tokens: Array | None = None,
        top_logprobs: Array | None = None,
        top_counts: Array | None = None,
        probabilities: Array | None = None,
    ) -> _A:
        """Returns a token for each row. It depends on the row's seed and position, not on its place.

        Arrays:
            logits: float [rows, vocabulary]
            seeds: int64 or uint64 [rows]
            positions, top_k, top_counts, prompt_lengths, lengths, history_rows, mask_rows: int [rows]
            temperature, top_p, min_p, repetition, presence, frequency: float32 [rows]
            out: int [rows]; int32 if it is allocated
            logprobs: float32 [rows], written
            faults: int32 [rows], written
            history: int [rows, width], or any number of rows with ``history_rows``; written with ``append``
            bias_offsets: int [rows + 1]
            bias_tokens, bias_values: int and float32 [entries]
            masks: int32 [rows, ceil(vocabulary / 32)], or any number of rows with ``mask_rows``
            top_tokens, top_logprobs: int and float32 [rows, n] for n up to 32, written
            probabilities: float32 [rows, vocabulary], written
        """

@disjoint_base
class DraftVerifier:
    def __new__(cls, vocabulary: int, *, device: _Device, max_requests: int = 256) -> Self: ...
    def run(
        self,
        drafts: _A,
        target: Array,
        seeds: Array | None = None,
        positions: Array | None = None,
        *,
        draft_probabilities: Array | None = None,
        accepted: Array | None = None,
        faults: Array | None = None,
        out: _A | None = None,
    ) -> _A:
        """Returns each request's accepted drafts, one token of the target's, and then -1.

        Arrays:
            drafts: int [requests, n], where -1 ends a shorter chain
            target: float32 [requests, n + 1, vocabulary]; without ``seeds``, its tokens as int [requests, n + 1]
            seeds: int64 or uint64 [requests]
            positions: int [requests]
            draft_probabilities: float32 [requests, n, vocabulary]
            accepted, faults: int32 [requests], written
            out: int [requests, n + 1]; of the type of ``drafts`` if it is allocated
        """

@disjoint_base
class Argmax:
    def __new__(cls, dtype: _DType, vocabulary: int, *, device: _Device, max_rows: int = 256) -> Self: ...
    def run(self, logits: _A, *, out: _A | None = None) -> _A:
        """Returns the index of each row's largest logit, the lowest among equals.

        Arrays:
            logits: float [rows, vocabulary]
            out: int [rows]; int32 if it is allocated
        """

@final
class SequenceId: ...

@disjoint_base
class KvPager:
    def __new__(cls, pages: int, page_size: int = 16) -> Self: ...
    @property
    def page_size(self) -> int: ...
    @property
    def total_pages(self) -> int: ...
    @property
    def free_pages(self) -> int: ...
    def ref_counts(self) -> array[int]: ...
    def allocate(self, tokens: int = 0) -> SequenceId: ...
    def allocate_from(self, pages: Sequence[int]) -> SequenceId: ...
    def fork(self, parent: SequenceId) -> SequenceId: ...
    def pages_to_grow(self, sequence: SequenceId, tokens: int) -> int: ...
    def grow(self, sequence: SequenceId, tokens: int) -> tuple[int, int, int] | None: ...
    def truncate(self, sequence: SequenceId, tokens: int) -> None: ...
    def release_front(self, sequence: SequenceId, pages: int) -> None: ...
    def release(self, sequence: SequenceId) -> None: ...
    def retain_page(self, page: int) -> None: ...
    def release_page(self, page: int) -> None: ...
    def length(self, sequence: SequenceId) -> int: ...
    def pages(self, sequence: SequenceId) -> list[int]: ...
    def slots(self, sequence: SequenceId, start: int = 0, stop: int | None = None) -> list[int]: ...

@type_check_only
class GraphStats(TypedDict):
    captures: int
    executables: int
    identical: int
    probes: int
    updates: int
    update_seconds: float
    instantiate_seconds: float
    refusals: dict[str, int]
    replays: dict[str, int]

@final
class GraphRegistry:
    def __new__(cls, *, device: _Device, folding: Literal["off", "exact", "coarse"] = "coarse") -> Self: ...
    def adopt(self, graph: object, shape: object = None) -> Graph: ...
    def stats(self) -> GraphStats: ...

@final
class Graph:
    def replay(self) -> None: ...
    def prepare(self) -> None: ...
    @property
    def node_count(self) -> int: ...
