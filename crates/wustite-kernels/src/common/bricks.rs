//! The layout of packed 8-bit and 4-bit weights, and how a warp widens them.
//!
//! Each *strip* of 16 weight rows is contiguous: a *brick* for each 128 inputs. A brick is a header of scales and then
//! four *runs* of 32 inputs, or two at the end of a strip that has an odd number of 64-input panels. A run holds each
//! lane's part of a [`Fragment`], so it takes no shuffle to reach the tensor cores, and any stage of a strip is one
//! bulk copy. Beside the strips, each row has one more scale in F32, which the epilogue applies.
//!
//! For one step of 16 inputs, lane `l` has inputs `2 * (l % 4) + [0, 1, 8, 9]` of its *top* row `l / 4`, and of its
//! *bottom* row 8 below.
//!
//! | Codes | A run |
//! | --- | --- |
//! | 8 bits | 16 bytes a lane: top and bottom of one step, and of the next |
//! | 4 bits | 8 bytes a lane, a word for each step. Register `r` of the step is nibbles `r` and `r + 4`. |
//!
//! The 8-bit words are also the left factor of an FP8 product, whose right factor must then have each 16 inputs in
//! the same order: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
//!
//! | Codec | A header |
//! | --- | --- |
//! | FP8 | Nothing, or the brick's scale in F32 and 28 spare bytes, since copies that start inside a sector are slow |
//! | INT4 | `[group][top row][top, bottom]` scales in the type of `x`, and then any zero points likewise, in bytes |
//! | MXFP4 | `[run][top row][top, bottom]` exponents in bytes |
//! | NVFP4 | `[run][top row][step][top, bottom]` scales in E4M3 |

use wustite_simt::math::{and_or, permute_bytes, repeat_half};
use wustite_simt::{Bf16, E2m1, E4m3, Element, Fragment, Half, HalfFormat, Int4, N, Shared, warp};

pub const STRIP_ROWS: u32 = 16;
pub const RUN_INPUTS: u32 = 32;
pub const PANEL_INPUTS: u32 = 2 * RUN_INPUTS;
pub const BRICK_INPUTS: u32 = 2 * PANEL_INPUTS;

/// The bytes of one scale in 16 bits for each row of a strip.
const SCALES_BYTES: u32 = 2 * STRIP_ROWS;
/// The zero point of INT4 weights that have none.
pub const MIDDLE_CODE: u8 = 8;

/// A [`Decoder`] as a value, for the keys of kernel tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Fp8,
    Int4,
    Mxfp4,
    Nvfp4,
}

/// What a codec leaves open about its bricks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bricks {
    pub header_bytes: u32,
    pub panel_bytes: u32,
    /// An INT4 group is `1 << group_log2` runs.
    pub group_log2: u32,
    /// Where INT4's zero points start in a header, or 0.
    pub zeros_start: u32,
}

impl Bricks {
    pub const MXFP4: Self = Self::of::<E2m1>(STRIP_ROWS * BRICK_INPUTS / 32);
    pub const NVFP4: Self = Self::of::<E2m1>(STRIP_ROWS * BRICK_INPUTS / 16);

    const fn of<E: Element>(header_bytes: u32) -> Self {
        Self { header_bytes, panel_bytes: E::FORMAT.bytes(STRIP_ROWS * PANEL_INPUTS), group_log2: 0, zeros_start: 0 }
    }

    pub const fn fp8(block_scales: bool) -> Self {
        Self::of::<E4m3>(if block_scales { 32 } else { 0 })
    }

    /// `group` is 32, 64 or 128.
    pub const fn int4(group: u32, zero_points: bool) -> Self {
        let scales = BRICK_INPUTS / group * SCALES_BYTES;
        let (zeros_start, zeros) = if zero_points { (scales, scales / 2) } else { (0, 0) };
        Self { group_log2: (group / RUN_INPUTS).ilog2(), zeros_start, ..Self::of::<Int4>(scales + zeros) }
    }

    #[inline(always)]
    pub const fn brick_bytes(&self) -> u32 {
        self.header_bytes + 2 * self.panel_bytes
    }

    /// Of a strip's first `panels` panels, with their headers.
    #[inline(always)]
    pub const fn bytes(&self, panels: u32) -> u32 {
        panels.div_ceil(2) * self.header_bytes + panels * self.panel_bytes
    }
}

/// A strip's 16 rows by one run of inputs.
pub type Run<H> = Fragment<H, N<RUN_INPUTS>>;
pub type Panel<H> = Fragment<H, N<PANEL_INPUTS>>;

/// Where a lane's part of one run lies.
#[derive(Clone, Copy)]
pub struct RunPlace {
    codes: Shared<u8>,
    scales: Shared<u8>,
    zeros: Shared<u8>,
}

