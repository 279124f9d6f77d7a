//! Capture and folding on the emulator. The lab's gates ask the same of a GPU.

use std::sync::Arc;

use wustite::graph::{Folding, GraphRegistry};
use wustite::{DType, Device, Error, KernelSet, Stream, Tensor};

fn emulator() -> (Device, Stream) {
    let device = Device::emulated(KernelSet::Portable);
    let stream = Stream::new(&device).unwrap();
    (device, stream)
}

#[test]
fn each_mode_folds_what_its_key_allows() {
    // Two equal captures, one that differs in an argument, and one that differs in extent.
    let captures = [(4, 1), (4, 1), (4, 2), (8, 3)];
    for (folding, expected) in [(Folding::Off, (4, 0, 0)), (Folding::Exact, (2, 1, 1)), (Folding::Coarse, (1, 1, 2))] {
        let (device, mut stream) = emulator();
        let registry = GraphRegistry::new(&device, folding);
        let mut out = Tensor::zeros(&device, DType::U8, &[8]).unwrap();
        let graphs = captures.map(|(bytes, value)| {
            registry.capture(&mut stream, bytes, |s| s.fill_bytes(out.view_mut().narrow(0, 0..bytes)?, value)).unwrap()
        });
        for which in [0, 3, 1, 2, 0] {
            out.write(0, &[0u8; 8]).unwrap();
            stream.scope(|s| s.replay(&graphs[which])).unwrap();
            let (bytes, value) = captures[which];
            assert_eq!(out.to_vec::<u8>().unwrap(), [vec![value; bytes], vec![0; 8 - bytes]].concat());
        }
        let stats = registry.stats();
        assert_eq!((stats.executables, stats.identical, stats.probes), expected, "{folding}");
        let replays: Vec<_> = stats.shapes.iter().map(|shape| (shape.shape.as_str(), shape.replays)).collect();
        assert_eq!(replays, [("4", 4), ("8", 1)]);
        assert_eq!((graphs[0].nodes().fills, graphs[0].nodes().total()), (1, 1));
        drop(graphs);
        assert_eq!(registry.stats().executables, 0);
    }
}

#[test]
fn a_graph_keeps_its_memory_until_it_and_its_replays_are_gone() {
    let (device, mut stream) = emulator();
    let memory = Arc::new(Tensor::zeros(&device, DType::U8, &[8]).unwrap());
    // SAFETY: the owner holds the memory, and nothing else uses it.
    let mut lent =
        unsafe { Tensor::from_raw(&device, memory.view().address(), DType::U8, &[8], memory.clone()) }.unwrap();
    let graph = stream.capture(|s| s.fill_bytes(lent.view_mut(), 7)).unwrap();
    drop(lent);
    let replay = stream.submit(|s| s.replay(&graph)).unwrap();
    drop(graph);
    assert_eq!(Arc::strong_count(&memory), 2);
    replay.wait().unwrap();
    assert_eq!((Arc::strong_count(&memory), memory.to_vec::<u8>().unwrap()), (1, vec![7; 8]));
}

#[test]
fn a_replay_takes_the_leases_of_its_capture() {
    let (device, mut stream) = emulator();
    let mut out = Tensor::zeros(&device, DType::U8, &[8]).unwrap();
    let graph = stream.capture(|s| s.fill_bytes(out.view_mut(), 7)).unwrap();
    assert_eq!(out.to_vec::<u8>().unwrap(), [0; 8], "a capture runs nothing");
    let replay = stream.submit(|s| s.replay(&graph)).unwrap();
    assert!(matches!(out.to_vec::<u8>(), Err(Error::InFlight { .. })));
    assert!(matches!(Stream::new(&device).unwrap().scope(|s| s.replay(&graph)), Err(Error::InFlight { .. })));
    replay.wait().unwrap();
}

#[test]
fn another_librarys_capture_keeps_enqueued_uploads() {
    let (device, mut theirs) = emulator();
    let mut out = Tensor::zeros(&device, DType::I32, &[2]).unwrap();
    let mut other = Tensor::zeros(&device, DType::I32, &[2]).unwrap();
    // SAFETY: `theirs` outlives it.
    let mut ours = unsafe { Stream::from_raw(&device, theirs.as_raw()) }.unwrap();
    // SAFETY: the emulator has finished each command when it returns.
    let graph = theirs.capture(|_| unsafe { ours.enqueue(|s| s.upload(&[1, 2], out.view_mut())) }).unwrap();
    // SAFETY: as above. This upload would overwrite staging memory that the graph had not been given.
    unsafe { ours.enqueue(|s| s.upload(&[8, 9], other.view_mut())) }.unwrap();
    ours.synchronize().unwrap();
    drop(ours);
    theirs.scope(|s| s.replay(&graph)).unwrap();
    assert_eq!((out.to_vec::<i32>().unwrap(), other.to_vec::<i32>().unwrap()), (vec![1, 2], vec![8, 9]));
}

#[test]
fn misuse_is_named() {
    let (device, mut stream) = emulator();
    let graph = stream.capture(|_| Ok(())).unwrap();
    let message = |result: Result<(), Error>| result.unwrap_err().to_string();
    let mut on_cpu = Stream::new(&Device::cpu()).unwrap();
    assert_eq!(message(on_cpu.capture(|_| Ok(())).map(drop)), "unsupported: the CPU device has no graphs");
    assert_eq!(message(on_cpu.scope(|s| s.replay(&graph))), "`graph` is on emulator, not on cpu");
    assert!(message(stream.capture(|s| s.replay(&graph)).map(drop)).contains("inside a capture"));
    // SAFETY: a null graph is refused before it is used.
    let null = unsafe { GraphRegistry::new(&device, Folding::Coarse).adopt(0, "", ()) };
    assert_eq!(message(null.map(drop)), "`graph` is null");
    assert_eq!(message("on".parse::<Folding>().map(drop)), r#"`folding` is "on", but must be off, exact or coarse"#);
    assert_eq!("exact".parse(), Ok(Folding::Exact));
}
