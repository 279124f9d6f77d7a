//! Folding graphs that another library captured through the driver.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wustite::graph::{Folding, GraphRegistry};
use wustite::{DType, Graph, Tensor};

use super::foreign::{Foreign, ForeignGraph, Kernel};
use super::streams::Lookup;
use crate::harness::{Lab, Result, ensure, median};

const LARGEST: usize = 256;

fn bucket_sizes() -> Vec<usize> {
    [1, 2, 4].into_iter().chain((8..=LARGEST).step_by(8)).collect()
}

/// A stand-in for a decode step: a chain of kernels and a copy, all sized by the bucket.
struct Step {
    foreign: Foreign,
    /// The state, and then the copy of it.
    memory: Tensor,
    kernels: i32,
}

impl Step {
    fn new(lab: &Lab, kernels: i32) -> Result<Self> {
        Ok(Self { foreign: Foreign::new(&lab.device)?, memory: lab.vector(&[0; 2 * LARGEST])?, kernels })
    }

    /// # Safety
    /// `self` outlives the graph's replays.
    unsafe fn capture(&self, registry: &GraphRegistry, bucket: usize) -> Result<Graph> {
        let (foreign, state) = (&self.foreign, self.memory.view().address());
        // SAFETY: the kernels and the copy stay inside `memory`.
        unsafe {
            let graph = foreign.capture(|| {
                (0..self.kernels)
                    .try_for_each(|nth| foreign.launch(Kernel::mix(state, bucket, bucket as i32 + nth)))?;
                foreign.copy(state + 4 * LARGEST as u64, state, 4 * bucket)
            });
            graph?.adopt(registry, bucket)
        }
    }

    /// What `memory` holds after these buckets.
    fn expected(&self, buckets: impl Iterator<Item = usize>) -> Vec<i32> {
        let mut memory = vec![0i32; 2 * LARGEST];
        for bucket in buckets {
            for value in &mut memory[..bucket] {
                (0..self.kernels).for_each(|nth| *value = value.wrapping_mul(3).wrapping_add(bucket as i32 + nth));
            }
            memory.copy_within(..bucket, LARGEST);
        }
        memory
    }
}

/// 35 buckets, replayed in random order with no wait between them, so that updates meet launches in flight.
pub fn buckets(lab: &mut Lab) -> Result<()> {
    let sizes = bucket_sizes();
    let order: Vec<usize> = (0..700).map(|_| lab.rng.in_range(0..sizes.len())).collect();
    for (folding, executables, probes) in [(Folding::Off, 35, 0), (Folding::Exact, 35, 0), (Folding::Coarse, 1, 34)] {
        lab.case(folding, |lab| {
            let (step, registry) = (Step::new(lab, 20)?, GraphRegistry::new(&lab.device, folding));
            // SAFETY: `step` outlives the scope below.
            let graphs = sizes.iter().map(|&size| unsafe { step.capture(&registry, size) });
            let graphs = graphs.collect::<Result<Vec<_>>>()?;
            ensure!((graphs[0].nodes().kernels, graphs[0].nodes().copies) == (20, 1), "{:?}", graphs[0].nodes());
            // SAFETY: the lab's stream outlives it.
            let staller = unsafe { Foreign::on(&lab.device, lab.stream.as_raw())? };
            staller.stall(Duration::from_millis(20))?;
            lab.stream.scope(|s| {
                order.iter().try_for_each(|&which| {
                    (which % 3 == 0).then(|| s.prepare(&graphs[which])).transpose()?;
                    s.replay(&graphs[which])
                })
            })?;
            let expected = step.expected(order.iter().map(|&which| sizes[which]));
            ensure!(step.memory.to_vec::<i32>()? == expected, "some replay ran another bucket's graph");
            let stats = registry.stats();
            ensure!(
                (stats.executables, stats.probes, stats.updates > 0) == (executables, probes, probes > 0),
                "{stats:?}"
            );
            let counted = |which| order.iter().filter(|&&replayed| replayed == which).count() as u64;
            ensure!(stats.shapes.iter().map(|shape| shape.replays).eq((0..sizes.len()).map(counted)), "{stats:?}");
            Ok(())
        })?;
    }
    Ok(())
}