impl RunPlace {
    /// The run after it, given the decoder's `LANE_BYTES`, if that has the same [`Group`].
    #[inline(always)]
    pub fn next_run(self, [code_bytes, scale_bytes]: [u32; 2]) -> Self {
        Self { codes: self.codes.offset(32 * code_bytes), scales: self.scales.offset(8 * scale_bytes), ..self }
    }

    /// The same run of the strip that starts `bytes` later.
    #[inline(always)]
    pub fn offset(self, bytes: u32) -> Self {
        Self { codes: self.codes.offset(bytes), scales: self.scales.offset(bytes), zeros: self.zeros.offset(bytes) }
    }
}

/// What a run's header says of a lane's two rows.
#[derive(Clone, Copy, Default)]
pub struct Group {
    /// For the top row and the bottom one, unless widening applies them.
    pub factors: Option<[f32; 2]>,
    /// What to add to each row's INT4 codes, once they are set into a power of two.
    offsets: u32,
}

impl Group {
    /// An FP8 run's, with its brick's scale times `factor`.
    #[inline(always)]
    pub fn of_brick(place: RunPlace, bricks: &Bricks, factor: f32) -> Self {
        Self { factors: Some([brick_scale(place.scales, bricks) * factor; 2]), offsets: 0 }
    }
}

/// Turns a brick in shared memory into a warp's registers of `H`.
pub trait Decoder<H: Half> {
    const CODEC: Codec;
    /// Whether widening leaves out the [`brick_scale`], which the sums then take in F32.
    const SCALES_SUMS: bool = false;

    /// Of a run's codes in each lane, and of its scales in each top row.
    const LANE_BYTES: [u32; 2];

    /// The sums of [`Self::widen_at`]'s weights must be multiplied by this power of two.
    const SUM_FACTOR: f32 = 1.0;

    fn widen_at(place: RunPlace, bricks: &Bricks) -> Run<H>;

    /// [`Self::widen_exactly`] wants the tokens multiplied by two to this power.
    const TOKEN_EXPONENT: u32 = 0;

    /// Whether both runs of every panel have the same [`Group`].
    #[inline(always)]
    fn panels_share_groups(_: &Bricks) -> bool {
        true
    }

    #[inline(always)]
    fn load_group(_: RunPlace, _: &Bricks) -> Group {
        Group::default()
    }

    /// The run less its group's factors, for a product that can afford to apply those to its sums. That takes fewer
    /// instructions for few tokens, and rounds no weight.
    #[inline(always)]
    fn widen_exactly(place: RunPlace, bricks: &Bricks, _: Group) -> Run<H> {
        Self::widen_at(place, bricks)
    }

    /// One of the brick's four runs.
    #[inline(always)]
    fn locate(brick: Shared<u8>, bricks: &Bricks, run: u32) -> RunPlace {
        let ([code_bytes, scale_bytes], lane) = (Self::LANE_BYTES, warp::lane());
        let group = if matches!(Self::CODEC, Codec::Int4) { run >> bricks.group_log2 } else { run };
        RunPlace {
            codes: brick.offset(bricks.header_bytes + (32 * run + lane) * code_bytes),
            scales: brick.offset((8 * group + lane / 4) * scale_bytes),
            zeros: brick.offset(bricks.zeros_start + (8 * group + lane / 4) * 2),
        }
    }

    #[inline(always)]
    fn widen_run(brick: Shared<u8>, bricks: &Bricks, run: u32) -> Run<H> {
        Self::widen_at(Self::locate(brick, bricks, run), bricks)
    }

    /// Panel 0 or 1 of the brick.
    #[inline(always)]
    fn widen(brick: Shared<u8>, bricks: &Bricks, panel: u32) -> Panel<H> {
        let runs = [Self::widen_run(brick, bricks, 2 * panel), Self::widen_run(brick, bricks, 2 * panel + 1)];
        Fragment::from_fn(|step| runs[step / 2][step % 2])
    }
}

/// This lane's FP8 codes of one of the brick's runs, as they are.
#[inline(always)]
pub fn fp8_codes(brick: Shared<u8>, bricks: &Bricks, run: u32) -> [u32; 4] {
    <Fp8Decoder as Decoder<Bf16>>::locate(brick, bricks, run).codes.cast().load()
}

/// An FP8 brick's.
#[inline(always)]
pub fn brick_scale(brick: Shared<u8>, bricks: &Bricks) -> f32 {
    if bricks.header_bytes == 0 { 1.0 } else { brick.cast().load() }
}

#[inline(always)]
const fn twice(half: u32) -> u32 {
    half * 0x1_0001
}

