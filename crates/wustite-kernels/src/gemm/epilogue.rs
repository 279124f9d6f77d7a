//! Adds up the warps' partial sums in a fixed order, applies the fusions in `f32`, and stores `y`.

use core::marker::PhantomData;

use wustite_simt::{Global, Half, Shared, block, math};

use super::{Params, Patch, THREADS, WARPS, flags};

/// Elements whose residuals a thread has in flight.
const BATCH: usize = 4;

pub struct Epilogue<'a, H, const NORM: bool> {
    params: &'a Params,
    patch: Patch,
    format: PhantomData<H>,
}

/// An element of the block's patch.
struct Element {
    token: u32,
    output: u32,
    live: bool,
}

impl<'a, H: Half, const NORM: bool> Epilogue<'a, H, NORM> {
    #[inline(always)]
    pub fn new(params: &'a Params, patch: Patch) -> Self {
        Self { params, patch, format: PhantomData }
    }

    /// Fetches the bias ahead of time: it comes from DRAM, and the epilogue is on the step's critical path.
    #[inline(always)]
    pub fn stage_bias(&self) {
        let Params { tiling, bias, outputs, .. } = self.params;
        let (half, row) = tiling.outputs.div_rem(block::thread());
        if block::thread() < tiling.weight_rows && row < self.patch.outputs {
            let bits =
                if bias.is_null() { 0 } else { bias.offset(half * outputs + self.patch.first_output + row).load() };
            tiling.bias(block::thread()).store(H::unpack(bits as u32)[0]);
        }
    }

    /// The bits that `y` holds for a batch from this thread's element `first` on, or zeros unless accumulating.
    #[inline(always)]
    pub fn load_residuals(&self, first: u32) -> [u32; BATCH] {
        let mut bits = [0; BATCH];
        if self.params.has(flags::ACCUMULATE) {
            for i in 0..BATCH {
                let element = self.element(first + i as u32);
                if element.live {
                    bits[i] = if self.params.has(flags::WIDE_OUTPUT) {
                        self.target::<u32>(&element).load()
                    } else {
                        self.target::<u16>(&element).load() as u32
                    };
                }
            }
        }
        bits
    }

    #[inline(always)]
    pub fn finish(&self, mut residuals: [u32; BATCH]) {
        let mut first = 0;
        loop {
            let next = self.load_residuals(first + BATCH as u32);
            for i in 0..BATCH {
                let element = self.element(first + i as u32);
                if element.token >= self.patch.tokens {
                    return;
                }
                if element.live {
                    self.store(&element, self.value(&element), residuals[i]);
                }
            }
            (first, residuals) = (first + BATCH as u32, next);
        }
    }

    /// This thread's element number `index`. Neighbouring threads have neighbouring outputs.
    #[inline(always)]
    fn element(&self, index: u32) -> Element {
        let (token, output) = self.params.tiling.outputs.div_rem(index * THREADS + block::thread());
        Element { token, output, live: token < self.patch.tokens && output < self.patch.outputs }
    }

    #[inline(always)]
    fn target<T>(&self, element: &Element) -> Global<T> {
        let row = (self.patch.first_token + element.token) as u64 * self.params.y_stride;
        self.params.y.cast::<T>().offset(row + (self.patch.first_output + element.output) as u64)
    }

    #[inline(always)]
    fn total(&self, first: Shared<f32>) -> f32 {
        let tiling = &self.params.tiling;
        let share = |index: u32| first.offset(index * tiling.partial_plane()).load();
        let mut sum = share(0);
        for level in 0..WARPS.ilog2() {
            if level >= tiling.depth_warps_log2 {
                break;
            }
            for index in 1 << level..2 << level {
                sum += share(index);
            }
        }
        sum
    }

    #[inline(always)]
    fn value(&self, element: &Element) -> f32 {
        let Params { tiling, inputs, epsilon, gate, .. } = self.params;
        let total = |row| self.total(tiling.partial(element.token, row));
        let mean_square = || total(tiling.squares_row()) * math::recip(*inputs as f32);
        let scale = if NORM { math::rsqrt(mean_square() + epsilon) } else { 1.0 };
        let projection = |row| math::fma(total(row), scale, tiling.bias(row).load());
        let value = projection(element.output);
        if tiling.weight_rows == tiling.outputs.get() {
            return value;
        }
        let exponent = value * math::fma(gate[1] * value, value, gate[0]);
        value * math::recip(1.0 + math::exp2(exponent)) * projection(tiling.outputs.get() + element.output)
    }

    #[inline(always)]
    fn store(&self, element: &Element, value: f32, residual: u32) {
        if self.params.has(flags::WIDE_OUTPUT) {
            self.target::<f32>(element).store(value + f32::from_bits(residual));
        } else {
            self.target::<u16>(element).store(H::pack(value + H::unpack(residual)[0], 0.0) as u16);
        }
    }
}
