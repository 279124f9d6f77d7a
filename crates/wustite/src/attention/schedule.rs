//! The choice of kernel, grid and workspace: a pure function of the spec and the device.

use wustite_kernels::attention::general_warps::{LEAST_STAGES, MOST_STAGES};
use wustite_kernels::attention::invariant::carry_bytes;
use wustite_kernels::attention::invariant::segments::Segments;
use wustite_kernels::attention::planner::{self, Costs};
use wustite_kernels::attention::request::MAX_KEYS;
use wustite_kernels::attention::shape::Geometry;
use wustite_kernels::attention::work::{COUNTERS_PER_SLOT, EARLY_PAGE_IDS, HEADER_WORDS, Piece, Workspace};
use wustite_kernels::attention::{MOST_WIDE_PARTS, warps};
use wustite_simt::Global;

use super::kernels::Choice;
use super::{AttentionAlgorithm, AttentionSpec};
use crate::{DeviceInfo, Error, KernelSet, Result};

/// With fewer query rows in a step than this, the warpgroup kernel's slower start outweighs its faster products.
const LEAST_WARPGROUP_ROWS: usize = 256;

/// The rows of one `wgmma`, and so of the shortest tile that is worth having.
const WARPGROUP_ROWS: u32 = 64;

/// Page ids for each planning block that checks them.
const IDS_PER_BLOCK: usize = 2048;

/// In batch-invariant mode, the most room for the segments of split tiles. A request that finds none stays whole.
const SEGMENT_BYTES_PER_SM: usize = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub algorithm: AttentionAlgorithm,
    pub kernel: Choice,
    pub stages: u32,
    pub workers: u32,
    pub shared_bytes: u32,
    pub tile_rows: u32,
    pub block_keys: u32,
    pub costs: Costs,
    /// Whether a second launch merges the tiles that have many pieces.
    pub merges_apart: bool,
    pub narrow_rows: u32,
    pub narrow_blocks: u32,
    pub planning_blocks: u32,
    pub planning_bytes: u32,
    pub slots: u32,
    pub layout: Layout,
}

/// Where each part of the workspace starts, in the order of [`Workspace`], and then the trees' masks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    starts: [usize; 7],
    paged: bool,
    trees: bool,
    pub bytes: usize,
}

impl Layout {
    pub fn at(&self, base: Global<u8>) -> Workspace {
        let part = |index: usize| base.offset(self.starts[index] as u64);
        Workspace {
            header: part(0).cast(),
            pieces: part(1).cast(),
            page_ids: if self.paged { part(2).cast() } else { Global::NULL },
            counters: part(3).cast(),
            partial_lse: part(4).cast(),
            partial_out: part(5).cast(),
        }
    }

    /// The bytes of the plan's copy of the page ids.
    pub fn page_ids(&self) -> std::ops::Range<usize> {
        self.starts[2]..self.starts[3]
    }

    /// Null if the plan has no trees.
    pub fn hidden_keys(&self, base: Global<u8>) -> Global<u64> {
        if self.trees { base.offset(self.starts[6] as u64).cast() } else { Global::NULL }
    }

    /// Where the slots start. All before them is zero in a new workspace, and they are vacant.
    pub fn slots_start(&self) -> usize {
        self.starts[4]
    }
}

/// The room that partial results take.
struct Partials {
    slots: usize,
    counters: usize,
    /// In all the slots.
    rows: usize,
    sum_bytes: usize,
    /// Those that splitting adds to the step's.
    tiles: usize,
}

impl Partials {
    fn of_levelling(spec: &AttentionSpec, kernel: Choice, workers: u32) -> Self {
        let slots = 2 * workers as usize;
        let rows = slots * tallest_tile(spec, kernel);
        let sum_bytes = rows * kernel.key.value_size as usize * spec.dtype.size();
        Self { slots, counters: slots * COUNTERS_PER_SLOT as usize, rows, sum_bytes, tiles: 0 }
    }