pub fn clusters(lab: &mut Lab) -> Result<()> {
    let (foreign, seen) = (Foreign::new(&lab.device)?, lab.vector(&[0])?);
    let registry = GraphRegistry::new(&lab.device, Folding::Coarse);
    // SAFETY: `seen` and the library outlive the replays.
    let capture = |size| unsafe {
        foreign.capture(|| foreign.launch(Kernel::cluster_size(seen.view().address(), size)))?.adopt(&registry, size)
    };
    let graphs = [(1u32, capture(1)?), (2, capture(2)?), (4, capture(4)?), (2, capture(2)?)];
    for (size, graph) in graphs.iter().chain(graphs.iter().rev()) {
        lab.stream.scope(|s| s.replay(graph))?;
        ensure!(seen.to_vec::<i32>()? == [*size as i32], "a replay did not see its own cluster size of {size}");
    }
    let stats = registry.stats();
    ensure!((stats.executables, stats.identical, stats.probes) == (3, 1, 0), "{stats:?}");
    Ok(())
}

/// The driver will not resize a two-dimensional fill.
pub fn refusal(lab: &mut Lab) -> Result<()> {
    let (foreign, mut lookup) = (Foreign::new(&lab.device)?, Lookup::new(&lab.device)?);
    let mut rows = Tensor::zeros(&lab.device, DType::U8, &[8, 512])?;
    let (registry, address) = (GraphRegistry::new(&lab.device, Folding::Coarse), rows.view().address());
    // SAFETY: `rows` and the library outlive the replays.
    let capture = |count| unsafe {
        foreign.capture(|| foreign.fill_rows(address, [count, 16 * count, 512], 1))?.adopt(&registry, count)
    };
    let graphs = [(2, capture(2)?), (8, capture(8)?)];
    let stats = registry.stats();
    ensure!((stats.probes, stats.refusals.values().sum(), stats.executables) == (1, 1u64, 2), "{stats:?}");
    lab.stream.scope(|s| lookup.run_on(s, [2, 1]))?;
    lookup.expect([12.0, 11.0])?;
    for (count, graph) in graphs.iter().chain(&graphs) {
        lab.stream.scope(|s| s.fill_bytes(rows.view_mut(), 0).and_then(|()| s.replay(graph)))?;
        let filled = rows.to_vec::<u8>()?.iter().filter(|&&byte| byte == 1).count();
        ensure!(filled == 16 * count * count, "the graph of {count} rows filled {filled} bytes");
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Topology {
    Chain,
    /// The same chain, with a programmatic edge.
    EarlyChain,
    /// The same chain, as a child graph.
    Nested,
    Fork,
    /// The same fork, with the calls to its two streams in the other order.
    InterleavedFork,
    HostCall,
}

/// Graphs of the same three kernels, each at two sizes.
pub fn topologies(lab: &mut Lab) -> Result<()> {
    use Topology::*;
    let (main, side) = (Foreign::new(&lab.device)?, Foreign::new(&lab.device)?);
    let mut memory = Tensor::zeros(&lab.device, DType::I32, &[3, 4])?;
    let (registry, address) = (GraphRegistry::new(&lab.device, Folding::Coarse), memory.view().address());
    let capture = |topology, blocks| -> Result<ForeignGraph> {
        let [first, second, third] = [0, 1, 2].map(|row| Kernel::mix(address + 16 * row, blocks, 1 + row as i32));
        // SAFETY: each kernel has a row of `memory` to itself.
        let graph = main.capture(|| unsafe {
            main.launch(first)?;
            match topology {
                Chain | Nested => main.launch(second).and_then(|()| main.launch(third)),
                EarlyChain => main.launch(second.early()).and_then(|()| main.launch(third)),
                HostCall => main.launch(second).and_then(|()| main.call_host()).and_then(|()| main.launch(third)),
                Fork | InterleavedFork => {
                    side.follow(&main)?;
                    let mut branches = [(&main, second), (&side, third)];
                    branches.rotate_left(matches!(topology, InterleavedFork).into());
                    branches.into_iter().try_for_each(|(stream, kernel)| stream.launch(kernel))?;
                    main.follow(&side)?;
                    main.launch(Kernel::mix(address, 1, -2))
                }
            }
        })?;
        if matches!(topology, Nested) { main.nest(&graph) } else { Ok(graph) }
    };
    let mut graphs = Vec::new();
    for (topology, new) in [(Chain, 1), (EarlyChain, 1), (Nested, 1), (Fork, 1), (InterleavedFork, 0), (HostCall, 2)] {
        let before = registry.stats().executables;
        for blocks in [2, 4] {
            // SAFETY: `memory` and the libraries outlive the replays.
            graphs.push((topology, blocks, unsafe { capture(topology, blocks)?.adopt(&registry, blocks)? }));
        }
        ensure!(registry.stats().executables == before + new, "after {topology:?}: {:?}", registry.stats());
    }
    for (topology, blocks, graph) in graphs.iter().chain(&graphs) {
        lab.stream.scope(|s| s.fill_bytes(memory.view_mut(), 0).and_then(|()| s.replay(graph)))?;
        let expected = (0..12).map(|index| if index % 4 < *blocks { 1 + index as i32 / 4 } else { 0 });
        ensure!(memory.to_vec::<i32>()?.into_iter().eq(expected), "{topology:?} of {blocks} blocks went wrong");
    }
    let stats = registry.stats();
    ensure!(stats.identical == 2 && stats.refusals.is_empty(), "{stats:?}");
    Ok(())
}

/// What it costs to replay another graph than the last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SwitchCost {
    pub route: String,
    pub nodes: usize,
    /// Host time in `prepare`, where it is called.
    pub prepare_us: f64,
    /// Host time in `replay`.
    pub replay_us: f64,
    /// From the first of those calls to the end of the graph, on an idle stream.
    pub total_us: f64,
}

/// Medians of 100 switches between two graphs of `kernels` small kernels and a copy.
pub fn switch_costs(lab: &mut Lab, kernels: i32) -> Result<Vec<SwitchCost>> {
    let routes = [
        ("private executables", Folding::Off, [8, 16], false),
        ("identical captures", Folding::Exact, [16, 16], false),
        ("update", Folding::Coarse, [8, 16], false),
        ("prepared update", Folding::Coarse, [8, 16], true),
    ];
    let measure = |(route, folding, [first, second], prepares): (&str, _, [usize; 2], bool)| {
        let (step, registry) = (Step::new(lab, kernels)?, GraphRegistry::new(&lab.device, folding));
        // SAFETY: `step` outlives the scopes below.
        let graphs = unsafe { [step.capture(&registry, first)?, step.capture(&registry, second)?] };
        let mut samples = [const { Vec::new() }; 3];
        for graph in graphs.iter().cycle().take(110) {
            let start = Instant::now();
            let [prepared, replayed] = lab.stream.scope(|s| {
                let start = Instant::now();
                prepares.then(|| s.prepare(graph)).transpose()?;
                let prepared = start.elapsed();
                s.replay(graph).map(|()| [prepared, start.elapsed() - prepared])
            })?;
            for (samples, time) in samples.iter_mut().zip([prepared, replayed, start.elapsed()]) {
                samples.push(time.as_secs_f64() * 1e6);
            }
        }
        let [prepare_us, replay_us, total_us] = samples.map(|samples| median(&samples[10..]));
        Ok(SwitchCost { route: route.to_owned(), nodes: graphs[0].nodes().total(), prepare_us, replay_us, total_us })
    };
    routes.into_iter().map(measure).collect()
}
