//! Loading an FP8 cache. The producer widens each tile, so the consumers run as they do on 16-bit keys.
//!
//! A thread copies 16 codes to where the first eight of them belong, and widens them there while the next tile's are
//! on their way. No other thread touches those bytes, so it needs no barrier and no more shared memory.

use wustite_simt::tma::fence_async_proxy;
use wustite_simt::{Global, Shared, Size, copy, warp};

use super::general_producer::Quarter;
use super::layout::{KeyTile, Layout, Rings};
use crate::attention::extras::{Options, Side};
use crate::common::e4m3::widen;
use crate::common::ring::Slot;

/// The chunks that a thread has read beyond the one that it widens: the products keep shared memory busy, and so slow.
const AHEAD: usize = 2;

/// Loads this warp's quarter of each of a piece's blocks.
#[inline(always)]
pub fn load_blocks<S: Layout>(own: Quarter<'_>, rings: &mut Rings<S>) {
    let Quarter { params, extras, piece, index: quarter, mut place } = own;
    let (lane, quarter_keys) = (warp::lane(), S::BlockKeys::VALUE / 4);
    let (mut start, mut landing) = (piece.start, None);
    let last = loop {
        start += S::BlockKeys::VALUE;
        let next_place = own.look_up::<S>(start);
        let live_rows = warp::ballot(place.live) >> (lane / 4);
        let mut load = |side: Side, base: Global<u8>| {
            let slot = rings.blocks.take();
            let (offset, first) =
                (extras.offset(params, side, &place, piece.kv_head), own_chunk::<S>(slot, quarter, 0));
            slot.wait_empty();
            for step in 0..quarter_keys / 8 {
                let row = base.offset(warp::shuffle_u64(offset, 8 * step + lane / 4)).cast::<[u32; 4]>();
                for panel in 0..KeyTile::<S>::PANELS {
                    let chunk = 4 * panel + lane % 4;
                    let live = live_rows & 1 << (8 * step) != 0 && extras.has_chunk(side, chunk);
                    copy::start(first.offset(KeyTile::<S>::distance(8 * step, panel)), row.offset(chunk), live);
                }
            }
            copy::commit();
            copy::wait::<1>();
            slot
        };
        let keys = load(Side::Keys, params.keys.base);
        if let Some(values) = landing {
            widen_in_place::<S>(values, quarter);
        }
        let values = load(Side::Values, params.values);
        widen_in_place::<S>(keys, quarter);
        if start >= piece.end {
            break values;
        }
        (place, landing) = (next_place, Some(values));
    };
    copy::wait::<0>();
    widen_in_place::<S>(last, quarter);
}

/// One of this lane's two chunks in the first panel of the quarter's first eight rows. Two rows of four lanes each
/// cover all the banks.
#[inline(always)]
fn own_chunk<S: Layout>(slot: Slot, quarter: u32, which: u32) -> Shared<[u32; 4]> {
    let tile: KeyTile<S> = slot.tile(0);
    tile.chunk(quarter * (S::BlockKeys::VALUE / 4) + warp::lane() / 4, warp::lane() % 4 * 2 + which).opaque()
}

/// Widens this thread's codes, which have landed, and hands the slot to the consumers.
#[inline(always)]
fn widen_in_place<S: Layout>(slot: Slot, quarter: u32) {
    let (own, panels) = ([0, 1].map(|which| own_chunk::<S>(slot, quarter, which)), KeyTile::<S>::PANELS);
    let chunks = S::BlockKeys::VALUE / 32 * panels;
    let distance = |index: u32| KeyTile::<S>::distance(index / panels * 8, index % panels);
    let mut ahead: [[u32; 4]; AHEAD] = core::array::from_fn(|at| own[0].offset(distance(at as u32)).load());
    for index in 0..chunks {
        let codes = ahead[index as usize % AHEAD];
        if index + (AHEAD as u32) < chunks {
            ahead[index as usize % AHEAD] = own[0].offset(distance(index + AHEAD as u32)).load();
        }
        for which in 0..2 {
            let pair =
                |pair: u32| widen::<S::Query>(codes[2 * which + pair as usize / 2], [pair % 2 * 2, pair % 2 * 2 + 1]);
            own[which].offset(distance(index)).store([pair(0), pair(1), pair(2), pair(3)]);
        }
    }
    fence_async_proxy();
    slot.full().arrive(1);
}
