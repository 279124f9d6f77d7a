//! Stream order, retention and failure.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::Command;
use std::time::{Duration, Instant};

use wustite::graph::{Folding, GraphRegistry};
use wustite::{DType, Device, Embedding, EmbeddingSpec, Error, RejectionKind, Scope, Stream, Tensor, View};

use super::foreign::{Foreign, Kernel};
use crate::harness::{Lab, Result, bail, ensure, expect_invalid, expect_rejection};

/// Long enough that the host, however slow, is done first.
const STALL: Duration = Duration::from_millis(60);

/// An operator that checks its metadata on the device. Id `i` gives `10 + i`, for ids from 0 to 3.
pub(super) struct Lookup {
    plan: Embedding,
    table: Tensor,
    pub ids: Tensor,
    pub out: Tensor,
}

impl Lookup {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            plan: EmbeddingSpec::new(DType::F32, 1).plan(device)?,
            table: Tensor::from_slice(device, &[4, 1], &[10.0f32, 11.0, 12.0, 13.0])?,
            ids: Tensor::zeros(device, DType::I32, &[2])?,
            out: Tensor::zeros(device, DType::F32, &[2, 1])?,
        })
    }

    pub fn run(&mut self, s: &mut Scope<'_>) -> wustite::Result<()> {
        self.plan.run(s, self.ids.view(), self.table.view(), self.out.view_mut())
    }

    pub fn run_on(&mut self, s: &mut Scope<'_>, ids: [i32; 2]) -> wustite::Result<()> {
        s.upload(&ids, self.ids.view_mut())?;
        self.run(s)
    }

    pub fn expect(&self, expected: [f32; 2]) -> Result<()> {
        let found = self.out.to_vec::<f32>()?;
        ensure!(found == expected, "the lookup gave {found:?}, not {expected:?}");
        Ok(())
    }
}

/// Each of several queued steps reports its own fault, in whatever order they settle.
pub fn rejection(lab: &mut Lab) -> Result<()> {
    let mut lookup = Lookup::new(&lab.device)?;
    let [good, bad, worse, last] =
        [[0, 1], [1, 4], [-7, 9], [3, 2]].map(|ids| lab.stream.submit(|s| lookup.run_on(s, ids)));
    last?.wait()?;
    expect_rejection(worse?.wait(), RejectionKind::TokenId, 0, -7)?;
    expect_rejection(bad?.wait(), RejectionKind::TokenId, 1, 4)?;
    good?.wait()?;
    lookup.expect([13.0, 12.0])?;
    // Neither a dropped completion nor an abandoned scope leaves its fault to the next.
    drop(lab.stream.submit(|s| lookup.run_on(s, [5, 5]))?);
    let abandoned = lab.stream.scope(|s| lookup.run_on(s, [6, 6]).and_then(|()| s.upload(&[0], lookup.ids.view_mut())));
    expect_invalid(abandoned, "data")?;
    lab.stream.scope(|s| lookup.run_on(s, [2, 0]))?;
    lookup.expect([12.0, 10.0])
}

pub fn enqueued_rejection(lab: &mut Lab) -> Result<()> {
    let mut lookup = Lookup::new(&lab.device)?;
    for (bad, index, value) in [([5, 0], 0, 5), ([1, 4], 1, 4), ([1, 9], 1, 9)] {
        for ids in [[0, 1], bad, [3, 2]] {
            // SAFETY: nothing else uses the tensors until the stream is idle.
            unsafe { lab.stream.enqueue(|s| lookup.run_on(s, ids))? };
        }
        expect_rejection(lab.stream.synchronize(), RejectionKind::TokenId, index, value)?;
        lab.stream.synchronize()?;
        lookup.expect([13.0, 12.0])?;
    }
    Ok(())
}

pub fn in_flight(lab: &mut Lab) -> Result<()> {
    // SAFETY: the lab's stream outlives it.
    let foreign = unsafe { Foreign::on(&lab.device, lab.stream.as_raw())? };
    let mut out = Tensor::pinned(&lab.device, DType::I32, &[1 << 18])?;
    for (value, settle) in (1..).zip(["on another thread", "by drop"]) {
        lab.case(settle, |lab| {
            let source = lab.vector(&vec![value; 1 << 18])?;
            foreign.stall(STALL)?;
            let completion = lab.stream.submit(|s| s.copy(source.view(), out.view_mut()))?;
            ensure!(!completion.is_ready(), "submit waited for the device");
            ensure!(matches!(out.to_vec::<i32>(), Err(Error::InFlight { .. })), "the host read a tensor in flight");
            let address = source.view().address();
            drop(source);
            let next = lab.vector(&vec![-1; 1 << 18])?;
            ensure!(next.view().address() != address, "a tensor in flight was freed");
            match settle {
                "by drop" => drop(completion),
                _ => std::thread::spawn(|| completion.wait()).join().expect("waiting does not panic")?,
            }
            ensure!(out.to_vec::<i32>()?.iter().all(|&found| found == value), "the copy had not finished");
            Ok(())
        })?;
    }
    Ok(())
}

/// The output is pinned, so a read would not wait for work that the scope had left running.
pub fn abandoned(lab: &mut Lab) -> Result<()> {
    // SAFETY: the lab's stream outlives it.
    let foreign = unsafe { Foreign::on(&lab.device, lab.stream.as_raw())? };
    let mut out = Tensor::pinned(&lab.device, DType::U8, &[64])?;
    for (byte, panics) in [(1, false), (2, true)] {
        let source = lab.vector(&[byte; 64])?;
        foreign.stall(STALL)?;
        let body = |s: &mut Scope<'_>| {
            s.copy(source.view(), out.view_mut())?;
            if panics { resume_unwind(Box::new(())) } else { s.upload(&[0u8], out.view_mut()) }
        };
        let ended = catch_unwind(AssertUnwindSafe(|| lab.stream.submit(body).is_err()));
        ensure!(ended.ok() == (!panics).then_some(true), "the scope did not end as its body did");
        ensure!(out.to_vec::<u8>()? == [byte; 64], "the scope let go before its work had finished");
    }
    Ok(())
}

