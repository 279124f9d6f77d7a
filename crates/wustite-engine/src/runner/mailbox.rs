//! One device buffer carries all of a step's arguments in, by a single copy, and its results out.

use std::ops::Range;

use wustite::pager::KvPager;
use wustite::{Batch, DType, Device, Result, Scope, Tensor};

use crate::model::{Arguments, Capacity, PAGE_SIZE};
use crate::scheduler::{Input, Step};

/// The sizes that a step is launched with, padding included.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub tokens: usize,
    pub rows: usize,
    /// Whether every row has one token.
    pub decode: bool,
}

impl Shape {
    pub fn decode(rows: usize) -> Self {
        Self { tokens: rows, rows, decode: true }
    }
}

/// Where each array lies in the buffer, in 32-bit words. The results come first, at the same place for every shape.
struct Layout {
    known_tokens: Range<usize>,
    token_sources: Range<usize>,
    positions: Range<usize>,
    slots: Range<usize>,
    query_offsets: Range<usize>,
    page_offsets: Range<usize>,
    last_page_lengths: Range<usize>,
    last_tokens: Range<usize>,
    seeds: Range<usize>,
    sample_positions: Range<usize>,
    temperature: Range<usize>,
    top_k: Range<usize>,
    top_p: Range<usize>,
    min_p: Range<usize>,
    /// Last, so that only the part in use is copied.
    page_ids: Range<usize>,
}

/// Sampled tokens, their log-probabilities, and fault flags.
const RESULTS: usize = 3;

impl Layout {
    fn new(capacity: Capacity, Shape { tokens, rows, .. }: Shape) -> Self {
        let mut end = RESULTS * capacity.rows;
        let mut take = |words: usize| {
            let start = end.next_multiple_of(4);
            end = start + words;
            start..end
        };
        Self {
            known_tokens: take(tokens),
            token_sources: take(tokens),
            positions: take(tokens),
            slots: take(tokens),
            query_offsets: take(rows + 1),
            page_offsets: take(rows + 1),
            last_page_lengths: take(rows),
            last_tokens: take(rows),
            seeds: take(2 * rows),
            sample_positions: take(rows),
            temperature: take(rows),
            top_k: take(rows),
            top_p: take(rows),
            min_p: take(rows),
            page_ids: take(rows * capacity.pages_per_row),
        }
    }
}

pub(super) struct Mailbox {
    capacity: Capacity,
    device: Tensor,
    host: Vec<i32>,
    /// The words of `host` that the packed step uses.
    packed: Range<usize>,
    ref_counts: Tensor,
    /// What `ref_counts` holds. Append reads only the counts of pages that it writes, so the others may lag.
    sent_counts: Vec<i32>,
    /// The part of `sent_counts` that has yet to be copied.
    changed_counts: Option<Range<usize>>,
    /// Steps alternate between these, so that one can be read while the next runs.
    outboxes: [Tensor; 2],
    results: Vec<i32>,
}

impl Mailbox {
    pub fn new(device: &Device, capacity: Capacity) -> Result<Self> {
        let largest = Shape { tokens: capacity.tokens, rows: capacity.rows, decode: false };
        let words = Layout::new(capacity, largest).page_ids.end;
        let outbox = || Tensor::pinned(device, DType::I32, &[RESULTS * capacity.rows]);
        Ok(Self {
            capacity,
            device: Tensor::zeros(device, DType::I32, &[words])?,
            host: vec![0; words],
            packed: 0..0,
            ref_counts: Tensor::zeros(device, DType::I32, &[capacity.pool_pages])?,
            sent_counts: vec![0; capacity.pool_pages],
            changed_counts: None,
            outboxes: [outbox()?, outbox()?],
            results: vec![0; RESULTS * capacity.rows],
        })
    }