/// `2^exponent`, twice.
#[inline(always)]
pub const fn power_of_two<H: Half>(exponent: u32) -> u32 {
    twice((H::EXPONENT_BIAS + exponent) << H::MANTISSA_BITS)
}

/// A pair of the top row's value or of the bottom row's, whichever register `register` of a step has.
#[inline(always)]
fn for_register(top_and_bottom: u32, register: usize) -> u32 {
    repeat_half(top_and_bottom, register % 2 == 1)
}

/// Bytes `2 * pair` and the next, with their bits at the low end of the wider exponent, which keeps subnormal codes
/// right. They are exact, but too small by the difference in bias.
#[inline(always)]
fn spread_e4m3<H: Half>(bytes: u32, pair: usize) -> u32 {
    let (signed, shift) = (permute_bytes(bytes, 0, if pair == 0 { 0x9180 } else { 0xb3a2 }), H::MANTISSA_BITS - 3);
    (signed << shift) & twice(0x8000 | 0x7f << shift)
}

#[inline(always)]
fn widen_e4m3<H: Half>(bytes: u32, pair: usize) -> u32 {
    H::multiply_pairs(spread_e4m3::<H>(bytes, pair), power_of_two::<H>(H::EXPONENT_BIAS - 7))
}

/// Nibbles `register` and `register + 4`, in the same way.
#[inline(always)]
fn spread_e2m1<H: Half>(nibbles: u32, register: usize) -> u32 {
    let (from, to) = (4 * register as u32, H::MANTISSA_BITS - 1);
    if to + 4 <= 12 {
        // One multiplication puts a copy of each nibble at the sign, and another at the low end of the exponent.
        let (bytes, from) = (nibbles >> (from & 8), from % 8);
        return ((bytes & twice(0xf << from)) * (1 << (12 - from) | 1 << (to - from))) & twice(0x8000 | 7 << to);
    }
    let magnitudes = if from < to { nibbles << (to - from) } else { nibbles >> (from - to) };
    (nibbles << (12 - from)) & twice(0x8000) | magnitudes & twice(7 << to)
}

#[inline(always)]
fn widen_e2m1<H: Half>(nibbles: u32, register: usize) -> u32 {
    H::multiply_pairs(spread_e2m1::<H>(nibbles, register), power_of_two::<H>(H::EXPONENT_BIAS - 1))
}

#[inline(always)]
fn run_of<H: Half>(register: impl Fn(usize, usize) -> u32) -> Run<H> {
    Fragment::from_fn(|step| core::array::from_fn(|index| register(step, index)))
}

pub struct Fp8Decoder;

impl<H: Half> Decoder<H> for Fp8Decoder {
    const CODEC: Codec = Codec::Fp8;
    const LANE_BYTES: [u32; 2] = [16, 0];
    const SCALES_SUMS: bool = true;

    #[inline(always)]
    fn widen_at(place: RunPlace, _: &Bricks) -> Run<H> {
        let codes: [u32; 4] = place.codes.cast().load();
        run_of(|step, register| widen_e4m3::<H>(codes[2 * step + register % 2], register / 2))
    }

    /// BF16's difference in bias would take the sums out of F32's range, so the tokens make up half of it. They may
    /// then be from 1e-17 to 1e20.
    const TOKEN_EXPONENT: u32 = match H::HALF {
        HalfFormat::Bf16 => 60,
        HalfFormat::F16 => 0,
    };

    #[inline(always)]
    fn load_group(place: RunPlace, bricks: &Bricks) -> Group {
        let rest = (1u64 << (H::EXPONENT_BIAS - 7 - <Self as Decoder<H>>::TOKEN_EXPONENT)) as f32;
        Group::of_brick(place, bricks, rest)
    }

    #[inline(always)]
    fn widen_exactly(place: RunPlace, _: &Bricks, _: Group) -> Run<H> {
        let codes: [u32; 4] = place.codes.cast().load();
        run_of(|step, register| spread_e4m3::<H>(codes[2 * step + register % 2], register / 2))
    }
}

pub struct Int4Decoder;

impl<H: Half> Decoder<H> for Int4Decoder {
    const CODEC: Codec = Codec::Int4;
    const LANE_BYTES: [u32; 2] = [8, 4];

    #[inline(always)]
    fn widen_at(place: RunPlace, bricks: &Bricks) -> Run<H> {
        let group = Group { factors: None, offsets: load_offsets::<H>(place, bricks) };
        let (centred, scales): (Run<H>, _) = (Self::widen_exactly(place, bricks, group), place.scales.cast().load());
        run_of(|step, register| H::multiply_pairs(centred[step][register], for_register(scales, register)))
    }

    #[inline(always)]
    fn panels_share_groups(bricks: &Bricks) -> bool {
        bricks.group_log2 > 0
    }