/// Our work runs between the other library's, on its stream, with no wait on the host.
pub fn foreign_streams(lab: &mut Lab) -> Result<()> {
    for (name, handle) in [("created", None), ("legacy default", Some(0)), ("per-thread default", Some(2))] {
        lab.case(name, |lab| {
            let foreign = match handle {
                // SAFETY: the default streams always exist.
                Some(handle) => unsafe { Foreign::on(&lab.device, handle)? },
                None => Foreign::new(&lab.device)?,
            };
            // SAFETY: dropped before `foreign`, on this thread.
            let mut stream = unsafe { foreign.lend_stream()? };
            let (mut lookup, result) = (Lookup::new(&lab.device)?, lab.vector(&[0f32; 2])?);
            stream.scope(|s| lookup.run(s))?;
            let start = Instant::now();
            foreign.stall(STALL)?;
            // SAFETY: the tensors are used on this stream alone until it is idle.
            unsafe {
                foreign.launch(Kernel::mix(lookup.ids.view().address(), 1, 3))?;
                stream.enqueue(|s| lookup.run(s))?;
                foreign.copy(result.view().address(), lookup.out.view().address(), 8)?;
            }
            let issued = start.elapsed();
            stream.synchronize()?;
            ensure!(issued < STALL, "issuing waited for the device");
            lab.check_equal("out", &result.to_vec()?, &[13.0, 10.0])
        })?;
    }
    Ok(())
}

/// Their stream produces, ours computes, and theirs consumes.
pub fn bridge(lab: &mut Lab) -> Result<()> {
    let foreign = Foreign::new(&lab.device)?;
    // SAFETY: dropped before `foreign`.
    let (mut theirs, ours) = (unsafe { foreign.lend_stream()? }, &mut lab.stream);
    // SAFETY: the lab's stream outlives it.
    let on_ours = unsafe { Foreign::on(&lab.device, ours.as_raw())? };
    let memory = Tensor::zeros(&lab.device, DType::I32, &[3])?;
    let word = |index: u64| memory.view().address() + 4 * index;
    ours.wait_for(&theirs).and_then(|()| theirs.wait_for(ours))?;
    let start = Instant::now();
    foreign.stall(STALL)?;
    // SAFETY: the words lie in `memory`, and the bridge orders their uses.
    unsafe {
        let view = |index| View::from_raw(&lab.device, word(index), DType::I32, &[1], &[1]);
        foreign.launch(Kernel::mix(word(0), 1, 7))?;
        ours.wait_for(&theirs)?;
        on_ours.stall(STALL / 4)?;
        ours.enqueue(|s| s.copy(view(0)?, view(1)?))?;
        theirs.wait_for(ours)?;
        foreign.copy(word(2), word(1), 4)?;
    }
    let issued = start.elapsed();
    theirs.synchronize()?;
    ensure!(issued < STALL, "the bridge waited on the host");
    ensure!(memory.to_vec::<i32>()? == [7; 3], "the streams ran out of order");
    Ok(())
}

const LOSE_DEVICE: &str = "WUSTITE_LAB_LOSE_DEVICE";

/// A lost context takes its process's other gates with it, so this one runs in a copy of the program.
pub fn lost_device(_: &mut Lab) -> Result<()> {
    let child = Command::new(std::env::current_exe()?).env(LOSE_DEVICE, "1").output()?;
    let printed = String::from_utf8_lossy(&child.stderr);
    ensure!(child.status.success() && printed.trim() == LOSE_DEVICE, "{}: {printed}", child.status);
    Ok(())
}

/// In that copy, runs the gate and exits. Every program that runs gates calls this first.
pub fn lose_device_if_asked() {
    if std::env::var_os(LOSE_DEVICE).is_some() {
        eprintln!("{}", lose_device().map_or_else(|error| format!("{error:#}"), |()| LOSE_DEVICE.to_owned()));
        std::process::exit(0);
    }
}

fn lose_device() -> Result<()> {
    let device = Device::cuda(0)?;
    let (mut stream, mut lookup) = (Stream::new(&device)?, Lookup::new(&device)?);
    let registry = GraphRegistry::new(&device, Folding::Coarse);
    let graph = registry.capture(&mut stream, 2, |s| lookup.run(s))?;
    // SAFETY: dropped before the stream.
    let foreign = unsafe { Foreign::on(&device, stream.as_raw())? };
    stream.scope(|s| s.replay(&graph))?;
    foreign.stall(STALL)?;
    foreign.abort()?;
    let (waited, _dropped) = (stream.submit(|s| s.replay(&graph)), stream.submit(|s| s.replay(&graph)));
    let Err(first @ Error::DeviceLost(_)) = waited.and_then(|completion| completion.wait()) else {
        bail!("the loss of the device was not reported");
    };
    let later = [
        stream.scope(|s| lookup.run_on(s, [0, 1])).err(),
        stream.capture(|_| Ok(())).err(),
        Tensor::zeros(&device, DType::U8, &[1]).err(),
        Stream::new(&device).err(),
    ];
    ensure!(later.iter().all(|error| error.as_ref() == Some(&first)), "after {first}, came {later:?}");
    Ok(())
}
