//! Launching the attention kernels.

use std::f32::consts::{LN_2, LOG2_E};
use std::sync::Arc;

use wustite_kernels::attention::extras::Extras;
use wustite_kernels::attention::params::{Heads, Params};
use wustite_kernels::attention::planner::{self, PlanParams};
use wustite_kernels::attention::request::Metadata;
use wustite_kernels::attention::tree::{self, TreeParams};
use wustite_kernels::attention::warpgroups::MappedParams;
use wustite_kernels::attention::wide_merge::{self, WideMergeParams};
use wustite_kernels::attention::work::VACANT;
use wustite_kernels::attention::{general_warps, warpgroups};
use wustite_kernels::common::status::Status;
use wustite_simt::{Divisor, Global};

use super::kernels::Entry;
use super::maps::Maps;
use super::schedule::Schedule;
use super::{Arguments, AttentionAlgorithm, AttentionSpec, Pool};
use crate::kernel_table::find;
use crate::limits::MAX_COUNT;
use crate::runtime::Function;
use crate::{DType, Error, Result, Scope, Stream, Tensor};

#[derive(Debug)]
enum WorkKernel {
    Warps(Function<Params>),
    GeneralWarps(Function<general_warps::GeneralParams>),
    Warpgroups(Function<MappedParams>),
    GeneralWarpgroups(Function<warpgroups::general::GeneralParams>),
}

#[derive(Debug)]
pub(super) struct Gpu {
    pub schedule: Schedule,
    planner: Function<PlanParams>,
    trees: Option<Function<TreeParams>>,
    work: WorkKernel,
    merge: Option<Function<WideMergeParams>>,
    maps: Maps,
}

impl Gpu {
    pub fn new(spec: &AttentionSpec, schedule: Schedule, workspace: &mut Tensor) -> Result<Self> {
        let (needed, given) = (schedule.layout.bytes, workspace.bytes());
        if given < needed {
            return Err(Error::WorkspaceTooSmall { needed, given });
        }
        if !workspace.view().address().is_multiple_of(16) {
            return Err(Error::argument("workspace", "must be aligned to 16 bytes"));
        }
        if Arc::strong_count(&workspace.storage) > 1 {
            // A graph that holds it could overwrite what the plan has checked.
            return Err(Error::InFlight { argument: "workspace" });
        }
        // A run may reach the device before any update does, as when the update was captured and not yet replayed.
        Stream::new(workspace.device())?.scope(|scope| {
            let (bytes, slots) = (workspace.view_mut().reinterpret(DType::U8)?, schedule.layout.slots_start());
            scope.fill_bytes(bytes.narrow(0, 0..slots)?, 0)?;
            scope.fill_bytes(bytes.narrow(0, slots..needed)?, VACANT as u8)
        })?;
        let (device, bytes) = (workspace.device(), schedule.shared_bytes);
        let work = match schedule.kernel.entry {
            Entry::Warps(kernel) => WorkKernel::Warps(device.function(kernel, bytes)?),
            Entry::GeneralWarps(kernel) => WorkKernel::GeneralWarps(device.function(kernel, bytes)?),
            Entry::Warpgroups(kernel) => WorkKernel::Warpgroups(device.function(kernel, bytes)?),
            Entry::GeneralWarpgroups(kernel) => WorkKernel::GeneralWarpgroups(device.function(kernel, bytes)?),
        };
        let trees = spec.trees.then(|| device.function(&tree::plan_trees, 0)).transpose()?;
        let merge = || device.function(find(wide_merge::KERNELS, spec.dtype.format()?)?[0], wide_merge::SHARED_BYTES);
        let planner = if spec.batch_invariant { &planner::plan_invariant_attention } else { &planner::plan_attention };
        Ok(Self {
            schedule,
            planner: device.function(planner, schedule.planning_bytes)?,
            trees,
            work,
            merge: schedule.merges_apart.then(merge).transpose()?,
            maps: Maps::new(spec, schedule.kernel),
        })
    }

