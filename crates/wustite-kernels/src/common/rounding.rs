//! Rounds each token to FP8, after an optional RMSNorm, in the order that the bricks have their inputs in.
//!
//! A token is scaled by the power of two that brings its largest value into (224, 448]. That is exact, so the only
//! rounding is the last, and the norm's factor can go into the token's scale.

use core::array::from_fn;
use core::marker::PhantomData;

use wustite_simt::math::{fma, opaque, rsqrt};
use wustite_simt::{E4m3, Global, Half, Shared, block, grid, keep_rolled, warp};

pub const THREADS: u32 = 256;
/// A largest value and a sum of squares for each warp.
pub const SHARED_BYTES: u32 = THREADS / 32 * 8;
/// The inputs that a thread takes at once.
pub const UNIT: u32 = 16;
/// The units that it keeps in registers. It reads any others twice.
pub const HELD: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub x: Global<u8>,
    /// The norm's weight.
    pub gains: Global<u8>,
    /// Dense rows.
    pub codes: Global<[u32; 4]>,
    pub scales: Global<f32>,
    /// In bytes.
    pub x_stride: u64,
    pub tokens: u32,
    /// In a token.
    pub units: u32,
    /// Of those that share a token.
    pub threads_log2: u32,
    pub inverse_width: f32,
    pub epsilon: f32,
    pub gain_offset: f32,
}

impl Params {
    pub const NONE: Self = Self {
        x: Global::NULL,
        gains: Global::NULL,
        codes: Global::NULL,
        scales: Global::NULL,
        x_stride: 0,
        tokens: 0,
        units: 0,
        threads_log2: 0,
        inverse_width: 0.0,
        epsilon: 0.0,
        gain_offset: 0.0,
    };

    #[inline(always)]
    pub fn prefetch_gains<const NORM: bool>(&self) {
        if NORM && grid::block() == 0 && 4 * block::thread() < self.units {
            self.gains.cast::<[u32; 32]>().offset(block::thread()).prefetch();
        }
    }
}

type Unit = [[u32; 4]; 2];
type Values = [f32; UNIT as usize];

/// A token's largest magnitude, after the norm's weight, and its sum of squares.
#[derive(Clone, Copy)]
pub struct Range {
    largest: f32,
    squares: f32,
    /// Of what the codes are too small by, with its bias.
    exponent: u32,
}

impl Range {
    /// Over the token's warps. Threads that have no units change nothing.
    #[inline(always)]
    fn combine(
        params: &Params,
        [largest, squares]: [f32; 2],
        partials: Shared<[f32; 2]>,
        barrier: impl FnOnce(),
    ) -> Self {
        let own = [f32::from_bits(warp::max_u32(largest.to_bits())), warp::reduce::<32>(squares, |a, b| a + b)];
        let warp = block::thread() / 32;
        if warp::lane() == 0 {
            partials.offset(warp).store(own);
        }
        barrier();
        let same_token = |other: &u32| (32 * (other ^ warp)) >> params.threads_log2 == 0;
        let all = (0..THREADS / 32).filter(same_token).map(|other| partials.offset(other).load());
        Self::new(all.fold([0.0f32; 2], |[a, b], [c, d]| [a.max(c), b + d]))
    }

    #[inline(always)]
    fn new([largest, squares]: [f32; 2]) -> Self {
        // 448 is 1.75 times 2^8, and a greater mantissa carries into the exponent.
        Self { largest, squares, exponent: ((largest.to_bits() + 0x1f_ffff) >> 23).max(8 + 1) - 8 }
    }
}

/// One thread's share of a token: unit `first`, and each after it at a distance of the token's threads.
pub struct Token<'a, H, const NORM: bool> {
    params: &'a Params,
    x: Global<u8>,
    first: u32,
    units: u32,
    held: [Unit; HELD as usize],
    format: PhantomData<H>,
}

impl<'a, H: Half, const NORM: bool> Token<'a, H, NORM> {
    #[inline(always)]
    pub fn load(params: &'a Params, token: u32, first: u32, units: u32) -> Self {
        let x = params.x.offset(token as u64 * params.x_stride);
        let held = from_fn(|i| {
            let index = first + ((i as u32) << params.threads_log2);
            if index < units { load(x, index) } else { Unit::default() }
        });
        Self { params, x, first, units, held, format: PhantomData }
    }

