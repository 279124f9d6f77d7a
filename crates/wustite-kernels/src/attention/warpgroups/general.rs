//! The kernels for shapes that are not plain. Each module is an image, and lists smaller shapes first.

use wustite_simt::tma::MapRef;
use wustite_simt::{Bf16, F16, N, kernel};

use super::layout::Layout;
use super::{MappedParams, THREADS, attend};
use crate::attention::extras::Extras;
use crate::attention::shape::{Fp8, General, Latent, work_kernels};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GeneralParams {
    pub plain: MappedParams,
    pub extras: Extras,
}

const _: () = assert!(size_of::<GeneralParams>() == size_of::<MappedParams>() + size_of::<Extras>(), "no padding");

#[inline(always)]
pub(crate) fn attend_general<S: Layout<Extras = Extras>>(all: &GeneralParams, key_map: MapRef) {
    attend::<S>(&all.plain, &all.extras, key_map);
}

macro_rules! declare {
    ($name:ident, $shape:ty) => {
        kernel!(tensor_maps $name(GeneralParams), threads = THREADS, min_blocks = 1, attend_general::<$shape>);
    };
}

#[cfg(not(wustite_family = "invariant"))]
pub mod floats {
    use super::*;

    work_kernels! {
        GeneralParams, Layout, declare;
        general_warpgroups_bf16_96: General<Bf16, N<96>>,
        general_warpgroups_bf16_128: General<Bf16, N<128>>,
        general_warpgroups_bf16_192: General<Bf16, N<192>, N<128>>,
        general_warpgroups_bf16_256: General<Bf16, N<256>>,
        general_warpgroups_bf16_512: General<Bf16, N<512>>,
        general_warpgroups_f16_96: General<F16, N<96>>,
        general_warpgroups_f16_128: General<F16, N<128>>,
        general_warpgroups_f16_192: General<F16, N<192>, N<128>>,
        general_warpgroups_f16_256: General<F16, N<256>>,
        general_warpgroups_f16_512: General<F16, N<512>>,
    }
}

#[cfg(not(wustite_family = "invariant"))]
pub mod fp8 {
    use super::*;

    work_kernels! {
        GeneralParams, Layout, declare;
        fp8_warpgroups_bf16_128: Fp8<Bf16, N<128>>,
        fp8_warpgroups_bf16_256: Fp8<Bf16, N<256>>,
        fp8_warpgroups_bf16_512: Fp8<Bf16, N<512>>,
        fp8_warpgroups_f16_128: Fp8<F16, N<128>>,
        fp8_warpgroups_f16_256: Fp8<F16, N<256>>,
        fp8_warpgroups_f16_512: Fp8<F16, N<512>>,
    }
}

#[cfg(not(wustite_family = "invariant"))]
pub mod latent {
    use super::*;

    work_kernels! {
        GeneralParams, Layout, declare;
        latent_warpgroups_bf16: Latent<Bf16>,
        latent_warpgroups_f16: Latent<F16>,
    }
}

#[cfg(not(target_arch = "nvptx64"))]
pub static TABLES: &[crate::attention::shape::WorkKernels<GeneralParams>] =
    &[floats::KERNELS, fp8::KERNELS, latent::KERNELS];
