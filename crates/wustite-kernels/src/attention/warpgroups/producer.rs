//! The warpgroup that loads. Each warp fills a quarter of every tile.

use wustite_simt::tma::MapRef;
use wustite_simt::{LINE_BYTES, Size, block, copy, grid, warp};

use super::layout::{KeyTile, Layout, PRODUCERS, QueryTile, Rings};
use super::{BOX_KEYS, TILE_ROWS};
use crate::attention::extras::Side;
use crate::attention::gather::{Place, copy_quarter};
use crate::attention::params::Params;
use crate::attention::planner::FIRST_TILE;
use crate::attention::warps::NARROW_ROWS;
use crate::attention::work::{DRAWN, Piece};

/// The consumers have barriers 1 and 2.
const DRAW_BARRIER: u32 = 3;

#[inline(always)]
pub fn produce<S: Layout>(
    params: &Params,
    extras: &S::Extras,
    mut piece: Piece,
    quarter: u32,
    maps: [MapRef; 2],
    box_keys: u32,
) {
    let (lane, mut rings) = (warp::lane(), Rings::<S>::new());
    let quarter_keys = S::BlockKeys::VALUE / 4;
    let own_row = quarter * quarter_keys + lane % quarter_keys;
    let mut index = grid::block();
    loop {
        let mut place = Place::of(params, &piece, piece.start + own_row);
        load_queries(params, extras, &piece, index, quarter, &mut rings);
        if piece.rows == 0 {
            break;
        }
        let mut start = piece.start;
        loop {
            start += S::BlockKeys::VALUE;
            let next_place = Place::of(params, &piece, start + own_row);
            // A box would bring in the unused slots of a last page, so such a quarter is copied row by row.
            let live = warp::ballot(place.live);
            // So are the keys of a few rows, which memory bounds: it serves `cp.async` about 5% faster.
            let whole = if box_keys == BOX_KEYS { (live & 0x1_0001) * 0xffff } else { (live & 1).wrapping_neg() };
            let by_boxes = box_keys != 0 && piece.rows > NARROW_ROWS && live == whole;
            for side in 0..2 {
                let (map, base) = if side == 0 { (maps[0], params.keys.base) } else { (maps[1], params.values) };
                let slot = rings.blocks.take();
                let tile: KeyTile<S> = slot.tile(0);
                slot.wait_empty();
                if by_boxes {
                    if lane == 0 {
                        slot.full().expect_bytes(KeyTile::<S>::BYTES / 4);
                        slot.full().arrive(32);
                    }
                    warp::sync();
                    let panel = lane & (box_keys - 1);
                    if lane < quarter_keys && panel < KeyTile::<S>::PANELS {
                        // A box beyond the last head is filled with zeros.
                        let head = if place.live { piece.kv_head } else { 1 << 30 };
                        let corner = [LINE_BYTES * panel, place.token - panel, head, place.page];
                        map.load(tile.panel(own_row - panel, panel), corner, slot.full());
                    }
                    warp::sync();
                } else {
                    let offset = place.offset(params, piece.kv_head);
                    copy_quarter(tile, &[base], quarter, offset, place.live, (extras, Side::Keys));
                    slot.full().arrive_after_copies();
                }
            }
            place = next_place;
            if start >= piece.end {
                break;
            }
        }
        let (link, is_drawn) = (piece.next, piece.next & DRAWN != 0);
        index = if is_drawn { draw(params, link - DRAWN, &rings) } else { link };
        if index == 0 {
            break;
        }
        piece = Piece::load(params.workspace.pieces.offset(index));
        piece.next = if is_drawn { link } else { piece.next };
    }
    // A thread must outlive its copies.
    copy::commit();
    copy::wait::<0>();
}

/// The next tile that nobody has, or else this worker's empty piece. Every worker draws one of those, so there are as
/// many draws as `tiles`, and the last leaves the counter at zero.
#[inline(always)]
pub fn draw<S: Layout>(params: &Params, tiles: u32, rings: &Rings<S>) -> u32 {
    if block::thread() == 0 {
        let workers = grid::blocks();
        let tile = workers + params.workspace.counters.take_ticket(tiles - 1);
        rings.draw().store(if tile < tiles { FIRST_TILE * workers + tile } else { workers + grid::block() });
    }
    block::barrier_sync(DRAW_BARRIER, PRODUCERS);
    // Through a shuffle, so that the piece can stay in uniform registers.
    warp::shuffle(rings.draw().load(), 0)
}

/// Loads the queries of piece number `index`, and passes the piece itself to the consumers.
#[inline(always)]
pub fn load_queries<S: Layout>(
    params: &Params,
    extras: &S::Extras,
    piece: &Piece,
    index: u32,
    quarter: u32,
    rings: &mut Rings<S>,
) {
    let (slot, record) = rings.take_queries();
    let (thread, row) = (block::thread(), const { S::TileRows::VALUE / 4 } * quarter + warp::lane());
    slot.wait_empty();
    if thread < size_of::<Piece>() as u32 / 16 {
        let from = params.workspace.pieces.offset(index).cast::<[u32; 4]>();
        copy::start(record.cast::<[u32; 4]>().offset(thread), from.offset(thread), true);
    }
    // The second warpgroup's rows may be left out.
    if quarter < const { 2 * TILE_ROWS / S::TileRows::VALUE } || piece.rows > TILE_ROWS / 2 {
        let (tile, offset): (QueryTile<S>, _) = (slot.tile(0), params.query_offset(piece, row));
        copy_quarter(tile, &[params.queries.base], quarter, offset, row < piece.rows, (extras, Side::Queries));
    }
    slot.full().arrive_after_copies();
}