    /// Calls `visit` with each unit: its index, its values, and those times the norm's weights.
    #[inline(always)]
    fn for_each_unit(&self, mut visit: impl FnMut(u32, Values, Values)) {
        let &Self { params, first, units, .. } = self;
        let mut weigh = |index: u32, x: Unit| {
            let (gains, x) = (NORM.then(|| widen::<H>(load(params.gains, index))), widen::<H>(x));
            visit(index, x, gains.map_or(x, |gains| from_fn(|i| x[i] * (gains[i] + params.gain_offset))));
        };
        for i in 0..HELD {
            let index = first + (i << params.threads_log2);
            if index < units {
                weigh(index, self.held[i as usize]);
            }
        }
        let mut index = first + (HELD << params.threads_log2);
        while index < units {
            keep_rolled();
            weigh(index, load(self.x, index));
            index += 1 << params.threads_log2;
        }
    }

    /// This thread's largest magnitude and sum of squares.
    #[inline(always)]
    fn own_range(&self) -> [f32; 2] {
        let (mut largest, mut squares) = (0.0f32, 0.0);
        self.for_each_unit(|_, x, values| {
            (0..values.len()).for_each(|i| largest = largest.max(values[i].abs()));
            if NORM {
                (0..x.len()).for_each(|i| squares = fma(x[i], x[i], squares));
            }
        });
        [largest, squares]
    }

    /// For a token that whole warps share. All [`THREADS`] call this, with [`SHARED_BYTES`] of `scratch` and a barrier.
    #[inline(always)]
    pub fn measure(&self, scratch: Shared<[f32; 2]>, barrier: impl FnOnce()) -> Range {
        Range::combine(self.params, self.own_range(), scratch, barrier)
    }

    /// For a token that `LANES` of a warp share.
    #[inline(always)]
    pub fn measure_in_lanes<const LANES: u32>(&self) -> Range {
        const { assert!(!NORM, "the squares would be added up in another order") };
        Range::new([warp::reduce::<LANES>(self.own_range()[0], f32::max), 0.0])
    }

    /// What the sums of its codes are multiplied by.
    #[inline(always)]
    pub fn scale(&self, range: Range) -> f32 {
        let norm = if NORM { rsqrt(fma(range.squares, self.params.inverse_width, self.params.epsilon)) } else { 1.0 };
        // An infinity would saturate unseen, so it makes the scale a NaN.
        fma(range.largest, 0.0, f32::from_bits(range.exponent << 23) * norm)
    }

    /// Calls `store` with each unit's index and its codes.
    #[inline(always)]
    pub fn round(&self, range: Range, store: impl Fn(u32, [u32; 4])) {
        let factor = f32::from_bits((254 - range.exponent) << 23);
        self.for_each_unit(|index, _, values| {
            store(index, from_fn(|i| E4m3::pack([0, 1, 8, 9].map(|input| values[2 * i + input] * factor))));
        });
    }
}

#[inline(always)]
fn load(row: Global<u8>, unit: u32) -> Unit {
    [0, 1].map(|half| row.cast().offset(2 * unit + half).load())
}

/// Through `opaque`, or the first pass's values would be kept for the second, in twice the registers.
#[inline(always)]
fn widen<H: Half>(unit: Unit) -> Values {
    let pairs: [_; 8] = from_fn(|i| H::unpack(opaque(unit[i / 4][i % 4])));
    from_fn(|i| pairs[i / 2][i % 2])
}

/// The work of a block of [`THREADS`], with [`SHARED_BYTES`].
#[inline(always)]
pub fn quantize<H: Half, const NORM: bool>(params: &Params) {
    let number = grid::block() * (THREADS >> params.threads_log2) + (block::thread() >> params.threads_log2);
    let first = block::thread() & ((1 << params.threads_log2) - 1);
    params.prefetch_gains::<NORM>();
    // At once, so that the product's weights are on their way while this runs.
    grid::launch_dependents();
    grid::wait_for_previous();

    let units = if number < params.tokens { params.units } else { 0 };
    let token = Token::<H, NORM>::load(params, number, first, units);
    let range = token.measure(Shared::at(0), block::sync);
    if first == 0 && units > 0 {
        params.scales.offset(number).store(token.scale(range));
    }
    let codes = params.codes.offset(number as u64 * units as u64);
    token.round(range, |index, unit| codes.offset(index).store(unit));
}
