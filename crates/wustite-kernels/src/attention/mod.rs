//! Attention: a planning kernel, the work kernels, and the merge of states. `docs/attention-kernels.md` explains them.

pub mod extras;
mod gather;
pub mod general_warps;
pub mod invariant;
mod masking;
mod merge;
pub use merge::MOST_WIDE_PARTS;
mod output;
pub mod params;
pub mod planner;
pub mod request;
pub mod shape;
mod softmax;
#[cfg(not(wustite_family = "invariant"))]
pub mod states;
pub mod tree;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
pub mod warpgroups;
pub mod warps;
#[cfg(not(wustite_family = "invariant"))]
pub mod wide_merge;
pub mod work;
