//! Bait for the optimiser, compiled by `cargo xtask kernels --check` and never shipped.

use wustite_simt::{Bf16, Global, Shared, block, kernel, mma, warp};

/// Puts a collective between two tests of one divergent condition. Jump threading would copy it into both arms,
/// where half a warp would run each copy.
#[inline(always)]
fn between_branches(out: Global<u32>, bit: u32, collective: impl FnOnce() -> u32) {
    let chosen = block::thread() >> bit & 1 == 1;
    if chosen {
        out.store(1);
    }
    let value = collective();
    if chosen {
        out.store(value);
    }
}

#[inline(always)]
fn bait(&out: &Global<u32>) {
    let seed = out.offset(block::thread()).load();
    between_branches(out, 0, || {
        block::sync();
        seed
    });
    between_branches(out, 1, || warp::shuffle_xor(seed, 1));
    between_branches(out, 2, || mma::load_matrices(Shared::at(0))[0]);
    between_branches(out, 3, || mma::multiply::<Bf16>([seed; 4], [seed; 2], [0.0; 4])[0].to_bits());
}

kernel!(canary(Global<u32>), threads = 64, min_blocks = 1, bait);
