//! The consumers' main loops, one for each way in which weights reach the tensor cores.

use core::marker::PhantomData;

use wustite_simt::math::fma;
use wustite_simt::wgmma::{self, Width};
use wustite_simt::{Accumulator, E4m3, Half, N, Shared, Size, Tile, keep_rolled, warp};

use super::Params;
use crate::common::bricks::{BRICK_INPUTS, Bricks, Codec, Decoder, PANEL_INPUTS, Panel, brick_scale, fp8_codes};
use crate::common::ring::{Ring, Slot};

/// A line of each token in 16 bits.
type Lines<H, T> = Tile<H, T, N<PANEL_INPUTS>>;

pub trait Product {
    /// Of `x` before any quantisation, of the bias and of `y`.
    type Format: Half;
    type Tokens: Width;
    /// None if the weights have that format too.
    const CODEC: Option<Codec>;
    /// Whether the tokens are in FP8.
    const QUANTIZED: bool = false;
    /// What the sums must be multiplied by.
    const SUM_FACTOR: f32 = 1.0;
    /// Slots of tokens for each one of weights.
    const LINES: u32 = 1;
    /// Whether it can leave a quarter of an SM's registers to the small kernels before and after it.
    const NARROW: bool = Self::Tokens::VALUE <= 128;

    /// A warp's 16 rows of a tile, over at least one slot of weights.
    fn multiply(feed: &mut Feed, steps: u32) -> Accumulator<Self::Tokens>;
}

/// A consuming warp's place in its rings.
pub struct Feed {
    weights: Ring,
    tokens: Ring,
    bricks: Bricks,
    /// Where its brick starts in a slot.
    brick_start: u32,
    cluster: u32,
}

impl Feed {
    #[inline(always)]
    pub fn new<T: Size>(params: &Params, consumer: u32, strip: u32) -> Self {
        let Params { layout, bricks, .. } = *params;
        let (weights, tokens) = (layout.weight_ring(consumer), layout.token_ring::<T>(consumer));
        Self { weights, tokens, bricks, brick_start: strip * bricks.brick_bytes(), cluster: layout.cluster }
    }

    /// For the grouped product, whose slots of tokens have `rows` whatever the width of a tile.
    #[inline(always)]
    pub fn gathered(params: &Params, rows: u32, consumer: u32, strip: u32) -> Self {
        Self { tokens: params.layout.gathered_ring(rows), cluster: 1, ..Self::new::<N<8>>(params, consumer, strip) }
    }

    #[inline(always)]
    fn next_weights(&mut self) -> (Slot, Shared<u8>) {
        let slot = self.weights.take();
        slot.wait_full();
        (slot, slot.bytes().offset(self.brick_start))
    }

    #[inline(always)]
    fn next_tokens(&mut self) -> Slot {
        let slot = self.tokens.take();
        slot.wait_full();
        slot
    }

    #[inline(always)]
    fn free_weights(&self, slot: Slot) {
        slot.empty().arrive(1);
    }

    /// Every block of the cluster writes to the slot, so each is told.
    #[inline(always)]
    fn free_tokens(&self, slot: Slot) {
        if warp::lane() < self.cluster {
            slot.empty().arrive_in(warp::lane());
        }
    }
}

/// Adds `part * scale` to the sums of part number `index`.
#[inline(always)]
fn promote<T: Width, W: Width>(sums: &mut Accumulator<T>, index: usize, part: &mut Accumulator<W>, scale: f32) {
    wgmma::settle(part);
    for tile in 0..W::TILES {
        let sum = &mut sums[index * W::TILES + tile];
        *sum = core::array::from_fn(|i| fma(part[tile][i], scale, sum[i]));
    }
}

/// Weights in 16 bits, which the tensor cores read from shared memory.
pub struct Plain<H, T>(PhantomData<(H, T)>);

impl<H: Half, T: Width> Product for Plain<H, T> {
    type Format = H;
    type Tokens = T;
    const CODEC: Option<Codec> = None;

    #[inline(always)]
    fn multiply(feed: &mut Feed, steps: u32) -> Accumulator<T> {
        let (mut sums, mut held) = (Accumulator::zero(), (feed.weights.peek(), feed.tokens.peek()));
        wgmma::settle(&mut sums);
        for step in 0..steps {
            keep_rolled();
            let (weights, tokens) = (feed.next_weights().0, feed.next_tokens());
            wgmma::fence();
            wgmma::add_tiles_transposed::<H, _, _>(&mut sums, weights.tile(0), tokens.tile(0) as Lines<H, T>);
            wgmma::commit();
            wgmma::wait::<1>();
            if step > 0 {
                feed.free_weights(held.0);
                feed.free_tokens(held.1);
            }
            held = (weights, tokens);
        }
        wgmma::wait::<0>();
        wgmma::settle(&mut sums);
        feed.free_weights(held.0);
        feed.free_tokens(held.1);
        sums
    }
}

