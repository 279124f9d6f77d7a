//! How the kernel divides each shape among its warps and stages.

use wustite_simt::{Columns, Half, N, Size, Tile};

use super::WARPS;
use crate::attention::extras::Extras;
use crate::attention::invariant::segments::Segments;
use crate::attention::shape::{Fp8, General, Geometry, Invariant, Latent, Shape};
use crate::attention::warps::NARROW_ROWS;
use crate::common::e4m3::lost_exponent;

/// The columns of the keys and of the values that one warp takes.
pub type Slab = N<128>;

/// Where each team leaves a reference and a total for each row.
pub const WEIGHTS_START: u32 = 0;
/// Where the members of a team pass each other their shares of the scores.
pub const SHARES_START: u32 = 1024;

pub type KeyTile<S> = Tile<<S as Shape>::Cache, <S as Layout>::BlockKeys, <S as Shape>::KeySize>;
pub type ValueTile<S> = Tile<<S as Shape>::Cache, <S as Layout>::BlockKeys, <S as Shape>::ValueSize>;
pub type SlabTile<S> = Tile<<S as Shape>::Cache, <S as Layout>::BlockKeys, Slab>;

pub trait Layout: Shape<Extras = Extras> + Sized {
    type BlockKeys: Columns;
    /// Those that a team takes at once.
    type TeamKeys: Columns;

    /// The warps in a team.
    const MEMBERS: u32 = Self::ValueSize::VALUE / Slab::VALUE;
    const TEAMS: u32 = WARPS / Self::MEMBERS;
    /// Whether FP8 codes go to the tensor cores with the wrong bias, which saves a quarter of their widening.
    const SKIPS_BIAS: bool = Self::FP8 && !Self::INVARIANT;
    /// The queries and the weights then make up so many powers of two, which keeps the sums well within F32.
    const GAIN: u32 = if Self::SKIPS_BIAS && lost_exponent::<Self::Query>() > 60 { 60 } else { 0 };
    /// And the cache's scales make up the rest.
    const SCALE_FACTOR: f32 =
        if Self::SKIPS_BIAS { (1u64 << (lost_exponent::<Self::Query>() - Self::GAIN)) as f32 } else { 1.0 };
    /// Within a stage.
    const VALUES_START: u32 = if Self::LATENT { 0 } else { KeyTile::<Self>::BYTES };
    const STAGE_BYTES: u32 = KeyTile::<Self>::BYTES + if Self::LATENT { 0 } else { ValueTile::<Self>::BYTES };
    const STAGES_START: u32 = SHARES_START + if Self::MEMBERS > 1 { WARPS * 16 * Self::TeamKeys::VALUE * 4 } else { 0 };

    const GEOMETRY: Geometry = {
        let tail = Self::KeySize::VALUE - Self::ValueSize::VALUE;
        assert!(tail == if Self::LATENT { 16 * Self::MEMBERS } else { 0 }, "the members share out a key");
        assert!(Self::TEAMS * Self::TeamKeys::VALUE == Self::BlockKeys::VALUE, "the teams share out a block");
        assert!(WARPS * NARROW_ROWS * Slab::VALUE * 4 <= Self::STAGE_BYTES, "the warps' sums fit in one stage");
        assert!(Segments::SHORTEST.is_multiple_of(Self::BlockKeys::VALUE), "a segment is whole blocks");
        Geometry {
            shared_bytes: Self::STAGES_START,
            stage_bytes: Self::STAGE_BYTES,
            tile_rows: NARROW_ROWS * Self::TEAMS,
            block_keys: Self::BlockKeys::VALUE,
            warp_columns: Slab::VALUE,
        }
    };
}

macro_rules! layouts {
    ($($shape:ty: $block_keys:literal, $team_keys:literal;)*) => {$(
        impl<H: Half> Layout for $shape {
            type BlockKeys = N<$block_keys>;
            type TeamKeys = N<$team_keys>;
        }
    )*};
}

layouts! {
    General<H, N<128>>: 64, 16;
    General<H, N<256>>: 32, 16;
    General<H, N<512>>: 16, 16;
    Fp8<H, N<128>>: 128, 32;
    Fp8<H, N<256>>: 64, 32;
    Fp8<H, N<512>>: 32, 32;
    Latent<H>: 32, 32;
}

impl<S: Layout> Layout for Invariant<S> {
    type BlockKeys = S::BlockKeys;
    type TeamKeys = S::TeamKeys;
}
