//! The warps that load. Each fills one ring.

use wustite_simt::tma::{self, MapRef};
use wustite_simt::{Global, LINE_BYTES, Size, grid, keep_rolled, warp};

use super::products::Product;
use super::{GROUP_ROWS, Layout, Params, flags};
use crate::common::bricks::STRIP_ROWS;
use crate::common::ring::{Ring, Slot};

const STRIPS: u32 = GROUP_ROWS / STRIP_ROWS;

/// Waits for a slot, and has one lane start the copies of `bytes` that fill it. The others keep in step, so that
/// addresses stay in uniform registers.
#[inline(always)]
pub fn fill(slot: Slot, bytes: u32, load: impl FnOnce()) {
    slot.wait_empty();
    if warp::elect() {
        slot.full().expect_bytes(bytes);
        slot.full().arrive(1);
        load();
    }
    warp::sync();
}

#[inline(always)]
pub fn load_weights<P: Product>(params: &Params, map: MapRef, consumer: u32) {
    if params.has(flags::CONSTANT_WEIGHTS) {
        params.w.assume_constant();
    } else {
        grid::wait_for_previous();
    }
    let (mut ring, [first, end]) = (params.layout.weight_ring(consumer), params.depth(consumer));
    params.for_each_patch::<P>(|patch| {
        let row = params.first_row(patch, consumer);
        load_steps::<P>(params, map, &mut ring, row, [first, end]);
    });
}

/// Some steps of the [`GROUP_ROWS`] from `row` on.
#[inline(always)]
pub fn load_steps<P: Product>(params: &Params, map: MapRef, ring: &mut Ring, row: u32, [first, end]: [u32; 2]) {
    // Past the edge, the last strip stands in.
    let strip = |index| (row / STRIP_ROWS + index as u32).min((params.weight_rows - 1) / STRIP_ROWS);
    let strips = core::array::from_fn(|index| params.w.offset(strip(index) as u64 * params.strip_bytes as u64));
    for step in first..end {
        keep_rolled();
        let slot = ring.take();
        if P::CODEC.is_some() {
            // Each arm has its cache policy as a constant.
            match params.has(flags::STREAM_WEIGHTS) {
                true => load_bricks::<true>(params, slot, &strips, step),
                false => load_bricks::<false>(params, slot, &strips, step),
            }
        } else {
            let corner = [step * LINE_BYTES, row, 0, 0];
            fill(slot, Layout::PLAIN_SLOT_BYTES, || match params.has(flags::STREAM_WEIGHTS) {
                true => map.load_streaming(slot.bytes(), corner, slot.full()),
                false => map.load(slot.bytes(), corner, slot.full()),
            });
        }
    }
}

/// A brick with one panel gets it twice. The tokens are zero there, so consumers need not know.
#[inline(always)]
fn load_bricks<const STREAMING: bool>(params: &Params, slot: Slot, strips: &[Global<u8>; STRIPS as usize], step: u32) {
    let bricks = &params.bricks;
    let (whole, start) = (bricks.brick_bytes(), step * bricks.brick_bytes());
    let load = |to: u32, from: u32, bytes: u32| {
        for index in 0..STRIPS {
            let to = slot.bytes().offset(index * whole + to);
            tma::load_bytes(to, strips[index as usize].offset(from), bytes, slot.full(), STREAMING);
        }
    };
    let bytes = whole.min(params.strip_bytes - start);
    fill(slot, STRIPS * whole, || {
        // Consumers read bricks with ordinary loads: see `Slot::wait_empty_for_tma`.
        tma::fence_async_proxy();
        load(0, start, bytes);
        if bytes < whole {
            load(bytes, start + bricks.header_bytes, bricks.panel_bytes);
        }
    });
}

#[inline(always)]
pub fn load_tokens<P: Product>(params: &Params, map: MapRef, consumer: u32) {
    let (mut ring, [first, end]) = (params.layout.token_ring::<P::Tokens>(consumer), params.depth(consumer));
    let (cluster, own_row) = (params.layout.cluster, params.rank() * (P::Tokens::VALUE / 2));
    grid::wait_for_previous();
    params.for_each_patch::<P>(|patch| {
        // TMA is slow to fill a box with zeros, so a share that is past the last token gets the first ones.
        let row = if own_row < patch.tokens { patch.first_token + own_row } else { 0 };
        for line in first * P::LINES..end * P::LINES {
            keep_rolled();
            let (slot, corner) = (ring.take(), [line * LINE_BYTES, row, 0, 0]);
            fill(slot, P::Tokens::VALUE * LINE_BYTES, || match cluster {
                1 => map.load(slot.bytes(), corner, slot.full()),
                _ => map.multicast(slot.bytes().offset(own_row * LINE_BYTES), corner, slot.full(), cluster),
            });
        }
    });
    // The block stays until the other has freed every slot, and so sends it nothing more.
    if cluster > 1 {
        (0..params.layout.token_slots).for_each(|_| ring.take().wait_empty());
    }
}
