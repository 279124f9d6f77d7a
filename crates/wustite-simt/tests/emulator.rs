//! The emulator passes a correct kernel, and catches each mistake planted in it.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::tma::{self, MapLayout, MapRef};
use wustite_simt::{Accumulator, Bf16, Divisor, Global, Kernel, N, Shared, Tile};
use wustite_simt::{block, cluster, copy, emulator, grid, kernel, warp, wgmma};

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
    EarlyRead,
    EarlyStore,
    EarlyExit,
    NoProxyFence,
    ProxyFenceInOneThread,
    StoreBeforeTma,
    LoadBeforeTma,
    FenceBeforeLoad,
    NoPoll,
    NothingToPoll,
    NoClusterBarrier,
    LeftCluster,
}

pub struct Params {
    data: Global<[u32; 4]>,
    mistake: Mistake,
}

/// Reverses 128 vectors through shared memory.
fn reverse(params: &Params) {
    let (thread, planted) = (block::thread(), |mistake| params.mistake == mistake);
    match params.mistake {
        Mistake::EarlyRead if thread == 40 => {}
        // Reading a constant is no mistake, but it allows no store.
        Mistake::EarlyStore => params.data.assume_constant(),
        Mistake::EarlyExit => return,
        _ => grid::wait_for_previous(),
    }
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
    if planted(Mistake::StoreBeforeTma) && thread == 0 {
        let (address, box_sizes) = (params.data.address(), [128, 8, 1, 1]);
        let layout = MapLayout { address, sizes: box_sizes.map(u64::from), strides: [128; 3], box_sizes };
        let (map, barrier) = (emulator::encode_tensor_map(&layout).unwrap(), Barrier(Shared::at(2048)));
        barrier.init(1);
        // SAFETY: the map outlives its one use.
        unsafe { MapRef::at(&raw const map as u64) }.load(Shared::<u8>::at(3072), [0; 4], barrier);
    }
}

/// Multiplies a tile of ones, written by ordinary stores, by itself.
fn square(params: &Params) {
    let (thread, tile) = (block::thread(), Tile::<Bf16, N<64>, N<64>>::at(0));
    grid::wait_for_previous();
    (0..4).for_each(|chunk| tile.chunk(thread / 2, thread % 2 * 4 + chunk).store([0x3f80_3f80; 4]));
    match params.mistake {
        Mistake::NoProxyFence => {}
        Mistake::ProxyFenceInOneThread if thread != 0 => {}
        _ => tma::fence_async_proxy(),
    }
    block::sync();
    let mut sums = Accumulator::<N<64>>::zero();
    wgmma::fence();
    wgmma::multiply_transposed(&mut sums, tile, 0, tile);
    wgmma::commit();
    if params.mistake != Mistake::NoProductWait {
        wgmma::wait::<0>();
    }
    wgmma::settle(&mut sums);
    params.data.offset(thread).store([sums[0][0] as u32, 0, 0, 0]);
}

/// Passes two vectors in turn through one place in shared memory.
fn refill(params: &Params) {
    let (place, barrier) = (Shared::<[u32; 4]>::at(0), Barrier(Shared::at(16)));
    grid::wait_for_previous();
    if block::thread() != 0 {
        return;
    }
    barrier.init(1);
    for turn in 0..2 {
        barrier.expect_bytes(16);
        barrier.arrive(1);
        tma::load_bytes(place.cast(), params.data.offset(2 + turn).cast(), 16, barrier, false);
        barrier.wait(turn);
        if params.mistake == Mistake::FenceBeforeLoad {
            tma::fence_async_proxy();
        }
        params.data.offset(turn).store(place.load());
        if params.mistake == Mistake::None {
            tma::fence_async_proxy();
        }
    }
}

const BLOCKS: u32 = 4;

/// Each block takes a ticket and then stores 100. The holder of the last one adds those up in place of the counter.
fn gather(params: &Params) {
    let word = |index: u32| params.data.offset(index).cast::<u32>();
    grid::wait_for_previous();
    if block::thread() != 0 {
        return;
    }
    let ticket = word(0).take_ticket(BLOCKS - 1);
    if params.mistake != Mistake::NothingToPoll || ticket != 1 {
        word(1 + grid::block()).store_relaxed(100);
    }
    if ticket == BLOCKS - 1 {
        let poll = |index| loop {
            let value = word(index).load_relaxed();
            if value == 100 || params.mistake == Mistake::NoPoll {
                break value;
            }
        };
        word(0).store((1..=BLOCKS).map(poll).sum());
    }
}