/// Packed weights, of which a warp widens one panel while the tensor cores take the one before.
pub struct Widened<H, D, T>(PhantomData<(H, D, T)>);

#[inline(always)]
fn start_panel<H: Half, T: Width>(sums: &mut Accumulator<T>, weights: &Panel<H>, feed: &mut Feed) -> Slot {
    let tokens = feed.next_tokens();
    wgmma::fence();
    wgmma::add_product_transposed(sums, weights, tokens.tile(0) as Lines<H, T>);
    wgmma::commit();
    tokens
}

impl<H: Half, D: Decoder<H>, T: Width> Product for Widened<H, D, T> {
    type Format = H;
    type Tokens = T;
    const CODEC: Option<Codec> = Some(D::CODEC);
    const SUM_FACTOR: f32 = D::SUM_FACTOR;
    const LINES: u32 = 2;
    const NARROW: bool = T::VALUE <= if D::SCALES_SUMS { 64 } else { 128 };

    #[inline(always)]
    fn multiply(feed: &mut Feed, steps: u32) -> Accumulator<T> {
        let (mut sums, mut scaled, mut held) = (Accumulator::zero(), Accumulator::zero(), feed.tokens.peek());
        wgmma::settle(&mut sums);
        for step in 0..steps {
            keep_rolled();
            let (weights, brick) = feed.next_weights();
            let first = start_panel(&mut sums, &D::widen(brick, &feed.bricks, 0), feed);
            if !D::SCALES_SUMS {
                wgmma::wait::<1>();
                if step > 0 {
                    feed.free_tokens(held);
                }
            }
            let scale = if D::SCALES_SUMS { brick_scale(brick, &feed.bricks) } else { 1.0 };
            held = start_panel(&mut sums, &D::widen(brick, &feed.bricks, 1), feed);
            feed.free_weights(weights);
            wgmma::wait::<1>();
            feed.free_tokens(first);
            if D::SCALES_SUMS {
                wgmma::wait::<0>();
                feed.free_tokens(held);
                promote(&mut scaled, 0, &mut sums, scale);
                sums = Accumulator::zero();
                wgmma::settle(&mut sums);
            }
        }
        if D::SCALES_SUMS {
            return scaled;
        }
        wgmma::wait::<0>();
        wgmma::settle(&mut sums);
        feed.free_tokens(held);
        sums
    }
}

/// FP8 by FP8. The tensor cores' sums lose their low bits, so each brick's are added in F32, `W` tokens at a time.
/// Meanwhile the other consumer has the tensor cores.
pub struct Fp8<H, T, W = T>(PhantomData<(H, T, W)>);

impl<H: Half, T: Width, W: Width> Product for Fp8<H, T, W> {
    type Format = H;
    type Tokens = T;
    const CODEC: Option<Codec> = Some(Codec::Fp8);
    const QUANTIZED: bool = true;

    #[inline(always)]
    fn multiply(feed: &mut Feed, mut steps: u32) -> Accumulator<T> {
        let (mut sums, mut part, last) = (Accumulator::zero(), Accumulator::<W>::zero(), T::TILES / W::TILES - 1);
        let start = |part: &mut Accumulator<W>, index: usize, codes: &_, tokens: Slot| {
            let tile: Tile<E4m3, T, N<BRICK_INPUTS>> = tokens.tile(0);
            wgmma::fence();
            wgmma::multiply_fp8_transposed(part, codes, tile, index as u32 * W::VALUE);
            wgmma::commit();
        };
        let bricks = feed.bricks;
        let load_codes = |brick| core::array::from_fn(|run| fp8_codes(brick, &bricks, run as u32));
        let ((mut weights, mut brick), mut tokens) = (feed.next_weights(), feed.next_tokens());
        let mut codes = load_codes(brick);
        start(&mut part, 0, &codes, tokens);
        let scale = loop {
            keep_rolled();
            // Through a shuffle, so that it can lie in a uniform register.
            let scale = f32::from_bits(warp::shuffle(brick_scale(brick, &bricks).to_bits(), 0));
            feed.free_weights(weights);
            for index in 0..last {
                wgmma::wait::<0>();
                promote(&mut sums, index, &mut part, scale);
                wgmma::settle(&mut sums);
                start(&mut part, index + 1, &codes, tokens);
            }
            steps -= 1;
            if steps == 0 {
                break scale;
            }
            // The next slots are waited for while the last part runs: any delay after it idles the tensor cores.
            let done = tokens;
            ((weights, brick), tokens) = (feed.next_weights(), feed.next_tokens());
            wgmma::wait::<0>();
            codes = load_codes(brick);
            feed.free_tokens(done);
            promote(&mut sums, last, &mut part, scale);
            wgmma::settle(&mut sums);
            start(&mut part, 0, &codes, tokens);
        };
        wgmma::wait::<0>();
        feed.free_tokens(tokens);
        promote(&mut sums, last, &mut part, scale);
        sums
    }
}
