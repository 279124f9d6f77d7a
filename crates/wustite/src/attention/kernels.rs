//! Finding the work kernel for a spec: a plain one if there is one, and otherwise the smallest general one that fits.

use wustite_kernels::attention::params::Params;
use wustite_kernels::attention::shape::{GATED_SIZE, Geometry, Key, WorkKernel, WorkKernels};
use wustite_kernels::attention::warpgroups::MappedParams;
use wustite_kernels::attention::{general_warps, warpgroups, warps};
use wustite_kernels::invariant;
use wustite_simt::{Format, Kernel};

use super::{AttentionAlgorithm, AttentionSpec};
use crate::{DType, Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    Warps(&'static Kernel<Params>),
    GeneralWarps(&'static Kernel<general_warps::GeneralParams>),
    Warpgroups(&'static Kernel<MappedParams>),
    GeneralWarpgroups(&'static Kernel<warpgroups::general::GeneralParams>),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub entry: Entry,
    /// What it is compiled for.
    pub key: Key,
    pub geometry: Geometry,
}

fn first<P>(
    tables: &[WorkKernels<P>],
    entry: fn(&'static Kernel<P>) -> Entry,
    suits: impl Fn(Key) -> bool,
) -> Option<Choice> {
    let (key, WorkKernel { kernel, geometry }) = tables.iter().copied().flatten().find(|row| suits(row.0))?;
    Some(Choice { entry: entry(kernel), key: *key, geometry: *geometry })
}

impl Choice {
    pub fn new(spec: &AttentionSpec, algorithm: AttentionAlgorithm) -> Result<Self> {
        let wanted = Key {
            query: spec.dtype.format()?,
            cache: if spec.cache_dtype == DType::F8E4M3 { Format::E4m3 } else { spec.cache_dtype.format()? },
            key_size: spec.head_dim as u32,
            value_size: spec.value_dim as u32,
            latent: spec.latent,
            invariant: spec.batch_invariant,
        };
        let whole_chunks = (spec.head_dim | spec.value_dim).is_multiple_of(16);
        if spec.output_gate && (spec.latent || wanted.key_size.max(wanted.value_size) > GATED_SIZE) {
            let sizes = spec.describe_sizes();
            return Err(Error::Unsupported(format!("on a GPU, an output gate for head size {sizes}: the most is 256")));
        }
        let gates = |key: Key| !spec.output_gate || key.value_size == GATED_SIZE;
        let is_plain = |key| key == wanted && !spec.trees && gates(key);
        let covers = |key: Key| whole_chunks && key.covers(wanted) && gates(key);
        let found = match algorithm {
            AttentionAlgorithm::Warps if spec.batch_invariant => {
                first(&[invariant::warps::KERNELS], Entry::GeneralWarps, covers)
            }
            AttentionAlgorithm::Warpgroups if spec.batch_invariant => {
                first(&[invariant::warpgroups::KERNELS], Entry::Warpgroups, is_plain)
                    .or_else(|| first(&[invariant::fp8_warpgroups::KERNELS], Entry::GeneralWarpgroups, covers))
            }
            AttentionAlgorithm::Warps => first(&[warps::entries::KERNELS], Entry::Warps, is_plain)
                .or_else(|| first(general_warps::entries::TABLES, Entry::GeneralWarps, covers)),
            AttentionAlgorithm::Warpgroups => first(&[warpgroups::entries::KERNELS], Entry::Warpgroups, is_plain)
                .or_else(|| first(warpgroups::general::TABLES, Entry::GeneralWarpgroups, covers)),
        };
        found.ok_or_else(|| {
            let most = if spec.latent { "576, with values of up to 512" } else { "512" };
            Error::Unsupported(format!(
                "attention on a GPU takes head sizes that are multiples of 16 up to {most}, not {}",
                spec.describe_sizes()
            ))
        })
    }
}
