//! Attention: a planning kernel, two work kernels, and the merge of states. `docs/attention-kernels.md` explains them.

mod gather;
mod merge;
mod output;
pub mod params;
pub mod planner;
pub mod request;
mod softmax;
pub mod states;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
pub mod warpgroups;
pub mod warps;
pub mod work;

use wustite_simt::{Bf16, F16, kernel};

kernel!(plan_attention(planner::PlanParams), threads = planner::THREADS, min_blocks = 1, planner::plan);
kernel!(merge_states_bf16(states::MergeParams), threads = states::THREADS, min_blocks = 1, states::merge::<Bf16>);
kernel!(merge_states_f16(states::MergeParams), threads = states::THREADS, min_blocks = 1, states::merge::<F16>);

macro_rules! work_kernels {
    ($($half:ty, $dim:literal: $warps:ident, $warpgroups:ident;)*) => {$(
        kernel!(
            $warps(params::Params),
            threads = warps::THREADS,
            min_blocks = 2,
            warps::attend::<$half, $dim, { warps::block_keys($dim) }>
        );
        #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
        kernel!(
            tensor_maps $warpgroups(warpgroups::MappedParams),
            threads = warpgroups::THREADS,
            min_blocks = 1,
            warpgroups::attend::<
                $half,
                $dim,
                { warpgroups::block_keys($dim) },
                { warpgroups::block_keys($dim) as usize / 8 },
                { if $dim == 64 { 8 } else { 16 } },
                { usize::div_ceil($dim, 128) },
            >
        );
    )*};
}

work_kernels! {
    Bf16, 64: attend_warps_bf16_64, attend_warpgroups_bf16_64;
    Bf16, 128: attend_warps_bf16_128, attend_warpgroups_bf16_128;
    Bf16, 256: attend_warps_bf16_256, attend_warpgroups_bf16_256;
    F16, 64: attend_warps_f16_64, attend_warpgroups_f16_64;
    F16, 128: attend_warps_f16_128, attend_warpgroups_f16_128;
    F16, 256: attend_warps_f16_256, attend_warpgroups_f16_256;
}
