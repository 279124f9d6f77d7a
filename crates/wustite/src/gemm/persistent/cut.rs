//! Chooses the persistent kernel's tile from the shape and the device.

use wustite_kernels::common::bricks::{BRICK_INPUTS, PANEL_INPUTS, STRIP_ROWS};
use wustite_kernels::persistent::entries::{KERNELS, Key};
use wustite_kernels::persistent::{GROUP_ROWS, Layout, MAX_SLOTS};

use crate::gemm::GemmSpec;
use crate::{DeviceInfo, Result};

/// What an SM takes in from L2 in a cycle.
const BYTES_PER_CYCLE: u64 = 56;
/// What small tiles leave to a block of the kernel before or after them, which can then wait on the same SM.
const SPARE_BYTES: u32 = 3 << 10;

/// How the persistent kernel cuts `y` into tiles. Internal: no stable API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// Rows of `y` in a tile.
    pub tokens: u32,
    /// Rows of `w` in a tile: 128, or 64 with half the depth for each consumer.
    pub weight_rows: u32,
    /// Blocks that share their tokens: 1 or 2.
    pub cluster: u32,
    /// The most that a block may take.
    pub shared_bytes: u32,
}

/// The inputs in a slot of weights.
pub(super) fn step_inputs(spec: &GemmSpec) -> u32 {
    if spec.weight_format.is_some() { BRICK_INPUTS } else { PANEL_INPUTS }
}

pub(super) fn steps(spec: &GemmSpec) -> u32 {
    (spec.inputs as u32).div_ceil(step_inputs(spec))
}

fn weight_slot_bytes(spec: &GemmSpec) -> u32 {
    let bricks = spec.weight_format.map(|format| format.layout().1);
    bricks.map_or(Layout::PLAIN_SLOT_BYTES, |bricks| GROUP_ROWS / STRIP_ROWS * bricks.brick_bytes())
}

/// Slots of tokens for each one of weights.
fn lines(spec: &GemmSpec) -> u32 {
    if spec.may_quantize() { 1 } else { step_inputs(spec) / PANEL_INPUTS }
}

impl Cut {
    /// The quickest that there is a kernel for.
    pub(super) fn choose(spec: &GemmSpec, info: &DeviceInfo) -> Option<Self> {
        let cut = |tokens, weight_rows| {
            let cluster = if tokens == 256 && info.multiprocessors > 1 { 2 } else { 1 };
            let shared_bytes = info.shared_memory - if tokens < 256 { SPARE_BYTES } else { 0 };
            Self { tokens, weight_rows, cluster, shared_bytes }
        };
        let has_kernel = |cut: &Self| cut.key(spec).is_ok_and(|key| KERNELS.iter().any(|row| row.0 == key));
        let cuts = [256, 128, 64, 32]
            .into_iter()
            .filter(|&tokens| tokens > 32 || spec.max_rows <= 32)
            .flat_map(|tokens| [cut(tokens, 2 * GROUP_ROWS), cut(tokens, GROUP_ROWS)]);
        cuts.filter(|cut| has_kernel(cut) && cut.layout(spec).is_some()).min_by_key(|cut| cut.cycles(spec, info))
    }

    pub(super) fn key(&self, spec: &GemmSpec) -> Result<Key> {
        let codec = spec.weight_format.map(|format| format.layout().0);
        Ok(Key { format: spec.dtype.format()?, codec, quantized: spec.may_quantize(), tokens: self.tokens })
    }

    /// Columns of `y` in a tile.
    pub(super) fn outputs(&self, spec: &GemmSpec) -> u32 {
        self.weight_rows / spec.halves() as u32
    }

    /// The tiles of a run with this many rows, with those that only fill a cluster.
    pub(super) fn tiles(&self, spec: &GemmSpec, rows: usize) -> u64 {
        let across = (spec.outputs as u32).div_ceil(self.outputs(spec)).next_multiple_of(self.cluster);
        across as u64 * rows.div_ceil(self.tokens as usize) as u64
    }

    /// The busiest SM's time. A step is bound by the tensor cores, by its loads or by what one consumer must do in turn,
    /// and a tile ends with its stores.
    fn cycles(&self, spec: &GemmSpec, info: &DeviceInfo) -> u64 {
        let (tokens, groups, lines) = (self.tokens as u64, (self.weight_rows / GROUP_ROWS) as u64, lines(spec) as u64);
        let products = lines * 2 * tokens;
        let in_turn = products + spec.weight_format.map_or(0, |_| if spec.may_quantize() { 200 } else { 550 });
        let bytes = groups * weight_slot_bytes(spec) as u64 + lines * 128 * tokens;
        let tile = steps(spec) as u64 * (groups * products).max(groups * in_turn / 2).max(bytes / BYTES_PER_CYCLE)
            + 500
            + 5 * groups * tokens;
        self.tiles(spec, spec.max_rows).div_ceil(info.multiprocessors.into()) * tile
    }

    /// The deepest rings that fit, unless the cut breaks one of the kernel's limits.
    pub(crate) fn layout(&self, spec: &GemmSpec) -> Option<Layout> {
        let splits_depth = self.weight_rows == GROUP_ROWS;
        let fitting = |slots: [u32; 2]| {
            let layout = Layout::new(self.cluster, splits_depth, self.tokens, weight_slot_bytes(spec), slots);
            (slots.iter().all(|&slots| slots <= MAX_SLOTS) && layout.shared_bytes() <= self.shared_bytes)
                .then_some(layout)
        };
        let may_split = spec.gate.is_none() && steps(spec) > 1 && !spec.batch_invariant;
        let shape_fits = if splits_depth { may_split } else { self.weight_rows == 128 };
        let mut layout = fitting([3, 2]).filter(|_| shape_fits && matches!(self.cluster, 1 | 2))?;
        loop {
            // The ring that holds fewer inputs grows first. On a tie that is the weights', which come from further.
            let Layout { token_slots: tokens, weight_slots: weights, .. } = layout;
            let mut choices = [[tokens, weights + 1], [tokens + 1, weights]];
            choices.rotate_left(usize::from(tokens < weights * lines(spec)));
            match choices.into_iter().find_map(fitting) {
                Some(deeper) => layout = deeper,
                None => return Some(layout),
            }
        }
    }
}