/// Each block of a pair arrives on the other's barrier, and waits on its own.
fn greet(params: &Params) {
    let barrier = Barrier(Shared::at(0));
    grid::wait_for_previous();
    if block::thread() == 0 {
        barrier.init(1);
    }
    if params.mistake != Mistake::NoClusterBarrier {
        cluster::sync();
    }
    if block::thread() == 0 {
        barrier.arrive_in(1 - grid::block() % 2);
        if params.mistake != Mistake::LeftCluster {
            barrier.wait(0);
        }
    }
}

kernel!(greet_kernel(Params), threads = THREADS, min_blocks = 1, greet);
kernel!(reverse_kernel(Params), threads = THREADS, min_blocks = 1, reverse);
kernel!(square_kernel(Params), threads = THREADS, min_blocks = 1, square);
kernel!(refill_kernel(Params), threads = THREADS, min_blocks = 1, refill);
kernel!(gather_kernel(Params), threads = THREADS, min_blocks = 1, gather);

fn run(kernel: &Kernel<Params>, blocks: u32, mistake: Mistake) -> Result<Vec<u128>, emulator::Fault> {
    // The spare element is not registered: it keeps another test's allocation from lying just past the end.
    let mut data: Vec<u128> = (0..=THREADS as u128).collect();
    let start = data.as_mut_ptr().cast::<u8>();
    let params = Params { data: Global::at(start as u64), mistake };
    let cluster = if std::ptr::eq(kernel, &greet_kernel) { 2 } else { 1 };
    // SAFETY: `data` outlives the registration and the launch, and `params` has the kernel's type.
    unsafe {
        let _open = emulator::register(start, 16 * THREADS as usize);
        emulator::launch(&kernel.entry, [blocks, 1], cluster, 8192, (&raw const params).cast())?;
    }
    data.pop();
    Ok(data)
}

fn assert_caught(mistake: Mistake, cause: &str) {
    assert_caught_in(&reverse_kernel, 1, mistake, cause);
}

fn assert_caught_in(kernel: &Kernel<Params>, blocks: u32, mistake: Mistake, cause: &str) {
    let message = run(kernel, blocks, mistake).expect_err(cause).0;
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_correct_kernel_runs() {
    assert_eq!(run(&reverse_kernel, 1, Mistake::None).unwrap(), (0..THREADS as u128).rev().collect::<Vec<_>>());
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
    assert_caught_in(&square_kernel, 1, Mistake::NoProductWait, "missing wait");
    assert_caught(Mistake::NoBarrier, "which nothing has written");
}

#[test]
fn work_before_the_dependency_wait_is_caught() {
    assert_caught(Mistake::EarlyRead, "thread 40: missing dependency wait");
    assert_caught(Mistake::EarlyStore, "is written while the previous kernel may use it");
    assert_caught(Mistake::EarlyExit, "the block can end before the previous kernel");
}

#[test]
fn missing_proxy_fences_are_caught() {
    assert_eq!(run(&square_kernel, 1, Mistake::None).unwrap(), [64; THREADS as usize]);
    assert_caught_in(&square_kernel, 1, Mistake::NoProxyFence, "missing proxy fence: wgmma");
    assert_caught_in(&square_kernel, 1, Mistake::ProxyFenceInOneThread, "which thread 96 stored");
    assert_caught(Mistake::StoreBeforeTma, "missing proxy fence: TMA reads");
    assert_eq!(run(&refill_kernel, 1, Mistake::None).unwrap()[..4], [2, 3, 2, 3]);
    for mistake in [Mistake::LoadBeforeTma, Mistake::FenceBeforeLoad] {
        assert_caught_in(&refill_kernel, 1, mistake, "missing proxy fence: TMA overwrites");
    }
}

#[test]
fn the_last_ticket_comes_before_the_other_blocks_stores() {
    assert_eq!(run(&gather_kernel, BLOCKS, Mistake::None).unwrap()[0], 400);
    assert_eq!(run(&gather_kernel, BLOCKS, Mistake::NoPoll).unwrap()[0], 1 + 2 + 3 + 100);
    assert_caught_in(&gather_kernel, BLOCKS, Mistake::NothingToPoll, "deadlock; the warps are at [\"a poll");
}

#[test]
fn a_block_must_be_there_for_its_cluster() {
    run(&greet_kernel, BLOCKS, Mistake::None).unwrap();
    assert_caught_in(&greet_kernel, BLOCKS, Mistake::NoClusterBarrier, "no mbarrier");
    assert_caught_in(&greet_kernel, BLOCKS, Mistake::LeftCluster, "ends while its cluster still sends to it");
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
