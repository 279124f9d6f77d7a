//! The grouped product for GPUs other than Hopper, by `mma.sync`. A block has one band by 128 weight rows.
//!
//! Each warp has a strip, and all share the band's tokens, which are gathered as they are loaded.

use wustite_simt::math::fma;
use wustite_simt::{Global, Half, LINE_BYTES, Shared, block, copy, grid, keep_rolled, mma, warp};

use super::matrix::{Matrix, Reader, add_run, swizzled};
use crate::common::bricks::{BRICK_INPUTS, PANEL_INPUTS, STRIP_ROWS, brick_scale};
use crate::common::experts::{Band, Gate};
use crate::common::ring::Ring;

const WARPS: u32 = 8;
pub const THREADS: u32 = 32 * WARPS;
pub const BAND_ROWS: u32 = 64;
pub const WEIGHT_ROWS: u32 = WARPS * STRIP_ROWS;
const TILES: usize = BAND_ROWS as usize / 8;
const STAGES: u32 = 3;
/// Of a panel of the band.
const PANEL_BYTES: u32 = BAND_ROWS * LINE_BYTES;
/// Of a token's sums in the epilogue. The four spare floats spread a warp's stores over the banks.
const PITCH: u32 = WEIGHT_ROWS + 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub matrix: Matrix,
    pub x: Global<u8>,
    /// Each sorted row's place in `x`, or null if that is sorted.
    pub sources: Global<u32>,
    pub bands: Global<[u32; 2]>,
    pub band_count: Global<u32>,
    /// Dense, sorted rows.
    pub y: Global<u16>,
    /// In bytes.
    pub x_stride: u32,
    /// Whether the matrix has a gate's rows, and whether those are the even ones.
    pub gated: u32,
    pub interleaved: u32,
    /// The matrix's rows over [`WEIGHT_ROWS`], rounded up.
    pub output_tiles: u32,
    pub gate: Gate,
}

#[inline(always)]
fn stage_bytes(matrix: &Matrix) -> u32 {
    let panels = if matrix.bricks.panel_bytes == 0 { 1 } else { BRICK_INPUTS / PANEL_INPUTS };
    panels * PANEL_BYTES + WARPS * matrix.step_bytes()
}

pub fn shared_bytes(matrix: &Matrix) -> u32 {
    (STAGES * stage_bytes(matrix)).max(4 * BAND_ROWS * PITCH)
}

#[inline(always)]
pub fn product<R: Reader>(params: &Params) {
    let index = wustite_simt::math::div(grid::block(), params.output_tiles);
    let (matrix, tile) = (&params.matrix, grid::block() - index * params.output_tiles);
    grid::wait_for_previous();
    if index >= params.band_count.load() {
        return;
    }
    let (band, own_row) = (Band::decode(params.bands.offset(index).load()), block::warp() * STRIP_ROWS);
    let first_row = if params.gated != 0 && params.interleaved == 0 {
        own_row / (WEIGHT_ROWS / 2) * (matrix.rows / 2) + tile * (WEIGHT_ROWS / 2) + own_row % (WEIGHT_ROWS / 2)
    } else {
        // Past the edge, the last strip stands in.
        (tile * WEIGHT_ROWS + own_row).min(matrix.rows - STRIP_ROWS)
    };
    let factors = [0, 8].map(|row| matrix.factors(band.expert, first_row + row + warp::lane() / 4));
    let sums = multiply::<R>(params, band, matrix.strip(band.expert, first_row));

    block::sync();
    let own = Shared::<f32>::at(0).offset(warp::lane() % 4 * 2 * PITCH + own_row + warp::lane() / 4);
    for t in 0..TILES {
        for i in 0..4 {
            let (scale, bias) = factors[i / 2];
            let place = own.offset((8 * t + i % 2) as u32 * PITCH + 8 * (i / 2) as u32);
            place.store(fma(sums[t][i] * R::SUM_FACTOR, scale, R::Format::unpack(bias)[0]));
        }
    }
    block::sync();
    store::<R::Format>(params, band, tile);
}

