//! Chooses a row's token from its summaries. The grid is one block for each row.
//!
//! Each filter becomes a lower bound on the logit, and the token is where the running probability of the
//! survivors, in the order of their ids, passes a uniform number.

use core::f32::consts::{LN_2, LOG2_E};

use wustite_simt::math::{exp2, fma, log2, recip};
use wustite_simt::{Bf16, F16, block, grid, kernel, warp};

pub use super::threshold::SHARED_BYTES;
use super::threshold::{THREADS, block_max, block_sum, crossing, group_weights, threshold};
use super::{GROUP, Params, key_of, load_logits, logit_of, random_bits, setting, sharpness};
use crate::common::chunk::{Chunk, Eight, EightF32, One};
use crate::common::status::Code;

/// The `faults` of a row with a NaN, plus infinity, or nothing but minus infinity.
pub const BAD_LOGITS: i32 = 1;
/// The `faults` of a row with a setting out of range.
pub const BAD_SETTING: i32 = 2;

/// The integer weight of a whole distribution, with room above it for rounding.
const WHOLE: f32 = (1u32 << 31) as f32;

/// A row's own settings.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub temperature: f32,
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
}

impl Settings {
    /// The first setting that is out of range: 1 for the temperature, 2 for top-p and 3 for min-p.
    #[inline(always)]
    pub fn first_bad(&self) -> Option<i32> {
        let outside = |number: i32, value: f32, most: f32| (!(0.0..=most).contains(&value)).then_some(number);
        outside(1, self.temperature, f32::MAX).or(outside(2, self.top_p, 1.0)).or(outside(3, self.min_p, 1.0))
    }
}

/// What a thread knows of its row.
struct Row<Load> {
    /// Reads this lane's eight logits of a group.
    load: Load,
    /// Neighbouring groups go to different warps, since likely tokens tend to be neighbours.
    group: u32,
    group_key: u32,
    /// The group's share of `mass`.
    group_mass: f32,
    largest: f32,
    sharpness: f32,
    /// The sum of [`Row::odds`] over the row.
    mass: f32,
}

impl<Load: Fn(u32) -> [f32; 8]> Row<Load> {
    /// A token's probability over that of the likeliest.
    #[inline(always)]
    fn odds(&self, logit: f32) -> f32 {
        exp2((logit - self.largest) * self.sharpness)
    }

    /// The key of the logit that has these odds.
    #[inline(always)]
    fn key_at(&self, odds: f32) -> u32 {
        key_of(fma(log2(odds), recip(self.sharpness), self.largest).min(self.largest))
    }

    /// Visits each of this warp's groups that has a key of at least `low`, with the lane that owns it.
    #[inline(always)]
    fn visit(&self, low: u32, mut body: impl FnMut(u32, [f32; 8])) {
        let mut owners = warp::ballot(self.group_key >= low);
        let first_of = |owners: u32| (self.load)(self.group % 32 + 32 * owners.trailing_zeros());
        let mut next = if owners != 0 { first_of(owners) } else { [0.0; 8] };
        while owners != 0 {
            let (owner, logits) = (owners.trailing_zeros(), next);
            owners &= owners - 1;
            if owners != 0 {
                next = first_of(owners);
            }
            body(owner, logits);
        }
    }

    /// The bound of top-k, and no fewer than the number of tokens that pass it.
    #[inline(always)]
    fn top_k(&self, k: u32, groups: u32) -> (u32, u32) {
        let (mut low, high) = (key_of(f32::MIN), key_of(self.largest));
        if k <= groups {
            // The k-th largest of the groups' maxima is no more than the k-th largest logit, and usually close.
            let least = !block_max(if self.group_key >= low { !self.group_key } else { 0 });
            let (bound, _) =
                threshold::<false>(least, high, |_| k, |histogram| histogram.add(logit_of(self.group_key), || None));
            // With too few finite groups the search ends at the least of them, which proves nothing.
            low = if bound > least { bound } else { low };
        }
        let (low, ties) = threshold::<false>(
            low,
            high,
            |_| k,
            #[inline(always)]
            |histogram| {
                self.visit(
                    histogram.low,
                    #[inline(always)]
                    |_, logits| {
                        for i in 0..8 {
                            histogram.add(logits[i], || None);
                        }
                    },
                );
            },
        );
        (low, k + ties)
    }

    /// The bound of top-p over the keys from `low`, whose odds sum to no more than `mass`. If `low` is a filter's
    /// bound, `p` is a share of what passed it; otherwise it is a share of `mass`.
    #[inline(always)]
    fn top_p(&self, p: f32, low: u32, mass: f32, filtered: bool) -> u32 {
        let scale = WHOLE * recip(mass);
        let target = |total: u32| (p * if filtered { total as f32 } else { WHOLE }) as u32;
        let (low, _) = threshold::<true>(
            low,
            key_of(self.largest),
            target,
            #[inline(always)]
            |histogram| {
                self.visit(
                    histogram.low,
                    #[inline(always)]
                    |_, logits| {
                        for i in 0..8 {
                            histogram.add(logits[i], || Some(fma(self.odds(logits[i]), scale, 0.5) as u32));
                        }
                    },
                );
            },
        );
        low
    }

    /// The least key that passes all filters, or zero if there are none.
    #[inline(always)]
    fn bound(&self, settings: &Settings, params: &Params) -> u32 {
        let (mut low, mut mass) = (0, self.mass);
        let has_top_k = settings.top_k > 0 && (settings.top_k as u32) < params.vocabulary;
        if has_top_k {
            let (bound, survivors) = self.top_k(settings.top_k as u32, params.groups);
            (low, mass) = (bound, mass.min(survivors as f32));
        }
        if settings.top_p < 1.0 {
            if !has_top_k {
                // All the tokens below this together weigh less than top-p drops.
                low = self.key_at(0.5 * (1.0 - settings.top_p) * mass * recip(params.vocabulary as f32));
            }
            low = self.top_p(settings.top_p, low, mass, has_top_k);
        }
        if settings.min_p > 0.0 {
            low = low.max(self.key_at(settings.min_p).max(key_of(f32::MIN)));
        }
        low
    }

