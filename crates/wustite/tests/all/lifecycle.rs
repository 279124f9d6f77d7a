//! Who may touch a tensor when, and what happens when the driver fails. The lab's gates repeat the cases that depend
//! on timing against work that is really in flight.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use wustite::graph::{Folding, GraphRegistry};
use wustite::{Completion, DType, Device, Error, Graph, KernelSet, Result, Stream, Tensor, View};

fn on_each_device(test: impl Fn(&Device, &mut Stream, Tensor)) {
    for device in [Device::cpu(), Device::emulated(KernelSet::Portable)] {
        test(&device, &mut Stream::new(&device).unwrap(), Tensor::zeros(&device, DType::U8, &[8]).unwrap());
    }
}

fn in_flight<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::InFlight { .. }))
}

fn argument<T>(result: Result<T>) -> Option<&'static str> {
    match result {
        Err(Error::InvalidArgument { argument, .. }) => Some(argument),
        _ => None,
    }
}

#[test]
fn short_misaligned_and_overlapping_buffers_are_refused_untouched() {
    on_each_device(|device, stream, mut bytes| {
        let all = bytes.view_mut();
        let part = |range| all.narrow(0, range).unwrap();
        assert_eq!(argument(stream.scope(|s| s.upload(&[1u8; 9], all))), Some("data"));
        assert_eq!(argument(stream.scope(|s| s.copy(part(0..4), part(5..8)))), Some("to"));
        assert_eq!(argument(stream.scope(|s| s.copy(part(0..4), part(3..7)))), Some("to"));
        assert_eq!(argument(stream.scope(|s| s.fill_bytes(all.read_only(), 1))), Some("to"));
        assert_eq!(argument(part(2..6).reinterpret(DType::I32)), Some("address"));
        // SAFETY: the view lies in `bytes`, and is refused before it is used.
        let repeated = unsafe { View::from_raw(device, all.address(), DType::U8, &[4], &[0]) }.unwrap();
        assert_eq!(argument(stream.scope(|s| s.upload(&[1u8; 4], repeated))), Some("to"));
        assert_eq!(argument(bytes.write(7, &[1u8; 2])), Some("data"));
        assert_eq!(bytes.to_vec::<u8>().unwrap(), [0; 8]);
    });
}

#[test]
fn memory_of_another_device_is_refused() {
    let gpu = Device::emulated(KernelSet::Portable);
    let mut on_gpu = Tensor::zeros(&gpu, DType::U8, &[8]).unwrap();
    assert_eq!(
        argument(Stream::new(&Device::cpu()).unwrap().scope(|s| s.fill_bytes(on_gpu.view_mut(), 1))),
        Some("to")
    );
    // A borrow could end while the copy is in flight.
    let to_slice = Stream::new(&gpu).unwrap().scope(|s| s.copy(on_gpu.view(), View::from_mut_slice(&mut [0u8; 8])));
    assert_eq!(argument(to_slice), Some("to"));
}

#[test]
fn a_write_in_flight_keeps_the_host_and_other_streams_out() {
    on_each_device(|device, stream, mut tensor| {
        let first = stream.submit(|s| s.fill_bytes(tensor.view_mut(), 1)).unwrap();
        let second = stream.submit(|s| s.fill_bytes(tensor.view_mut(), 2)).unwrap();
        first.wait().unwrap();
        assert!(in_flight(tensor.to_vec::<u8>()) && in_flight(tensor.write(0, &[3u8])));
        assert!(in_flight(Stream::new(device).unwrap().scope(|s| s.fill_bytes(tensor.view_mut(), 3))));
        second.wait().unwrap();
        assert_eq!(tensor.to_vec::<u8>().unwrap(), [2; 8]);
    });
}

#[test]
fn a_read_in_flight_admits_other_readers_only() {
    on_each_device(|device, stream, mut source| {
        let [mut first, mut second] = [(); 2].map(|()| Tensor::zeros(device, DType::U8, &[8]).unwrap());
        let reading = stream.submit(|s| s.copy(source.view(), first.view_mut())).unwrap();
        Stream::new(device).unwrap().scope(|s| s.copy(source.view(), second.view_mut())).unwrap();
        assert!(source.to_vec::<u8>().is_ok() && in_flight(source.write(0, &[1u8])));
        drop(reading);
        source.write(0, &[1u8]).unwrap();
    });
}

