//! GPU operators for LLM inference, with every kernel written in Rust.
//!
//! Open a [`Device`], put data in [`Tensor`]s, and issue work on a [`Stream`]. Each operator is described once by a
//! spec, which gives a plan, which runs in a [`Scope`] on [`View`]s.
#![warn(missing_docs)]

mod activation;
mod append;
mod attention;
mod embedding;
mod error;
pub mod gemm;
pub mod graph;
mod kv_cache;
mod norm;
pub mod pager;
mod rope;
mod rows;
mod runtime;
mod sampling;
mod tensor;

pub use half::{bf16, f16};

pub use self::activation::{Activation, GatedActivation, GatedActivationSpec};
pub use self::append::{Append, AppendSpec};
pub use self::attention::{
    Attention, AttentionAlgorithm, AttentionOptions, AttentionSpec, AttentionState, Batch, StateMerge, StateMergeSpec,
};
pub use self::embedding::{Embedding, EmbeddingSpec};
pub use self::error::{Error, Rejection, RejectionKind, Result};
pub use self::kv_cache::KvCache;
pub use self::norm::{RmsNorm, RmsNormSpec};
pub use self::rope::{Rope, RopeLayout, RopeScaling, RopeSpec, Rotation};
pub use self::runtime::{Completion, Device, DeviceInfo, DeviceOptions, Graph, KernelSet, Scope, Stream};
pub use self::sampling::{Argmax, ArgmaxSpec, Sampler, SamplerSpec, Sampling};
pub use self::tensor::{DType, Element, Tensor, View};