    /// Each slot is one row in F32, and the workers' carries follow them.
    fn of_segments(spec: &AttentionSpec, kernel: Choice, workers: u32, device: &DeviceInfo) -> Self {
        let (value_size, columns) = (kernel.key.value_size, kernel.geometry.warp_columns);
        let keys = spec.page_size.map_or(usize::MAX, |size| size.saturating_mul(spec.max_page_ids));
        let segments = 1 + Segments::new(spec.mask()).index(keys.clamp(1, MAX_KEYS as usize) as u32 - 1) as usize;
        let slot_bytes = value_size as usize * size_of::<f32>();
        let most = SEGMENT_BYTES_PER_SM * device.multiprocessors as usize / slot_bytes;
        let slots = 1 + rows_in_step(spec).saturating_mul(segments).min(most);
        let warps = tallest_tile(spec, kernel).div_ceil(warps::NARROW_ROWS as usize) * (value_size / columns) as usize;
        let sum_bytes = slots * slot_bytes + warps * (workers * carry_bytes(columns)) as usize;
        // A request has at least a group of rows, and if it has several tiles they are at least half of 16 on average.
        Self { slots, counters: slots, rows: slots, sum_bytes, tiles: slots / spec.group().min(8) }
    }
}

fn tallest_tile(spec: &AttentionSpec, kernel: Choice) -> usize {
    (spec.max_tokens * spec.group()).min(kernel.geometry.tile_rows as usize)
}

impl Schedule {
    pub fn new(spec: &AttentionSpec, device: &DeviceInfo) -> Result<Self> {
        let algorithm = choose(spec, device)?;
        let kernel = Choice::new(spec, algorithm)?;
        let Geometry { stage_bytes, tile_rows, block_keys, .. } = kernel.geometry;
        let stages = stages(spec, kernel.geometry, device)?;
        let shared_bytes = kernel.geometry.shared_bytes + stages * stage_bytes;
        // The costs were fitted to timings of the workloads on an H200. That of merging 512 columns after `Warps` is an estimate.
        let wide = kernel.key.value_size > 256;
        let merges_apart = wide && !spec.batch_invariant;
        let most_parts = if merges_apart { MOST_WIDE_PARTS } else { u32::MAX };
        let costs = match algorithm {
            AttentionAlgorithm::Warps => {
                Costs { piece: 16, remainder_block: 16, split: 24, part: if wide { 7 } else { 4 }, most_parts }
            }
            AttentionAlgorithm::Warpgroups => {
                Costs { piece: 14, remainder_block: 14, split: 14, part: if wide { 48 } else { 4 }, most_parts }
            }
        };
        // A second worker on each SM fills the first one's gaps, but keeps the next kernel from starting early.
        let least_tiles = spec.kv_heads * (spec.max_tokens * spec.group() / tile_rows as usize).max(spec.max_requests);
        // Widening FP8 takes more instructions than one warp for each scheduler can issue.
        let wanted = least_tiles > device.multiprocessors as usize || spec.cache_dtype != spec.dtype;
        let doubled = wanted && 2 * shared_bytes < device.shared_memory;
        let workers = (device.multiprocessors * if doubled { 2 } else { 1 }).min(planner::THREADS);
        let planning_bytes = planner::shared_bytes(workers, spec.max_requests as u32, spec.batch_invariant);
        if shared_bytes.max(planning_bytes) > device.shared_memory {
            let (needed, limit) = (shared_bytes.max(planning_bytes), device.shared_memory);
            return Err(Error::Unsupported(format!(
                "this attention needs {needed} bytes of shared memory, of {limit}"
            )));
        }
        let (narrow_rows, narrow_blocks) = match algorithm {
            AttentionAlgorithm::Warps if spec.batch_invariant => (tile_rows, 0),
            AttentionAlgorithm::Warps => (warps::NARROW_ROWS, 6 * workers),
            AttentionAlgorithm::Warpgroups => (WARPGROUP_ROWS, 2 * workers),
        };

        let (group, requests) = (spec.group(), spec.max_requests);
        let partials = match spec.batch_invariant {
            true => Partials::of_segments(spec, kernel, workers, device),
            false => Partials::of_levelling(spec, kernel, workers),
        };
        let tiles = spec.kv_heads * (spec.max_tokens * group / narrow_rows as usize + requests) + partials.tiles;
        let page_ids = spec.page_size.map_or(0, |_| spec.max_page_ids);
        let sizes = [
            4 * HEADER_WORDS as usize,
            size_of::<Piece>() * ((planner::FIRST_TILE * workers) as usize + tiles.max(workers as usize)),
            4 * page_ids.max(EARLY_PAGE_IDS as usize),
            4 * partials.counters,
            8 * partials.rows,
            partials.sum_bytes,
            if spec.trees { 8 * spec.max_tokens } else { 0 },
        ];
        let mut bytes = 0;
        let starts = sizes.map(|size| {
            let start = bytes;
            bytes += size.next_multiple_of(128);
            start
        });
        let helpers = page_ids.div_ceil(IDS_PER_BLOCK).max(tiles.div_ceil(planner::THREADS as usize));
        let helpers = helpers.max(requests.div_ceil(planner::THREADS as usize / 32));
        Ok(Self {
            algorithm,
            kernel,
            stages,
            workers,
            shared_bytes,
            tile_rows,
            block_keys,
            costs,
            merges_apart,
            narrow_rows,
            narrow_blocks,
            planning_blocks: (1 + helpers as u32).min(planner::MAX_BLOCKS),
            planning_bytes,
            slots: partials.slots as u32,
            layout: Layout { starts, paged: spec.page_size.is_some(), trees: spec.trees, bytes },
        })
    }
}

