//! A block's place in the launch, and ordering between blocks and launches.

pub use crate::raw::{
    block_index as block, block_index_y as block_y, fence_device as fence, grid_size as blocks, launch_dependents,
    wait_for_previous,
};
