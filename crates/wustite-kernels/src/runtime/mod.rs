//! The runtime's own kernel.

use wustite_simt::{Global, block, grid, kernel};

use crate::common::status::Status;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PublishParams {
    pub status: Status,
    /// In pinned host memory, and zero.
    pub report: Global<u64>,
}

/// Ends a scope: moves the stream's status to the scope's own report, so that the next scope starts clean.
#[inline(always)]
fn publish(params: &PublishParams) {
    grid::wait_for_previous();
    grid::launch_dependents();
    if block::thread() == 0 {
        let word = params.status.0.load();
        if word != 0 {
            params.report.store(word);
            params.status.0.store(0);
        }
    }
}

kernel!(publish_status(PublishParams), threads = 32, min_blocks = 1, publish);
