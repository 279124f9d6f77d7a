//! Launching the delta rule's kernels.

use std::fmt;

use wustite_kernels::common::status::Status;
use wustite_kernels::delta::chunks::{prepare, scan};
use wustite_kernels::delta::params::{Floats, Matrix, Params, Terms};
use wustite_kernels::delta::{convolve, planner, recurrent};
use wustite_simt::{Divisor, Global};

use super::arguments::Arguments;
use super::batch::Metadata;
use super::spec::{DeltaRuleSpec, SHORT_TOKENS};
use super::workspace::Workspace;
use crate::kernel_table::find;
use crate::limits::MAX_COUNT;
use crate::rows::Rows;
use crate::runtime::Function;
use crate::{DType, Device, Result, Scope, Tensor};

#[derive(Debug)]
pub(super) struct Gpu {
    layout: Workspace,
    workspace: Tensor,
    planner: Function<planner::Params>,
    convolve: Function<Params>,
    recurrent: Function<Params>,
    stages_states: bool,
    /// For long requests that go in chunks, if there can be any.
    prepare: Option<Function<Params>>,
    /// What then goes through each long request: the scan of its chunks, or else the recurrence.
    long: Option<Function<Params>>,
}

fn matrix(rows: Rows) -> Matrix {
    Matrix { base: rows.raw.base, stride: rows.raw.outer_stride }
}

fn terms(rows: Rows) -> Terms {
    let apart = rows.raw.inner_stride * (rows.inner as u64 - 1);
    Terms { first: matrix(rows), apart, count: rows.inner as u64 }
}

fn floats(rows: Rows) -> Floats {
    Floats { base: rows.raw.base, element_bytes: rows.dtype.size() as u64 }
}

impl Gpu {
    pub fn new(spec: &DeltaRuleSpec, device: &Device) -> Result<Self> {
        let (layout, format) = (Workspace::new(spec, device), spec.dtype.format()?);
        let load = |table: wustite_kernels::Table<1, Params>, bytes| device.function(find(table, format)?[0], bytes);
        let (has_long, prepares) = (layout.chunks > 0, spec.prepares_chunks(device));
        // Only where a block can have a second item, since a smaller one can start beside the kernel before it.
        let (info, blocks) = (device.info(), recurrent::BLOCKS_PER_SM);
        let stages_states = spec.max_requests * spec.value_heads > (blocks * info.multiprocessors) as usize
            && blocks * recurrent::shared_bytes(true) < info.shared_memory;
        let long = || match prepares {
            true => load(scan::KERNELS, scan::SHARED_BYTES),
            false => load(recurrent::long::KERNELS, recurrent::long::SHARED_BYTES),
        };
        Ok(Self {
            layout,
            planner: device.function(&planner::plan_delta, planner::shared_bytes(spec.max_requests as u32))?,
            convolve: load(convolve::KERNELS, 0)?,
            recurrent: load(recurrent::KERNELS, recurrent::shared_bytes(stages_states))?,
            stages_states,
            prepare: (has_long && prepares).then(|| load(prepare::KERNELS, prepare::SHARED_BYTES)).transpose()?,
            long: has_long.then(long).transpose()?,
            workspace: Tensor::zeros(device, DType::U8, &[layout.bytes])?,
        })
    }

    /// Leaves the runs no work.
    pub fn clear(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        scope.fill_bytes(self.workspace.view_mut().narrow(0, 0..Workspace::HEADER_BYTES)?, 0)
    }

    /// # Safety
    /// The metadata is admitted, and within the spec's capacity.
    pub unsafe fn update(&mut self, scope: &mut Scope<'_>, spec: &DeltaRuleSpec, metadata: &Metadata) -> Result<()> {
        let params = planner::Params {
            query_indptr: metadata.query_indptr,
            sources: metadata.sources,
            destinations: metadata.destinations,
            lists: self.layout.lists(scope.write("workspace", &self.workspace.view_mut())?),
            status: scope.status()?,
            limits: metadata.limits,
            requests: metadata.requests as u32,
            short_tokens: SHORT_TOKENS as u32,
            value_heads: spec.value_heads as u32,
        };
        // SAFETY: the kernel lists only requests that lie apart within the capacity, for which the lists have room.
        unsafe { scope.launch(&self.planner, [1, 1], &params) }
    }

