//! The warps that load: one for each ring of weights, and two that gather the tokens or one that copies them.

use core::array::from_fn;

use wustite_simt::math::opaque;
use wustite_simt::tma::MapRef;
use wustite_simt::{Bf16, Global, LINE_BYTES, N, copy, grid, keep_rolled, warp};

use super::{BOX_ROWS, MAX_ROWS, Params};
use crate::persistent::flags;
use crate::persistent::producer::{fill, load_steps};
use crate::persistent::products::Product;

/// The threads that fill a slot of tokens.
pub const GATHERERS: u32 = 64;
/// Runs of eight rows, in each of which a gatherer has one.
const OCTETS: usize = MAX_ROWS as usize / 8;
const HELD: usize = 8;

#[inline(always)]
pub fn load_weights<P: Product>(params: &Params, map: MapRef, consumer: u32) {
    let product = &params.product;
    if product.has(flags::CONSTANT_WEIGHTS) {
        [product.w, params.bands.cast(), params.band_count.cast()].into_iter().for_each(Global::assume_constant);
    } else {
        grid::wait_for_previous();
    }
    let mut ring = product.layout.weight_ring(consumer);
    params.for_each_patch(|patch| {
        let row = product.first_row(params.among_weights(patch), consumer);
        // From memory, a short tile's factors would come later than its weights.
        let own = (row + 2 * warp::lane()).min(product.weight_rows - 1);
        if P::CODEC.is_some() {
            product.row_scales.offset(own).prefetch();
        }
        if !product.bias.is_null() {
            product.bias.offset(own).prefetch();
        }
        load_steps::<P>(product, map, &mut ring, row, [0, product.steps]);
    });
}

/// For rows that are sorted already. Those past a band's end are the next band's, or zeros.
#[inline(always)]
pub fn load_tokens<P: Product>(params: &Params, map: MapRef, width_for: impl Fn(u32) -> u32) {
    let mut ring = params.product.layout.gathered_ring(params.band_rows);
    grid::wait_for_previous();
    params.for_each_patch(|patch| {
        let width = width_for(patch.tokens);
        for line in 0..params.product.steps * P::LINES {
            keep_rolled();
            let slot = ring.take();
            fill(slot, width * LINE_BYTES, || {
                for row in (0..MAX_ROWS).step_by(BOX_ROWS as usize).take_while(|&row| row < width) {
                    let corner = [line * LINE_BYTES, patch.first_token + row, 0, 0];
                    map.load(slot.bytes().offset(row * LINE_BYTES), corner, slot.full());
                }
            });
        }
    });
}

/// `half` is 0 or 1. Eight lanes copy a line of a row, with zeros past its end, and the last row fills the band's width.
///
/// These two warps set the kernel's pace unless a copy takes only two or three instructions. So a thread keeps the
/// places of as many rows as it has registers for, and gets the others' by shuffles.
#[inline(always)]
pub fn gather_tokens<P: Product>(params: &Params, half: u32, width_for: impl Fn(u32) -> u32) {
    let (mut ring, lane) = (params.product.layout.gathered_ring(params.band_rows), warp::lane());
    grid::wait_for_previous();
    params.for_each_patch(|patch| {
        let fetch = |octet: u32| {
            let row = (8 * (octet + lane % 8) + 4 * half + lane / 8).min(patch.tokens - 1);
            params.sources.offset(patch.first_token + row).load() * params.x_stride_chunks
        };
        let spread: [u32; OCTETS / 8] = from_fn(|index| fetch(8 * index as u32));
        let shuffled = |octet: usize| warp::shuffle_in_eights(spread[octet / 8], octet as u32 % 8);
        let (held, width): ([u32; HELD], _) = (from_fn(shuffled), width_for(patch.tokens));
        for line in 0..params.product.steps * P::LINES {
            keep_rolled();
            let (slot, byte) = (ring.take(), line * LINE_BYTES + lane % 8 * 16);
            let first = slot.tile::<Bf16, N<MAX_ROWS>, N<64>>(0).chunk(4 * half + lane / 8, lane % 8).opaque();
            let column = params.x.offset(byte).cast::<[u32; 4]>();
            slot.wait_empty();
            for octet in 0..OCTETS {
                // A width is a power of two.
                if octet >= 4 && octet.is_power_of_two() && 8 * octet as u32 >= width {
                    break;
                }
                let place = if octet < HELD { opaque(held[octet % HELD]) } else { shuffled(octet) };
                let to = first.offset(8 * octet as u32 * LINE_BYTES / 16);
                copy::start(to, column.offset(place), byte < params.row_bytes);
            }
            slot.full().arrive_after_copies();
        }
    });
    copy::commit();
    copy::wait::<0>();
}
