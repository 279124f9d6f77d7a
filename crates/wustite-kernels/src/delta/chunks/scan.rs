//! Goes through a long request's prepared chunks, one value head in each block at a time.
//!
//! One warp draws heads, longest request first, and copies their chunks into a ring. Two warpgroups keep half of the
//! state each, in `update`. A third turns what they recall into the output, in `output`.

use wustite_simt::math::opaque;
use wustite_simt::mbarrier::Barrier;
use wustite_simt::{Bf16, F16, Half, Shared, block, grid, keep_rolled, kernel, tma, warp, wgmma};

use super::{KEY_HEAD_BYTES, VALUE_HEAD_BYTES, output, prepared_keys, prepared_values, ready, update};
use crate::common::ring::{BARRIER_BYTES, Ring, Slot};
use crate::delta::params::Params;
use crate::delta::request::Request;
use crate::delta::{CHUNK, DIM};

const THREADS: u32 = 512;
const STAGES: u32 = 3;
/// In a stage, after the key head's part and the value head's: what is left of the request, and the head.
const RECORD: u32 = KEY_HEAD_BYTES + VALUE_HEAD_BYTES;
const STAGE_BYTES: u32 = (RECORD + 32).next_multiple_of(1024);
const RECALLED: u32 = STAGES * STAGE_BYTES;
const PARKED: u32 = RECALLED + output::RECALLED_BYTES;
const NORM: u32 = PARKED + output::PARKED_BYTES;
const BARRIERS: u32 = NORM + 4 * DIM;
pub const SHARED_BYTES: u32 = BARRIERS + (STAGES + 1) * BARRIER_BYTES;

#[inline(always)]
pub(super) fn stages() -> Ring {
    Ring::new(0, STAGE_BYTES, STAGES).with_barriers(BARRIERS)
}

/// One slot, from `update` to `output`.
#[inline(always)]
pub(super) fn recalled() -> Ring {
    Ring::new(RECALLED, 0, 1).with_barriers(BARRIERS + STAGES * BARRIER_BYTES)
}

/// Where `output` keeps gates that it has fetched ahead.
#[inline(always)]
pub(super) fn parked_gates() -> Shared<[u32; 4]> {
    Shared::at(PARKED)
}

/// The output norm's weights.
#[inline(always)]
pub(super) fn norm() -> Shared<f32> {
    Shared::at(NORM)
}

/// What is left of a full stage's request, and its head. No tokens are left once the block has no more work.
#[inline(always)]
pub(super) fn read_record(stage: Slot) -> (Request, u32) {
    let record = stage.bytes().offset(RECORD).cast();
    let request = Request::load_shared(record);
    (Request { tokens: warp::shuffle(request.tokens, 0), ..request }, record.offset(1).cast().load())
}

#[inline(always)]
fn publish(stage: Slot, request: Request, head: u32) {
    let record = stage.bytes().offset(RECORD).cast();
    record.store(request.words());
    record.offset(1).cast().store(head);
    stage.full().arrive(1);
}

/// Each lane arrives. With one instruction for them all, ptxas spills in `update`.
#[inline(always)]
pub(super) fn arrive_in_two(barrier: Barrier) {
    warp::sync();
    if warp::lane() == 0 { barrier.arrive(1) } else { barrier.arrive(opaque(1)) }
}

#[inline(always)]
fn load_chunk(params: &Params, stage: Slot, chunk: u32, head: u32) {
    let keys = prepared_keys(params, chunk, params.group.quotient(head));
    let (values, to) = (prepared_values(params, chunk, head), stage.bytes());
    stage.wait_empty_for_tma();
    stage.full().expect_bytes(RECORD);
    tma::load_bytes(to, keys, KEY_HEAD_BYTES, stage.full(), false);
    tma::load_bytes(to.offset(KEY_HEAD_BYTES), values, VALUE_HEAD_BYTES, stage.full(), true);
}

#[inline(always)]
fn produce(params: &Params) {
    let (mut stages, items, lane) = (stages(), params.counts().long * params.value_heads.get(), warp::lane());
    loop {
        // Each block draws one ticket too many, and the last of those resets the count.
        let item = warp::shuffle(if lane == 0 { params.ticket.take_ticket(items + grid::blocks() - 1) } else { 0 }, 0);
        if item >= items {
            break;
        }
        let (index, head) = params.value_heads.div_rem(item);
        let mut chunk = params.lists.long.offset(index).load_from_l2();
        let mut request = Request::load(params.lists.chunks, chunk);
        if request.source >= 0 && lane == 0 {
            params.state(request.source, head).prefetch_span(params.head_bytes());
        }
        while request.tokens > 0 {
            // A flag takes longer than a chunk does, so each lane awaits one, and then copies its own chunk.
            let flag = ready(params, chunk + lane, head);
            let raised = warp::ballot(lane * CHUNK < request.tokens && flag.load_relaxed() != 0).trailing_ones();
            if lane < raised {
                flag.await_for_tma();
            }
            for turn in 0..raised {
                keep_rolled();
                let stage = stages.take();
                if lane == turn {
                    load_chunk(params, stage, chunk, head);
                    publish(stage, request, head);
                }
                warp::sync();
                (chunk, request) = (chunk + 1, request.after(CHUNK));
            }
        }
    }
    if lane == 0 {
        stages.peek().wait_empty();
        publish(stages.peek(), Request::PADDING, 0);
    }
    grid::wait_for_previous();
}

#[inline(always)]
fn scan<H: Half>(params: &Params) {
    grid::run_beside_previous();
    grid::launch_dependents();
    if block::thread() == 0 {
        (0..STAGES).for_each(|index| stages().slot(index).init(1, 32 * (update::WARPS + output::WARPS)));
        recalled().peek().init(32 * update::WARPS, 32 * output::WARPS);
    }
    if params.is_fused() && block::thread() < DIM {
        norm().offset(block::thread()).store(params.norm.get::<H>(block::thread()));
    }
    block::sync();
    let warp = block::warp();
    if warp < 4 {
        wgmma::registers_down::<32>();
        if warp == 0 {
            produce(params);
        }
    } else if warp < 8 {
        wgmma::registers_down::<80>();
        output::write::<H>(params, warp - 4);
    } else {
        wgmma::registers_up::<200>();
        update::update(params, warp - 8);
    }
}

kernel!(delta_scan_bf16(Params), threads = THREADS, min_blocks = 1, scan::<Bf16>);
kernel!(delta_scan_f16(Params), threads = THREADS, min_blocks = 1, scan::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&delta_scan_bf16]), (wustite_simt::Format::F16, [&delta_scan_f16])];