/// Three if two workers then fit on an SM, and otherwise as many as one worker has room for.
fn stages(spec: &AttentionSpec, geometry: Geometry, device: &DeviceInfo) -> Result<u32> {
    let bytes = |stages: u32| geometry.shared_bytes + stages * geometry.stage_bytes;
    match spec.stages {
        Some(stages @ LEAST_STAGES..=MOST_STAGES) => Ok(stages),
        Some(stages) => Err(Error::argument("stages", format!("is {stages}, but must be from 2 to 4"))),
        None if 2 * bytes(3) < device.shared_memory => Ok(3),
        None => Ok((3..=MOST_STAGES).rfind(|&stages| bytes(stages) <= device.shared_memory).unwrap_or(LEAST_STAGES)),
    }
}

fn rows_in_step(spec: &AttentionSpec) -> usize {
    spec.max_tokens * spec.query_heads
}

fn choose(spec: &AttentionSpec, device: &DeviceInfo) -> Result<AttentionAlgorithm> {
    use AttentionAlgorithm::{Warpgroups, Warps};
    if spec.batch_invariant && spec.trees {
        // A node's keys lie in other slots than they would in a chain.
        return Err(Error::Unsupported("trees in batch-invariant mode on a GPU".to_owned()));
    }
    let obstacle = match device.kernel_set {
        Some(KernelSet::Hopper) if spec.batch_invariant && Choice::new(spec, Warpgroups).is_err() => {
            Some(format!("in batch-invariant mode for head size {}", spec.describe_sizes()))
        }
        Some(KernelSet::Hopper) => None,
        _ => Some("in the portable kernel set".to_owned()),
    };
    let large = spec.most_rows() > warps::NARROW_ROWS as usize && rows_in_step(spec) >= LEAST_WARPGROUP_ROWS;
    match (spec.algorithm, obstacle) {
        (Some(Warpgroups), Some(obstacle)) => Err(Error::Unsupported(format!("the warpgroups algorithm {obstacle}"))),
        (Some(algorithm), _) => Ok(algorithm),
        // The two algorithms give different bits, so in batch-invariant mode the capacity has no say.
        // Over a latent cache, `mma.sync` cannot keep up with memory even for decode.
        (None, None) if large || spec.batch_invariant || spec.latent => Ok(Warpgroups),
        (None, _) => Ok(Warps),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Device};

    #[test]
    fn every_shape_fits_the_smallest_gpu() {
        let mut device = Device::emulated(KernelSet::Portable).info().clone();
        device.shared_memory = 99 << 10;
        let spec = |dim| AttentionSpec::new(DType::BF16, 16, 1, dim).trees(true);
        let sizes = [128, 256, 512].map(|dim| [spec(dim), spec(dim).cache_dtype(DType::F8E4M3)]);
        let all = sizes.into_iter().flatten().chain([spec(576).latent(512)]);
        let stages: Vec<_> = all.map(|spec| Schedule::new(&spec, &device).unwrap().stages).collect();
        assert_eq!(stages, [3, 3, 2, 2, 2, 2, 2]);
    }

    #[test]
    fn the_longest_query_tells_a_short_chunk_from_decode() {
        let algorithm = |spec| choose(&spec, Device::emulated(KernelSet::Hopper).info()).unwrap();
        let spec = AttentionSpec::new(DType::BF16, 32, 8, 128);
        assert_eq!(algorithm(spec.capacity(64, 64, 4096)), AttentionAlgorithm::Warps);
        assert_eq!(algorithm(spec.capacity(64, 64, 4096).longest_query(64)), AttentionAlgorithm::Warpgroups);
        assert_eq!(algorithm(spec.capacity(64, 64, 4096).longest_query(usize::MAX)), AttentionAlgorithm::Warpgroups);
        assert_eq!(algorithm(spec.capacity(64, 256, 4096).longest_query(4)), AttentionAlgorithm::Warps);
    }
}
