//! Runs kernels on the host, to find index and protocol mistakes without a GPU.
//!
//! Blocks run one after another, with a coroutine for each thread. A warp runs as far as it can before the next
//! one starts, which exposes missing barriers. Asynchronous operations land only at their wait. A launch fails on:
//!
//! - a global access outside an allocation, a shared one outside the launch's size, or a misaligned one;
//! - a read of shared memory that nothing wrote, or any access to bytes that a copy is still writing;
//! - lanes of a warp in different collectives, mismatched barriers, and deadlock.
//!
//! It knows nothing of timing or of the memory model between blocks. Only a GPU proves a kernel.
#![cfg_attr(not(feature = "emulator"), allow(dead_code))]

mod global;
#[cfg(feature = "emulator")]
mod launch;
pub(crate) mod raw;
mod shared;
mod state;

pub use global::{Registration, register};
#[cfg(feature = "emulator")]
pub use launch::launch;
pub use raw::encode_tensor_map;

/// Why an emulated launch failed.
#[derive(Debug)]
pub struct Fault(pub String);

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fault {}

/// Ends the launch.
#[cold]
fn fault(message: String) -> ! {
    std::panic::resume_unwind(Box::new(Fault(message)))
}