    /// # Safety
    /// The arguments are admitted, and have the spec's shapes.
    pub unsafe fn run(
        &mut self,
        scope: &mut Scope<'_>,
        spec: &DeltaRuleSpec,
        arguments: &Arguments,
        status: Status,
    ) -> Result<()> {
        let params = self.params(scope, spec, arguments, status)?;
        let multiprocessors = scope.device().info().multiprocessors as usize;
        let grid = |items: usize, each: u32| [items.min(multiprocessors * each as usize) as u32, 1];
        // SAFETY: the kernels follow only the lists, and do nothing unless `tokens` and `slots` cover what those were
        // checked against. The recurrent kernel's grid is within the list of short requests.
        unsafe {
            if arguments.recurrence.is_none() {
                let warps = (spec.max_requests + self.layout.chunks) * (2 * spec.key_heads + spec.value_heads);
                let grid = grid(warps.div_ceil(convolve::WARPS as usize), convolve::BLOCKS_PER_SM);
                return scope.launch(&self.convolve, grid, &params);
            }
            let heads = spec.max_requests * spec.value_heads;
            scope.launch(&self.recurrent, grid(heads, recurrent::BLOCKS_PER_SM), &params)?;
            self.prepare.iter().try_for_each(|prepare| scope.launch(prepare, [multiprocessors as u32, 1], &params))?;
            self.long.iter().try_for_each(|long| scope.launch(long, grid(heads, 1), &params))
        }
    }

    fn params(
        &mut self,
        scope: &mut Scope<'_>,
        spec: &DeltaRuleSpec,
        arguments: &Arguments,
        status: Status,
    ) -> Result<Params> {
        let Arguments { qkv, convolution, recurrence, out, slots } = *arguments;
        let base: Global<u8> = scope.write("workspace", &self.workspace.view_mut())?;
        let ([q, k, v], gating) = (qkv.map(matrix), recurrence.and_then(|recurrence| recurrence.gating));
        let spares = spec.overlap && 2 * spec.value_heads <= scope.device().info().multiprocessors as usize;
        Ok(Params {
            lists: self.layout.lists(base),
            states: recurrence.map_or(Matrix::NULL, |recurrence| recurrence.states),
            history: convolution.map_or(Matrix::NULL, |convolution| matrix(convolution.history)),
            history_stride: convolution.map_or(0, |convolution| convolution.history.raw.inner_stride),
            conv: convolution.map_or(Global::NULL, |convolution| convolution.weights.raw.base),
            a_log: gating.map_or(Floats::NULL, |gating| floats(gating.a_log)),
            dt_bias: gating.map_or(Floats::NULL, |gating| floats(gating.dt_bias)),
            norm: gating.map_or(Floats::NULL, |gating| floats(gating.norm)),
            q,
            k,
            v,
            z: gating.map_or(Matrix::NULL, |gating| matrix(gating.z)),
            a: recurrence.map_or(Terms::NULL, |recurrence| terms(recurrence.a)),
            b: recurrence.map_or(Terms::NULL, |recurrence| terms(recurrence.b)),
            out: matrix(out),
            readers: base.offset(self.layout.readers).cast(),
            ticket: base.offset(self.layout.ticket).cast(),
            prepared_keys: base.offset(self.layout.prepared_keys),
            prepared_values: base.offset(self.layout.prepared_values),
            status,
            key_heads: Divisor::new(spec.key_heads as u32),
            value_heads: Divisor::new(spec.value_heads as u32),
            group: Divisor::new(spec.group() as u32),
            tokens: out.count.min(MAX_COUNT) as u32,
            slots: slots.min(MAX_COUNT) as u32,
            scale: spec.scale,
            epsilon: spec.epsilon,
            normalize: spec.normalize.into(),
            journaled: (spec.journal_rows() > 0).into(),
            spared: if spares { spec.value_heads as u32 } else { 0 },
            stages_states: self.stages_states.into(),
            padding: 0,
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.recurrent)?;
        self.prepare.iter().chain(&self.long).try_for_each(|kernel| write!(f, ", {kernel:?}"))?;
        write!(f, ", {} bytes of workspace", self.layout.bytes)
    }
}
