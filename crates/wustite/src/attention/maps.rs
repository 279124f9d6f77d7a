//! The tensor maps of the caches that a plan has run on.

use std::collections::HashMap;

use wustite_kernels::attention::extras::Extras;
use wustite_kernels::attention::params::Params;
use wustite_kernels::attention::warpgroups::{BOX, BOX_KEYS, TALL_BOX_KEYS};
use wustite_simt::tma::{MapLayout, TensorMap};

use super::AttentionSpec;
use super::kernels::{Choice, Entry};
use crate::{Device, Result};

/// The driver's limit on a tensor map's strides.
const MAX_STRIDE: u64 = 1 << 40;

/// More than a model has layers. A caller whose cache moves at every step fills it, and starts again.
const KEPT: usize = 256;

/// All that the maps depend on, beside the spec. They hold no more than this, so they never go out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Placement {
    addresses: [u64; 2],
    pool: u64,
    strides: [[u64; 3]; 2],
}

/// The driver takes longer to encode a pair than the rest of a run's checks take.
#[derive(Debug)]
pub(super) struct Maps {
    pub box_keys: u32,
    kept: HashMap<Placement, Option<[TensorMap; 2]>>,
}

impl Maps {
    pub fn new(spec: &AttentionSpec, kernel: Choice) -> Self {
        let is_plain = matches!(kernel.entry, Entry::Warpgroups(_));
        // A window's first block may start in the middle of a tall box, and its boxes would then cross pages.
        let pages_fit =
            spec.page_size.is_none_or(|size| size.is_multiple_of(TALL_BOX_KEYS as usize) && spec.window.is_none());
        let is_tall = is_plain && pages_fit && kernel.geometry.block_keys == 4 * TALL_BOX_KEYS;
        Self { box_keys: if is_tall { TALL_BOX_KEYS } else { BOX_KEYS }, kept: HashMap::new() }
    }

    /// The maps of the keys and of the values, if whole boxes fit in the pages and need no widening.
    pub fn get(
        &mut self,
        device: &Device,
        spec: &AttentionSpec,
        params: &Params,
        extras: &Extras,
    ) -> Result<Option<[TensorMap; 2]>> {
        let placement = Placement {
            addresses: [params.keys.base.address(), params.values.address()],
            pool: params.pool_pages.into(),
            strides: [(params.keys, params.page_stride), (extras.values, extras.value_page_stride)]
                .map(|(page, page_stride)| [page.token_stride, page.head_stride, page_stride]),
        };
        if let Some(&maps) = self.kept.get(&placement) {
            return Ok(maps);
        }
        if self.kept.len() == KEPT {
            self.kept.clear();
        }
        Ok(*self.kept.entry(placement).or_insert(placement.encode(device, spec, self.box_keys)?))
    }
}

impl Placement {
    fn encode(self, device: &Device, spec: &AttentionSpec, box_keys: u32) -> Result<Option<[TensorMap; 2]>> {
        let (tokens, pages) = spec.page_size.map_or((self.pool, 1), |size| (size as u64, self.pool));
        let layouts = [(0, spec.head_dim), (1, spec.value_dim)].map(|(side, size)| {
            let sizes = [(size * spec.dtype.size()) as u64, tokens, spec.kv_heads as u64, pages];
            // A dimension of one element may have any stride, but the driver checks it all the same.
            let strides =
                std::array::from_fn(|dim| if sizes[dim + 1] > 1 { self.strides[side][dim] } else { sizes[0] });
            MapLayout { address: self.addresses[side], sizes, strides, box_sizes: [BOX[0], box_keys, BOX[2], BOX[3]] }
        });
        let boxes_fit = spec.page_size.map_or(tokens >= box_keys.into(), |size| size.is_multiple_of(box_keys as usize));
        let strides_fit =
            layouts.iter().flat_map(|layout| layout.strides).all(|stride| (1..MAX_STRIDE).contains(&stride));
        let rows_fit = layouts.iter().all(|layout| layout.sizes[0] >= BOX[0].into());
        if !boxes_fit || !rows_fit || !strides_fit || self.pool == 0 || spec.cache_dtype != spec.dtype {
            return Ok(None);
        }
        Ok(Some([device.tensor_map(&layouts[0])?, device.tensor_map(&layouts[1])?]))
    }
}