#[test]
fn an_abandoned_scope_finishes_what_it_issued_and_lets_go() {
    on_each_device(|_, stream, mut tensor| {
        let failed =
            stream.submit(|s| s.fill_bytes(tensor.view_mut(), 1).and_then(|()| s.upload(&[0u8], tensor.view_mut())));
        assert_eq!((argument(failed), tensor.to_vec::<u8>().unwrap()), (Some("data"), vec![1; 8]));
        let panics =
            || stream.submit(|s| s.fill_bytes(tensor.view_mut(), 2).map(|()| std::panic::resume_unwind(Box::new(()))));
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
        assert_eq!(tensor.to_vec::<u8>().unwrap(), [2; 8]);
        stream.scope(|s| s.fill_bytes(tensor.view_mut(), 3)).unwrap();
    });
}

#[test]
fn a_forgotten_completion_leaves_its_tensors_alive_and_locked() {
    on_each_device(|device, stream, tensor| {
        let owner = Arc::new(tensor);
        // SAFETY: the owner holds the memory, and nothing else uses it.
        let mut lent =
            unsafe { Tensor::from_raw(device, owner.view().address(), DType::U8, &[8], owner.clone()) }.unwrap();
        std::mem::forget(stream.submit(|s| s.fill_bytes(lent.view_mut(), 1)).unwrap());
        assert!(in_flight(lent.to_vec::<u8>()));
        drop(lent);
        assert_eq!(Arc::strong_count(&owner), 2);
    });
}

#[test]
fn a_completion_outlives_its_stream_and_settles_on_another_thread() {
    fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Device, Stream, Tensor, Completion, Graph, GraphRegistry, Error)>();
    on_each_device(|device, _, mut tensor| {
        let completion = Stream::new(device).unwrap().submit(|s| s.fill_bytes(tensor.view_mut(), 1)).unwrap();
        std::thread::spawn(|| completion.wait()).join().unwrap().unwrap();
        assert_eq!(tensor.to_vec::<u8>().unwrap(), [1; 8]);
    });
}

/// Uses every kind of driver object.
fn session(device: &Device) -> Result<Vec<i32>> {
    let (mut stream, mut side) = (Stream::new(device)?, Stream::new(device)?);
    let mut out = Tensor::from_slice(device, &[4], &[0; 4])?;
    let registry = GraphRegistry::new(device, Folding::Coarse);
    let mut capture = |count| {
        registry
            .capture(&mut stream, count, |s| s.upload(&vec![count as i32; count], out.view_mut().narrow(0, 0..count)?))
    };
    let graphs = [capture(3)?, capture(2)?];
    let first = stream.submit(|s| s.prepare(&graphs[0]).and_then(|()| s.replay(&graphs[0])))?;
    stream.time(|s| s.replay(&graphs[1]))?;
    first.wait()?;
    side.wait_for(&stream)?;
    // SAFETY: the emulator has finished each command when it returns.
    unsafe { side.enqueue(|s| s.upload(&[1], out.view_mut().narrow(0, 0..1)?))? };
    side.synchronize()?;
    out.to_vec()
}

#[test]
fn a_driver_that_fails_from_any_call_on_gives_its_first_error() {
    for fatal in [false, true] {
        let outcomes = (0..).map(|calls| {
            let device = Device::emulated(KernelSet::Portable);
            device.fail_after(calls, fatal);
            (session(&device), device)
        });
        let mut failures = 0;
        for (outcome, device) in outcomes {
            let Err(error) = outcome else {
                assert_eq!(outcome, Ok(vec![1, 2, 3, 0]));
                break;
            };
            failures += 1;
            assert!(error.to_string().ends_with("an injected failure"), "{error}");
            device.fail_after(usize::MAX, fatal);
            assert_eq!(session(&device).err(), fatal.then_some(error), "only a fatal error stays");
        }
        assert!(failures > 30);
    }
}