    /// # Safety
    /// The metadata, its parents and this plan's workspace are admitted, and the metadata is within the spec's capacity.
    pub unsafe fn update(
        &self,
        scope: &mut Scope<'_>,
        spec: &AttentionSpec,
        workspace: Global<u8>,
        metadata: Metadata,
        parents: Global<i32>,
    ) -> Result<()> {
        let schedule = &self.schedule;
        let params = PlanParams {
            metadata,
            workspace: schedule.layout.at(workspace),
            status: scope.status()?,
            workers: Divisor::new(schedule.workers),
            kv_heads: Divisor::new(spec.kv_heads as u32),
            group: Divisor::new(spec.group() as u32),
            mask: spec.widest_mask(),
            costs: schedule.costs,
            block_shift: schedule.block_keys.ilog2(),
            tile_shift: schedule.tile_rows.ilog2(),
            narrow_shift: schedule.narrow_rows.ilog2(),
            narrow_blocks: schedule.narrow_blocks,
            slots: schedule.slots,
            draws: (schedule.algorithm == AttentionAlgorithm::Warpgroups).into(),
        };
        // SAFETY: the kernel checks each offset before it follows it, and the workspace is sized for the capacity.
        unsafe { scope.launch(&self.planner, [schedule.planning_blocks, 1], &params)? };
        let Some(trees) = self.trees.as_ref().filter(|_| metadata.requests > 0) else { return Ok(()) };
        let params = TreeParams {
            metadata,
            parents,
            hidden: schedule.layout.hidden_keys(workspace),
            header: params.workspace.header,
            status: params.status,
            window: spec.mask().window as u64,
        };
        // SAFETY: it checks each request against `max_tokens`, which both the parents and the masks have room for.
        unsafe { scope.launch(trees, [metadata.requests, 1], &params) }
    }

    /// # Safety
    /// The arguments and this plan's workspace are admitted, and the arguments have the spec's shapes.
    pub unsafe fn run(
        &mut self,
        scope: &mut Scope<'_>,
        spec: &AttentionSpec,
        workspace: Global<u8>,
        arguments: &Arguments,
        status: Status,
    ) -> Result<()> {
        let Arguments { queries, out, lse, sinks, .. } = *arguments;
        let [(keys, page_stride), (values, value_page_stride)] = arguments.cache.map(|Pool { page, page_stride }| {
            (if spec.page_size.is_some() { page } else { Heads { token_stride: page_stride, ..page } }, page_stride)
        });
        let params = Params {
            queries,
            out,
            lse,
            keys,
            values: values.base,
            page_stride,
            sinks,
            workspace: self.schedule.layout.at(workspace),
            status,
            group: Divisor::new(spec.group() as u32),
            page_size: Divisor::new(spec.page_size.unwrap_or(1) as u32),
            mask: spec.widest_mask(),
            tokens: arguments.tokens.min(MAX_COUNT) as u32,
            pool_pages: arguments.pool.min(MAX_COUNT) as u32,
            slots: self.schedule.slots,
            scale: spec.soft_cap.unwrap_or(spec.scale) * LOG2_E,
            cap_scale: spec.soft_cap.map_or(0.0, |cap| spec.scale / cap),
            lse_scale: if spec.lse_base_2 { 1.0 } else { LN_2 },
            zero: 0,
            gate: arguments.gate,
        };
        let chunks = |size: usize, dtype: DType| (size * dtype.size() / 16) as u32;
        let extras = Extras {
            values,
            value_page_stride,
            scales: arguments.scales,
            hidden: self.schedule.layout.hidden_keys(workspace),
            chunks: [
                chunks(spec.head_dim, spec.cache_dtype),
                chunks(spec.value_dim, spec.cache_dtype),
                chunks(spec.head_dim, spec.dtype),
            ],
            output_chunks: chunks(spec.value_dim, spec.dtype),
            window: spec.mask().window,
            stages: self.schedule.stages,
        };
        let mut mapped = |scope: &Scope<'_>| {
            let maps = self.maps.get(scope.device(), spec, &params, &extras)?;
            let box_keys = maps.map_or(0, |_| self.maps.box_keys.into());
            Ok::<_, Error>(MappedParams { maps: maps.unwrap_or_default(), params, box_keys })
        };
        let grid = [self.schedule.workers, 1];
        // SAFETY: the kernels follow only what the planning kernel checked, and do nothing unless `tokens` and
        // `pool_pages` cover what it checked against.
        unsafe {
            match &self.work {
                WorkKernel::Warps(function) => scope.launch(function, grid, &params),
                WorkKernel::GeneralWarps(function) => {
                    scope.launch(function, grid, &general_warps::GeneralParams { params, extras })
                }
                WorkKernel::Warpgroups(function) => {
                    let all = mapped(scope)?;
                    scope.launch(function, grid, &all)
                }
                WorkKernel::GeneralWarpgroups(function) => {
                    let all = warpgroups::general::GeneralParams { plain: mapped(scope)?, extras };
                    scope.launch(function, grid, &all)
                }
            }?;
            let Some(merge) = &self.merge else { return Ok(()) };
            let (work, workers) = (general_warps::GeneralParams { params, extras }, self.schedule.workers);
            let blocks = wide_merge::BLOCKS_PER_SM * scope.device().info().multiprocessors;
            scope.launch(merge, [blocks, 1], &WideMergeParams { work, workers, padding: 0 })
        }
    }
}