#[inline(always)]
fn multiply<R: Reader>(params: &Params, band: Band, strip: Global<u8>) -> [[f32; 4]; TILES] {
    let (matrix, panels, chunk) = (&params.matrix, R::STEP_INPUTS / PANEL_INPUTS, block::thread() % 8);
    let own_weights = panels * PANEL_BYTES + block::warp() * matrix.step_bytes();
    let rows = [0, BAND_ROWS / 2].map(|first| {
        let row = first + block::thread() / 8;
        let sorted = band.first_row + row.min(band.rows - 1);
        let source = if params.sources.is_null() { sorted } else { params.sources.offset(sorted).load() };
        (row, params.x.offset(source as u64 * params.x_stride as u64).offset(16 * chunk))
    });
    let start = |step: u32, stage: Shared<u8>| {
        if step < matrix.steps.get() {
            R::start(matrix, strip, step, stage.offset(own_weights));
            for (row, from) in rows {
                for panel in 0..panels {
                    let (to, input) = (stage.offset(panel * PANEL_BYTES), step * R::STEP_INPUTS + panel * PANEL_INPUTS);
                    copy::start(
                        swizzled(to, row, chunk),
                        from.offset(2 * input),
                        row < band.rows && input < matrix.inputs,
                    );
                }
            }
        }
        copy::commit();
    };
    let (mut reading, mut sums) = (Ring::new(0, stage_bytes(matrix), STAGES), [[0.0; 4]; TILES]);
    let mut filling = reading;
    (0..STAGES - 1).for_each(|step| start(step, filling.take().bytes()));
    for step in 0..matrix.steps.get() {
        keep_rolled();
        copy::wait::<{ STAGES - 2 }>();
        block::sync();
        start(step + STAGES - 1, filling.take().bytes());
        let stage = reading.take().bytes();
        let mut chain = if R::SCALES_STEPS { [[0.0; 4]; TILES] } else { sums };
        R::for_each_run(matrix, step, |run| {
            let (weights, panel) =
                (R::read(matrix, stage.offset(own_weights), run), stage.offset(run / 2 * PANEL_BYTES));
            for t in 0..TILES {
                // Most bands of a decode step have only a few rows.
                if (t == 1 || t == TILES / 2) && band.rows <= 8 * t as u32 {
                    break;
                }
                let place = swizzled(panel, 8 * t as u32 + warp::lane() % 8, run % 2 * 4 + warp::lane() / 8);
                chain[t] = add_run::<R::Format>(chain[t], weights, mma::load_matrices(place));
            }
        });
        if R::SCALES_STEPS {
            let scale = brick_scale(stage.offset(own_weights), &matrix.bricks);
            (0..4 * TILES).for_each(|i| sums[i / 4][i % 4] = fma(chain[i / 4][i % 4], scale, sums[i / 4][i % 4]));
        } else {
            sums = chain;
        }
    }
    sums
}

/// A warp takes a row at a time, and a lane four of its sums.
#[inline(always)]
fn store<H: Half>(params: &Params, band: Band, tile: u32) {
    let (lane, mut row) = (warp::lane(), block::warp());
    while row < band.rows {
        keep_rolled();
        let sums = Shared::<f32>::at(0).offset(row * PITCH);
        let pair = |first: u32| sums.offset(first).cast::<[f32; 2]>().load();
        let target = |width: u32| params.y.offset((band.first_row + row) as u64 * width as u64);
        if params.gated != 0 {
            let [a, b, c, d] = sums.cast::<[f32; 4]>().offset(lane).load();
            let [gates, ups] = if params.interleaved != 0 {
                [[a, c], [b, d]]
            } else {
                [pair(2 * lane), pair(WEIGHT_ROWS / 2 + 2 * lane)]
            };
            let values = H::pack(params.gate.apply(gates[0], ups[0]), params.gate.apply(gates[1], ups[1]));
            target(params.matrix.rows / 2).offset(tile * (WEIGHT_ROWS / 2) + 2 * lane).cast().store(values);
        } else if tile * WEIGHT_ROWS + 4 * lane < params.matrix.rows {
            let [a, b, c, d] = sums.cast::<[f32; 4]>().offset(lane).load();
            target(params.matrix.rows)
                .offset(tile * WEIGHT_ROWS + 4 * lane)
                .cast()
                .store([H::pack(a, b), H::pack(c, d)]);
        }
        row += WARPS;
    }
}