    /// Draws from the keys from `low`: first a group, then a token in it. Every warp gets the token and its logit.
    #[inline(always)]
    fn draw(&self, low: u32, random: u32) -> (u32, f32) {
        let (mut group_mass, mut mass) = (self.group_mass, self.mass);
        if low != 0 {
            group_mass = 0.0;
            self.visit(
                low,
                #[inline(always)]
                |owner, logits| {
                    let mut sum = 0.0;
                    for i in 0..8 {
                        sum += if logits[i] >= logit_of(low) { self.odds(logits[i]) } else { 0.0 };
                    }
                    let sum = warp::reduce::<32>(sum, |a, b| a + b);
                    group_mass = if warp::lane() == owner { sum } else { group_mass };
                },
            );
            mass = block_sum(group_mass);
        }
        group_weights().offset(self.group).store(fma(group_mass, WHOLE * recip(mass), 0.5) as u32);
        block::sync();
        let target = |total: u32| ((random as u64 * total as u64) >> 32) as u32 + 1;
        let group = crossing(group_weights().offset(block::thread()).load(), 0, target);

        let logits = (self.load)(group.thread);
        let mut best = f32::NEG_INFINITY;
        for i in 0..8 {
            best = best.max(logits[i]);
        }
        let best = logit_of(warp::max_u32(key_of(best)));
        let (mut weights, mut lane_weight) = ([0; 8], 0);
        for i in 0..8 {
            let weight = fma(exp2((logits[i] - best) * self.sharpness), WHOLE / GROUP as f32, 0.5) as u32;
            weights[i] = if key_of(logits[i]) >= low { weight } else { 0 };
            lane_weight += weights[i];
        }
        let through = warp::prefix_sum(lane_weight);
        let total = warp::shuffle(through, 31);
        let fraction = (group.needed as f32 - 0.5) * recip(group.weight as f32);
        let target = ((fraction * total as f32) as u32).min(total - 1);
        let (mut before, mut index, mut logit) = (through - lane_weight, 0, 0.0f32);
        for i in 0..8 {
            if before <= target {
                (index, logit) = (i as u32, logits[i]);
            }
            before += weights[i];
        }
        let lane = warp::ballot(through > target).trailing_zeros();
        let token = group.thread * GROUP + lane * 8 + warp::shuffle(index, lane);
        (token, f32::from_bits(warp::shuffle(logit.to_bits(), lane)))
    }
}

#[inline(always)]
fn select<Wide: Chunk, Narrow: Chunk>(params: &Params) {
    let (row, group) = (grid::block(), block::warp() + 32 * warp::lane());
    grid::wait_for_previous();
    grid::launch_dependents();
    let settings = Settings {
        temperature: setting(params.temperatures, row, if params.seeds.is_null() { 0.0 } else { 1.0 }),
        top_k: setting(params.top_k, row, 0),
        top_p: setting(params.top_p, row, 1.0),
        min_p: setting(params.min_p, row, 0.0),
    };
    let (seed, position) = (setting(params.seeds, row, 0), setting(params.positions, row, 0));
    let [group_largest, group_token, tempered, plain] = match group < params.groups {
        true => params.summaries.offset(row * params.groups + group).load(),
        false => [f32::NEG_INFINITY, 0.0, 0.0, 0.0],
    };

    let top_key = block_max(if tempered.is_nan() { u32::MAX } else { key_of(group_largest) });
    let largest = logit_of(top_key);
    let (fault, code, value) = match settings.first_bad() {
        _ if !largest.is_finite() => (BAD_LOGITS, Code::Logits, 0),
        Some(number) => (BAD_SETTING, Code::SamplingParameter, number),
        None => (0, Code::Logits, 0),
    };
    let (token, logit) = if fault != 0 {
        (0, f32::NAN)
    } else if settings.temperature == 0.0 {
        (!block_max(if group_largest == largest { !group_token.to_bits() } else { 0 }), largest)
    } else {
        let sharpness = sharpness(settings.temperature);
        let group_mass = tempered * exp2((group_largest - largest) * sharpness);
        let row = Row {
            load: |group: u32| load_logits::<Wide, Narrow>(params, row, group * GROUP + warp::lane() * 8),
            group,
            group_key: key_of(group_largest),
            group_mass,
            largest,
            sharpness,
            mass: block_sum(group_mass),
        };
        row.draw(row.bound(&settings, params), random_bits(seed, position))
    };

    if !params.logprobs.is_null() {
        let mass = block_sum(plain * exp2((group_largest - largest) * LOG2_E));
        if block::thread() == 0 {
            params.logprobs.offset(row).store(fma(log2(mass), -LN_2, logit - largest));
        }
    }
    if block::thread() == 0 {
        params.tokens.offset(row).store(token as i32);
        if !params.faults.is_null() {
            params.faults.offset(row).store(fault);
        } else if fault != 0 {
            params.status.report(code, row, value);
        }
    }
}

kernel!(select_bf16(Params), threads = THREADS, min_blocks = 1, select::<Eight<Bf16>, One<Bf16>>);
kernel!(select_f16(Params), threads = THREADS, min_blocks = 1, select::<Eight<F16>, One<F16>>);
kernel!(select_f32(Params), threads = THREADS, min_blocks = 1, select::<EightF32, f32>);
