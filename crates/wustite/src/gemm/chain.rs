//! Launches the kernels for few rows whose sums are one chain, as the persistent kernel's are.

use std::fmt;

use wustite_kernels::chain::entries::{KERNELS, Key};
use wustite_kernels::chain::{Params, single_bytes};
use wustite_kernels::common::rounding;
use wustite_kernels::gemm::{self, THREADS, TokenFeed};
use wustite_simt::Kernel;

use super::invariant_tile::{self, Blocks};
use super::native::{Grid, tensor_maps};
use super::order::Order;
use super::quantizer::{Quantizer, rounding};
use super::tile::{Form, Tile};
use super::{GemmSpec, Weights, map_rows};
use crate::runtime::Function;
use crate::{Device, DeviceInfo, Error, Result, Scope, View};

/// A block that rounds its own token must leave most of its shared memory to the ring.
const MOST_SINGLE_BYTES: u32 = 40 << 10;

pub(super) struct Chain {
    spec: GemmSpec,
    feed: TokenFeed,
    function: Function<Params>,
    grid: Grid,
    quantizer: Option<Quantizer>,
}

type Row = &'static (Key, &'static Kernel<Params>);

fn form(key: &Key) -> Form {
    Form { warpgroups: key.tile[0] == 64, order: Order::Chain, tokens: key.tokens }
}

fn blocks(key: &Key) -> Blocks {
    let (form, [_, warp_tokens]) = (form(key), key.tile);
    // The last stage's chain adds to the kernel's time, so stages are shallow. But a strip's copies must not be short.
    let (most_tokens, most_depth) = match (key.tokens, key.codec) {
        (TokenFeed::None, _) => (1, 2048),
        (TokenFeed::Codes, _) => (warp_tokens, 512),
        (TokenFeed::Halves, Some(_)) => (4 * warp_tokens, 512),
        (TokenFeed::Halves, None) => (if form.warpgroups { warp_tokens } else { 2 * warp_tokens }, 256),
    };
    Blocks { form, warp: key.tile, most_tokens, most_depth }
}

/// The kernel and the tile for a layer, or for the tile that it forces.
pub(super) fn choose(spec: &GemmSpec, info: &DeviceInfo) -> Option<(Row, Tile)> {
    let (format, codec) = (spec.dtype.format().ok()?, spec.weight_format.map(|format| format.layout().0));
    let kernels = KERNELS.iter().filter(|(key, _)| {
        (key.format, key.codec, key.tokens != TokenFeed::Halves) == (format, codec, spec.may_quantize())
            && key.norm == (key.tokens == TokenFeed::None && spec.epsilon.is_some())
    });
    let best = |single: bool| {
        let kernels = kernels.clone().filter(|(key, _)| single == (key.tokens == TokenFeed::None));
        invariant_tile::choose(spec, kernels.map(|(key, _)| blocks(key)), info)
    };
    let has_room = |(blocks, tile): &(Blocks, Tile)| {
        tile.tiling(spec, blocks.form, false).is_some_and(|tiling| single_bytes(&tiling) <= MOST_SINGLE_BYTES)
    };
    let single = || (spec.max_rows == 1).then(|| best(true)).flatten().filter(has_room);
    let tile = spec.tile.or_else(|| Some(single().or_else(|| best(false))?.1))?;
    Some((kernels.clone().find(|(key, _)| key.tile == tile.warp)?, tile))
}

impl Chain {
    /// It takes the spec's norm only if it [quantises](Self::quantizes).
    pub fn plan(spec: &GemmSpec, device: &Device) -> Result<Self> {
        let unfit = || Error::Unsupported(format!("{spec} has no kernel with {:?}", spec.tile));
        let ((key, kernel), tile) = choose(spec, device.info()).ok_or_else(unfit)?;
        let tiling = tile.tiling(spec, form(key), false).ok_or_else(unfit)?;
        Ok(Self {
            spec: *spec,
            feed: key.tokens,
            function: device.function(kernel, form(key).shared_bytes(&tiling))?,
            grid: Grid::new(spec, &tile, tiling, device.info())?,
            quantizer: (key.tokens == TokenFeed::Codes).then(|| Quantizer::plan(spec, device)).transpose()?,
        })
    }

    pub fn quantizes(&self) -> bool {
        self.feed != TokenFeed::Halves
    }

    pub fn workspace_bytes(&self) -> usize {
        self.quantizer.as_ref().map_or(0, Quantizer::workspace_bytes)
    }

    /// The arguments have passed the plan's checks, and are not empty.
    pub fn run(&self, scope: &mut Scope<'_>, x: View<'_>, weights: Weights<'_>, y: View<'_>) -> Result<()> {
        let (product, blocks) = self.grid.bind(scope, x, weights, y)?;
        let product = gemm::Params { scale: 1.0, chain_scale: product.scale, ..product };
        let mut params = Params { product, rounding: rounding::Params::NONE };
        if let Some(quantizer) = &self.quantizer {
            let (codes, scales) = quantizer.run(&self.spec, scope, x, weights.norm)?;
            params.product.maps[1] = map_rows(scope, "x", &codes, product.tiling.tokens)?;
            params.rounding.scales = scales;
        } else if self.quantizes() {
            params.rounding = rounding(&self.spec, scope, x, weights.norm, THREADS)?;
        } else {
            params.product.maps = tensor_maps(scope.device(), &product)?;
        }
        // SAFETY: the kernel stays within the rows and columns that `params` gives, which are the admitted views'.
        unsafe { scope.launch(&self.function, [blocks, 1], &params) }
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.quantizer.is_some() { "quantisation, then " } else { "" })?;
        write!(f, "native {:?}, {}", self.function, self.grid)
    }
}

#[cfg(test)]
pub(super) fn fits(spec: &GemmSpec, info: &DeviceInfo) -> bool {
    let tiling = |((key, _), tile): (Row, Tile)| Some(form(key).shared_bytes(&tile.tiling(spec, form(key), false)?));
    choose(spec, info).and_then(tiling).is_some_and(|bytes| bytes <= info.shared_memory)
}
