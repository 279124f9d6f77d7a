//! GPU operators for LLM inference, with every kernel written in Rust.
//!
//! Open a [`Device`], put data in [`Tensor`]s, and issue work on a [`Stream`]. Each operator is described once by a
//! spec, which gives a plan, which runs in a [`Scope`] on [`View`]s.
#![warn(missing_docs)]

mod error;
mod kv_cache;
pub mod pager;
mod runtime;
mod tensor;

pub use half::{bf16, f16};

pub use self::error::{Error, Rejection, RejectionKind, Result};
pub use self::kv_cache::KvCache;
pub use self::runtime::{Completion, Device, DeviceInfo, DeviceOptions, Graph, KernelSet, Scope, Stream};
pub use self::tensor::{DType, Element, Tensor, View};
