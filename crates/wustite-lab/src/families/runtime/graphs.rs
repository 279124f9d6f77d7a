//! Graphs of our own operators.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use wustite::gemm::{GemmSpec, Provider, Weights};
use wustite::graph::{Folding, GraphRegistry};
use wustite::{DType, RejectionKind, RopeSpec, Scope, Tensor};

use super::foreign::Foreign;
use super::streams::Lookup;
use crate::harness::{Lab, Result, ensure, expect_invalid, expect_rejection};

/// Buffers that a graph uses are regrown or dropped, one of them in mid-capture, and others of their size are made.
pub fn dropped_buffers(lab: &mut Lab) -> Result<()> {
    let (device, len) = (lab.device.clone(), lab.sized(1 << 10, 1 << 20));
    let values: Vec<i32> = (0..len as i32).collect();
    let (mut source, mut out) = (lab.vector(&values)?, lab.output(DType::I32, &[len])?);
    let graph = lab.stream.capture(|s| {
        drop(Tensor::zeros(&device, DType::I32, &[len])?);
        let mut scratch = Tensor::zeros(&device, DType::I32, &[len])?;
        s.copy(source.view(), scratch.view_mut())?;
        let out = out.fresh(s)?;
        s.copy(scratch.view(), out)
    })?;
    source = lab.vector(&vec![-2; 2 * len])?;
    let newcomers = (0..4).map(|_| lab.vector(&vec![-2; len])).collect::<Result<Vec<_>>>()?;
    lab.stream.scope(|s| s.replay(&graph))?;
    ensure!(out.to_vec::<i32>()? == values, "the replay read memory that had been freed");
    for tensor in newcomers.iter().chain([&source]) {
        ensure!(tensor.to_vec::<i32>()?.iter().all(|&value| value == -2), "the replay wrote to a new allocation");
    }
    Ok(())
}

pub fn broken_capture(lab: &mut Lab) -> Result<()> {
    let mut lookup = Lookup::new(&lab.device)?;
    for panics in [false, true] {
        lookup.out.write(0, &[0f32; 2])?;
        let body = |s: &mut Scope<'_>| {
            lookup.run_on(s, [9, 9])?;
            if panics { resume_unwind(Box::new(())) } else { s.upload(&[0], lookup.ids.view_mut()) }
        };
        match catch_unwind(AssertUnwindSafe(|| lab.stream.capture(body))) {
            Ok(result) => expect_invalid(result, "data")?,
            Err(_) => ensure!(panics, "a failed capture panicked"),
        }
        lookup.expect([0.0; 2])?;
        lab.stream.scope(|s| lookup.run_on(s, [1, 2]))?;
        lookup.expect([11.0, 12.0])?;
        lab.run(|s| lookup.run_on(s, [3, 0]))?;
        lookup.expect([13.0, 10.0])?;
    }
    Ok(())
}

/// A replay reports bad metadata, on the stream that captured it or on another, and the graph works afterwards.
pub fn rejection(lab: &mut Lab) -> Result<()> {
    let (mut lookup, mut other) = (Lookup::new(&lab.device)?, wustite::Stream::new(&lab.device)?);
    let graph = lab.stream.capture(|s| lookup.run(s))?;
    ensure!(graph.nodes().kernels == 1 && graph.nodes().total() == 1, "the graph has {:?}", graph.nodes());
    for stream in [&mut lab.stream, &mut other] {
        let [bad, good] = [[2, 4], [2, 1]]
            .map(|ids| stream.submit(|s| s.upload(&ids, lookup.ids.view_mut()).and_then(|()| s.replay(&graph))));
        good?.wait()?;
        expect_rejection(bad?.wait(), RejectionKind::TokenId, 1, 4)?;
        lookup.expect([12.0, 11.0])?;
    }
    Ok(())
}

/// Two graphs over different memory take turns on one executable.
pub fn alternating_members(lab: &mut Lab) -> Result<()> {
    let registry = GraphRegistry::new(&lab.device, Folding::Coarse);
    let mut member = || -> Result<_> {
        let mut lookup = Lookup::new(&lab.device)?;
        Ok((registry.capture(&mut lab.stream, 2, |s| lookup.run(s))?, lookup))
    };
    let mut members = [member()?, member()?];
    for turn in 0..4 {
        let (graph, lookup) = &mut members[turn % 2];
        lookup.ids.write(0, &[turn as i32; 2])?;
        lab.stream.scope(|s| s.replay(graph))?;
        lookup.expect([10.0 + turn as f32; 2])?;
    }
    ensure!(registry.stats().executables == 1, "{:?}", registry.stats());
    Ok(())
}