    #[inline(always)]
    fn load_group(place: RunPlace, bricks: &Bricks) -> Group {
        Group { factors: Some(H::unpack(place.scales.cast().load())), offsets: load_offsets::<H>(place, bricks) }
    }

    /// A code set into the mantissa of a power of two adds to it exactly, and so does the zero point.
    #[inline(always)]
    fn widen_exactly(place: RunPlace, _: &Bricks, group: Group) -> Run<H> {
        let codes: [u32; 2] = place.codes.cast().load();
        run_of(|step, register| {
            let raised = and_or(codes[step] >> (4 * register), twice(0xf), power_of_two::<H>(H::MANTISSA_BITS));
            H::multiply_add_pairs(raised, power_of_two::<H>(0), for_register(group.offsets, register))
        })
    }
}

#[inline(always)]
fn load_offsets<H: Half>(place: RunPlace, bricks: &Bricks) -> u32 {
    let zeros =
        if bricks.zeros_start == 0 { MIDDLE_CODE as u32 * 0x101 } else { place.zeros.cast::<u16>().load().into() };
    permute_bytes(zeros, power_of_two::<H>(H::MANTISSA_BITS) | twice(0x8000), 0x5150)
}

/// Only to BF16, which has the range of its scales.
pub struct Mxfp4Decoder;

impl Decoder<Bf16> for Mxfp4Decoder {
    const CODEC: Codec = Codec::Mxfp4;
    const LANE_BYTES: [u32; 2] = [8, 2];

    #[inline(always)]
    fn widen_at(place: RunPlace, _: &Bricks) -> Run<Bf16> {
        let codes: [u32; 2] = place.codes.cast().load();
        let exponents = place.scales.cast::<u16>().load();
        let scales = permute_bytes(exponents as u32, 0, 0x4140) << Bf16::MANTISSA_BITS;
        run_of(|step, register| {
            Bf16::multiply_pairs(widen_e2m1::<Bf16>(codes[step], register), for_register(scales, register))
        })
    }
}

/// MXFP4 in fewer instructions, which leave all or part of each scale to the sums. Scales over 2^61 give infinity or NaN.
pub struct Mxfp4SumsDecoder;

impl Mxfp4SumsDecoder {
    /// The top row's and the bottom one's, times as much of the codes' difference in bias as they have room for.
    #[inline(always)]
    fn load_scales(place: RunPlace) -> u32 {
        let scales = permute_bytes(place.scales.cast::<u16>().load() as u32, 0, 0x4140) << Bf16::MANTISSA_BITS;
        Bf16::multiply_pairs(scales, power_of_two::<Bf16>(Bf16::EXPONENT_BIAS - 1 - Self::TOKEN_EXPONENT))
    }
}

impl Decoder<Bf16> for Mxfp4SumsDecoder {
    const CODEC: Codec = Codec::Mxfp4;
    const LANE_BYTES: [u32; 2] = Mxfp4Decoder::LANE_BYTES;
    const TOKEN_EXPONENT: u32 = <Fp8Decoder as Decoder<Bf16>>::TOKEN_EXPONENT;
    const SUM_FACTOR: f32 = (1u64 << Self::TOKEN_EXPONENT) as f32;

    #[inline(always)]
    fn widen_at(place: RunPlace, bricks: &Bricks) -> Run<Bf16> {
        let (codes, scales) = (Self::widen_exactly(place, bricks, Group::default()), Self::load_scales(place));
        run_of(|step, register| Bf16::multiply_pairs(codes[step][register], for_register(scales, register)))
    }

    #[inline(always)]
    fn panels_share_groups(_: &Bricks) -> bool {
        false
    }

    #[inline(always)]
    fn load_group(place: RunPlace, _: &Bricks) -> Group {
        Group { factors: Some(Bf16::unpack(Self::load_scales(place))), offsets: 0 }
    }

    #[inline(always)]
    fn widen_exactly(place: RunPlace, _: &Bricks, _: Group) -> Run<Bf16> {
        let codes: [u32; 2] = place.codes.cast().load();
        run_of(|step, register| spread_e2m1::<Bf16>(codes[step], register))
    }
}

pub struct Nvfp4Decoder;

impl<H: Half> Decoder<H> for Nvfp4Decoder {
    const CODEC: Codec = Codec::Nvfp4;
    const LANE_BYTES: [u32; 2] = [8, 4];

    #[inline(always)]
    fn widen_at(place: RunPlace, _: &Bricks) -> Run<H> {
        let codes: [u32; 2] = place.codes.cast().load();
        let scales = place.scales.cast::<u32>().load();
        run_of(|step, register| {
            let scales = widen_e4m3::<H>(scales, step);
            H::multiply_pairs(widen_e2m1::<H>(codes[step], register), for_register(scales, register))
        })
    }
}