    /// Writes a step on the host, padded to `shape`.
    pub fn pack(&mut self, step: &Step, pager: &KvPager, shape: Shape) -> crate::Result<()> {
        let at = Layout::new(self.capacity, shape);
        let host = &mut self.host;
        let float = |value: f32| value.to_bits() as i32;
        host[at.known_tokens.start..at.page_ids.start].fill(0);
        host[at.token_sources.clone()].fill(at.known_tokens.start as i32);
        host[at.slots.clone()].fill(-1);
        host[at.top_p.clone()].fill(float(1.0));

        for (token, input) in step.inputs.iter().enumerate() {
            host[at.token_sources.start + token] = match *input {
                Input::Sampled(row) => row as i32,
                Input::Known(id) => {
                    host[at.known_tokens.start + token] = id as i32;
                    (at.known_tokens.start + token) as i32
                }
            };
        }
        let (mut tokens, mut pages) = (0, 0);
        for (index, row) in step.rows.iter().enumerate() {
            for (position, slot) in row.positions.clone().zip(pager.slots(row.pages, row.positions.clone())?) {
                host[at.positions.start + tokens] = position as i32;
                host[at.slots.start + tokens] = slot;
                tokens += 1;
            }
            let table = pager.pages(row.pages)?;
            host[at.page_ids.start + pages..][..table.len()].copy_from_slice(table);
            pages += table.len();
            for page in table[row.positions.start / PAGE_SIZE..].iter().map(|&page| page as usize) {
                if std::mem::replace(&mut self.sent_counts[page], pager.ref_counts()[page]) != pager.ref_counts()[page]
                {
                    let changed = self.changed_counts.get_or_insert(page..page);
                    *changed = changed.start.min(page)..changed.end.max(page + 1);
                }
            }
            let sampling = row.sampling;
            host[at.query_offsets.start + index + 1] = tokens as i32;
            host[at.page_offsets.start + index + 1] = pages as i32;
            host[at.last_page_lengths.start + index] = ((row.positions.end - 1) % PAGE_SIZE + 1) as i32;
            host[at.last_tokens.start + index] = tokens as i32 - 1;
            host[at.seeds.start + 2 * index..][..2].copy_from_slice(bytemuck::cast_slice(&[sampling.seed]));
            host[at.sample_positions.start + index] = row.positions.end as i32;
            host[at.temperature.start + index] = float(sampling.temperature);
            host[at.top_k.start + index] = sampling.top_k.min(i32::MAX as u32) as i32;
            host[at.top_p.start + index] = float(sampling.top_p);
            host[at.min_p.start + index] = float(sampling.min_p);
        }
        host[at.query_offsets][step.rows.len()..].fill(tokens as i32);
        host[at.page_offsets][step.rows.len()..].fill(pages as i32);
        self.packed = at.known_tokens.start..at.page_ids.start + pages;
        Ok(())
    }

    /// Copies the packed step to the device.
    pub fn send(&mut self, s: &mut Scope<'_>) -> Result<()> {
        if let Some(changed) = self.changed_counts.take() {
            s.upload(&self.sent_counts[changed.clone()], self.ref_counts.view_mut().narrow(0, changed)?)?;
        }
        s.upload(&self.host[self.packed.clone()], self.device.view_mut().narrow(0, self.packed.clone())?)
    }

    pub fn arguments(&mut self, shape: Shape) -> Result<Arguments<'_>> {
        let (at, all) = (Layout::new(self.capacity, shape), self.device.view_mut());
        let ints = |range| all.narrow(0, range);
        let floats = |range| ints(range)?.reinterpret(DType::F32);
        let result = |index: usize| index * self.capacity.rows..index * self.capacity.rows + shape.rows;
        let (queries, pages, last) = (ints(at.query_offsets)?, ints(at.page_offsets)?, ints(at.last_page_lengths)?);
        Ok(Arguments {
            token_table: floats(0..at.known_tokens.end)?.reshape(&[at.known_tokens.end, 1])?,
            token_sources: ints(at.token_sources)?,
            positions: ints(at.positions)?,
            slots: ints(at.slots)?,
            ref_counts: self.ref_counts.view(),
            batch: Batch::csr(queries, pages, ints(at.page_ids)?, last, self.capacity.pool_pages),
            rows: shape.rows,
            last_tokens: (!shape.decode).then_some(ints(at.last_tokens)?),
            seeds: ints(at.seeds)?.reinterpret(DType::U64)?,
            sample_positions: ints(at.sample_positions)?,
            temperature: floats(at.temperature)?,
            top_k: ints(at.top_k)?,
            top_p: floats(at.top_p)?,
            min_p: floats(at.min_p)?,
            sampled: ints(result(0))?,
            logprobs: floats(result(1))?,
            faults: ints(result(2))?,
        })
    }

    /// Copies the results to an outbox.
    pub fn post_results(&mut self, s: &mut Scope<'_>, outbox: usize) -> Result<()> {
        s.copy(self.device.view().narrow(0, 0..self.results.len())?, self.outboxes[outbox].view_mut())
    }

    /// Reads an outbox whose step has finished.
    pub fn collect(&mut self, outbox: usize) -> Result<()> {
        self.outboxes[outbox].read(0, &mut self.results)
    }

    /// A collected row's token and log-probability, unless the sampler flagged the row.
    pub fn result(&self, row: usize) -> Option<(u32, f32)> {
        let [token, logprob, fault] = [0, 1, 2].map(|index| self.results[index * self.capacity.rows + row] as u32);
        (fault == 0).then_some((token, f32::from_bits(logprob)))
    }
}