/// The graph that a shared executable holds is destroyed, and the driver gives the next its handle and its memory.
pub fn destroyed_member(lab: &mut Lab) -> Result<()> {
    let registry = GraphRegistry::new(&lab.device, Folding::Coarse);
    let mut member = |ids: [i32; 2]| -> Result<_> {
        let mut lookup = Lookup::new(&lab.device)?;
        lookup.ids.write(0, &ids)?;
        let graph = registry.capture(&mut lab.stream, 2, |s| lookup.run(s))?;
        lab.stream.scope(|s| s.replay(&graph))?;
        lookup.expect(ids.map(|id| 10.0 + id as f32))?;
        Ok((lookup, graph))
    };
    let (mut lookup, survivor) = member([3, 3])?;
    (0..12).try_for_each(|round| member([round % 4, round % 3]).map(drop))?;
    lookup.ids.write(0, &[1, 0])?;
    lab.stream.scope(|s| s.replay(&survivor))?;
    lookup.expect([11.0, 10.0])?;
    let stats = registry.stats();
    ensure!((stats.executables, stats.identical, stats.probes) == (1, 0, 12), "{stats:?}");
    Ok(())
}

/// Inside another library's capture we plan, allocate, upload and free. Its graph must keep what it needs.
pub fn foreign_capture(lab: &mut Lab) -> Result<()> {
    let (device, dtype, foreign) = (lab.device.clone(), DType::BF16, Foreign::new(&lab.device)?);
    let input = lab.normal(dtype, &[2, 2, 64], 1.0)?;
    let mut out = lab.in_place(&input)?;
    let mut rotate = |s: &mut Scope<'_>| {
        let (rope, mut positions) =
            (RopeSpec::new(dtype, 64).plan(&device)?, Tensor::zeros(&device, DType::I32, &[2])?);
        drop(Tensor::pinned(&device, DType::U8, &[1])?);
        s.upload(&[5, 77], positions.view_mut())?;
        let heads = out.fresh(s)?;
        rope.run(s, positions.view(), heads.narrow(1, 0..1)?, heads.narrow(1, 1..2)?)
    };
    let graph = foreign.capture(|| {
        // SAFETY: the stream is dropped at once. Only the graph uses what the capture allocates.
        Ok(unsafe { foreign.lend_stream()?.enqueue(&mut rotate) }?)
    })?;
    // SAFETY: `out` and the library outlive the replay.
    let graph = unsafe { graph.adopt(&GraphRegistry::new(&device, Folding::Off), "")? };
    let _newcomers = (0..8).map(|_| lab.vector(&[1000; 64])).collect::<Result<Vec<_>>>()?;
    lab.stream.scope(&mut rotate)?;
    let eager = out.values()?;
    lab.stream.scope(|s| s.fill_bytes(out.view_mut(), 0xff).and_then(|()| s.replay(&graph)))?;
    ensure!(eager != input.values, "nothing was rotated");
    lab.check_equal("the replay", &out.values()?, &eager)
}

/// cuBLASLt picks its kernels by the number of rows, so some of these graphs can share and some must not.
pub fn cublaslt_rows(lab: &mut Lab) -> Result<()> {
    let (dtype, outputs, inputs) = (DType::BF16, 1024, 2048);
    let (x, weight) = (lab.normal(dtype, &[256, inputs], 1.0)?, lab.normal(dtype, &[outputs, inputs], 0.02)?);
    let (registry, mut out) = (GraphRegistry::new(&lab.device, Folding::Coarse), lab.output(dtype, &[256, outputs])?);
    let mut graphs = Vec::new();
    for rows in (1..16).chain((16..=256).step_by(8)) {
        let gemm = GemmSpec::new(dtype, rows, outputs, inputs).provider(Provider::CublasLt).plan(&lab.device)?;
        let mut run = |s: &mut Scope<'_>| {
            let y = out.fresh(s)?.narrow(0, 0..rows)?;
            gemm.run(s, x.view().narrow(0, 0..rows)?, Weights::new(weight.view()), y)
        };
        lab.stream.scope(&mut run)?;
        let graph = registry.capture(&mut lab.stream, rows, run)?;
        graphs.push((rows, graph, out.bytes()?));
    }
    for _ in 0..2 {
        for which in lab.rng.permutation(graphs.len()) {
            let (rows, graph, eager) = &graphs[which as usize];
            lab.stream.scope(|s| s.replay(graph))?;
            ensure!(&out.bytes()? == eager, "the replay of {rows} rows differs from its eager run");
        }
    }
    let stats = registry.stats();
    ensure!((2..graphs.len()).contains(&stats.executables) && stats.identical == 0, "{stats:?}");
    lab.case(format!("{} captures on {} executables", stats.captures, stats.executables), |_| Ok(()))
}
