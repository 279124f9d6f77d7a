//! The emulator passes a correct kernel, and catches each mistake planted in it.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::{Bf16, Divisor, Global, Shared, Tile, block, copy, emulator, kernel, warp, wgmma};

const THREADS: u32 = 128;

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    ReadPastEnd,
    SharedPastEnd,
    Misaligned,
    NoWait,
    NoBarrier,
    BarrierInOneWarp,
    BarrierInEachArm,
    BarrierCounts,
    ShuffleInOneArm,
    MbarrierShort,
    NoProductWait,
}

pub struct Params {
    data: Global<[u32; 4]>,
    mistake: Mistake,
}

/// Reverses 128 vectors through shared memory.
fn reverse(params: &Params) {
    let (thread, planted) = (block::thread(), |mistake| params.mistake == mistake);
    let staging = Shared::<[u32; 4]>::at(0);
    let from = params.data.offset(thread + planted(Mistake::ReadPastEnd) as u32);
    let from = from.cast::<u32>().offset(planted(Mistake::Misaligned));
    copy::start(staging.offset(thread + 1000 * planted(Mistake::SharedPastEnd) as u32), from, true);
    copy::commit();
    if !planted(Mistake::NoWait) {
        copy::wait::<0>();
    }
    match params.mistake {
        Mistake::NoBarrier => {}
        Mistake::BarrierInOneWarp if thread >= 32 => return,
        Mistake::BarrierInEachArm if thread % 2 == 1 => block::sync(),
        Mistake::BarrierCounts => block::barrier_sync(1, if thread < 32 { 128 } else { 96 }),
        Mistake::ShuffleInOneArm if thread % 2 == 1 => _ = warp::shuffle(0, 0),
        _ => block::sync(),
    }
    params.data.offset(thread).store(staging.offset(THREADS - 1 - thread).load());
    if planted(Mistake::MbarrierShort) && thread == 0 {
        let barrier = Barrier(Shared::at(2048));
        barrier.init(2);
        barrier.arrive(1);
        barrier.wait(0);
    }
    if planted(Mistake::NoProductWait) {
        let (mut sum, operand) = ([[0.0; 4]; 8], Tile::<64>::at(0).columns_inner(0, 0));
        wgmma::fence();
        wgmma::multiply_shared::<Bf16, 8>(&mut sum, operand, operand, false);
        wgmma::commit();
        wgmma::settle(&mut sum);
    }
}

kernel!(reverse_kernel(Params), threads = THREADS, min_blocks = 1, reverse);

fn run(mistake: Mistake) -> Result<Vec<u128>, emulator::Fault> {
    // The spare element is not registered: it keeps another test's allocation from lying just past the end.
    let mut data: Vec<u128> = (0..=THREADS as u128).collect();
    let start = data.as_mut_ptr().cast::<u8>();
    let params = Params { data: Global::at(start as u64), mistake };
    // SAFETY: `data` outlives the registration and the launch, and `params` has the kernel's type.
    unsafe {
        let _open = emulator::register(start, 16 * THREADS as usize);
        emulator::launch(&reverse_kernel.entry, [1, 1], 4096, (&raw const params).cast())?;
    }
    data.pop();
    Ok(data)
}

fn assert_caught(mistake: Mistake, cause: &str) {
    let message = run(mistake).expect_err(cause).0;
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_correct_kernel_runs() {
    assert_eq!(run(Mistake::None).unwrap(), (0..THREADS as u128).rev().collect::<Vec<_>>());
}

#[test]
fn bad_addresses_are_caught() {
    assert_caught(Mistake::ReadPastEnd, "thread 127: out-of-bounds global access");
    assert_caught(Mistake::SharedPastEnd, "out-of-bounds shared access");
    assert_caught(Mistake::Misaligned, "misaligned global access");
}

#[test]
fn missing_waits_are_caught() {
    assert_caught(Mistake::NoWait, "missing wait");
    assert_caught(Mistake::NoProductWait, "missing wait");
    assert_caught(Mistake::NoBarrier, "which nothing has written");
}

#[test]
fn mismatched_barriers_are_caught() {
    assert_caught(Mistake::BarrierInEachArm, "mismatched collectives");
    assert_caught(Mistake::ShuffleInOneArm, "mismatched collectives");
    assert_caught(Mistake::BarrierCounts, "mismatched barrier 1");
    assert_caught(Mistake::BarrierInOneWarp, "deadlock");
    assert_caught(Mistake::MbarrierShort, "deadlock");
}

#[test]
fn divisors_agree_with_division() {
    let edges = [1, 2, 3, 7, 16, 17, 48, 1000, 65_535, 65_537, (1 << 30) + 1, (1 << 31) - 1];
    for divisor in edges {
        for number in edges.iter().flat_map(|&edge| [edge - 1, edge]) {
            assert_eq!(Divisor::new(divisor).div_rem(number), (number / divisor, number % divisor));
        }
    }
}
