//! What several families use. A change here means rebuilding every image.

#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
pub mod brick_columns;
pub mod bricks;
pub mod chunk;
pub mod e4m3;
pub mod experts;
pub mod ring;
pub mod rounding;
pub mod status;
