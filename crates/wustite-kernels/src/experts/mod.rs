//! A mixture of experts: routing, and the experts' gated feed-forward layers.
//!
//! A *choice* is one expert for one token. A token's *slots* are its routed choices, best first, and then its shared
//! experts.
//!
//! Few tokens take the two launches of [`direct`]. Many take [`route`], [`sort`], two grouped products and [`combine`].
//! Those products are [`tiled`], or on Hopper the persistent family's.

pub mod choices;
pub mod combine;
pub mod direct;
pub mod entries;
pub mod matrix;
pub mod norm;
pub mod route;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
pub mod route_rounding;
mod select;
pub mod sort;
#[cfg(not(all(target_arch = "nvptx64", feature = "hopper")))]
pub mod tiled;
