//! Indices, barriers and warp exchanges.
//!
//! Collectives are LLVM intrinsics, which are known to be convergent. The functions that wrap them are not, so the
//! kernel build also turns off the passes that copy code into the arms of a branch.

/// Declares a safe, always inlined function that calls one intrinsic.
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $symbol:literal($($value:expr => $raw:ty),*);)*) => {$(
        #[inline(always)]
        pub fn $name($($arg: $type),*) $(-> $result)? {
            unsafe extern "unadjusted" {
                #[link_name = $symbol]
                fn intrinsic($(_: $raw),*) $(-> $result)?;
            }
            // SAFETY: the declaration matches the intrinsic's, and it touches no memory.
            unsafe { intrinsic($($value),*) }
        }
    )*};
}

const ALL_LANES: u32 = !0;

intrinsics! {
    fn thread_index() -> u32 = "llvm.nvvm.read.ptx.sreg.tid.x"();
    fn block_index() -> u32 = "llvm.nvvm.read.ptx.sreg.ctaid.x"();
    fn block_index_y() -> u32 = "llvm.nvvm.read.ptx.sreg.ctaid.y"();
    fn grid_size() -> u32 = "llvm.nvvm.read.ptx.sreg.nctaid.x"();
    fn sync_threads() = "llvm.nvvm.barrier.cta.sync.aligned.all"(0 => u32);
    fn barrier_sync(id: u32, threads: u32) = "llvm.nvvm.barrier.cta.sync.aligned.count"(id => u32, threads => u32);
    fn barrier_meet(id: u32, threads: u32) = "llvm.nvvm.barrier.cta.sync.count"(id => u32, threads => u32);
    fn barrier_arrive(id: u32, threads: u32) = "llvm.nvvm.barrier.cta.arrive.aligned.count"(id => u32, threads => u32);
    fn cluster_arrive() = "llvm.nvvm.barrier.cluster.arrive.relaxed.aligned"();
    fn cluster_wait() = "llvm.nvvm.barrier.cluster.wait.aligned"();
    fn sync_warp() = "llvm.nvvm.bar.warp.sync"(ALL_LANES => u32);
    fn shuffle(value: u32, lane: u32) -> u32 =
        "llvm.nvvm.shfl.sync.idx.i32"(ALL_LANES => u32, value => u32, lane => u32, 31 => u32);
    fn shuffle_in_eights(value: u32, member: u32) -> u32 =
        "llvm.nvvm.shfl.sync.idx.i32"(ALL_LANES => u32, value => u32, member => u32, 0x181f => u32);
    fn shuffle_xor(value: u32, mask: u32) -> u32 =
        "llvm.nvvm.shfl.sync.bfly.i32"(ALL_LANES => u32, value => u32, mask => u32, 31 => u32);
    fn ballot(condition: bool) -> u32 = "llvm.nvvm.vote.ballot.sync"(ALL_LANES => u32, condition => bool);
    fn warp_sum(value: u32) -> u32 = "llvm.nvvm.redux.sync.add"(value => u32, ALL_LANES => u32);
    fn warp_max(value: u32) -> u32 = "llvm.nvvm.redux.sync.umax"(value => u32, ALL_LANES => u32);
    fn wgmma_fence() = "llvm.nvvm.wgmma.fence.sync.aligned"();
    fn wgmma_commit() = "llvm.nvvm.wgmma.commit_group.sync.aligned"();
}

// These take immediates, which must be constants at the call itself.
unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.wgmma.wait_group.sync.aligned"]
    safe fn wait_group(pending: u64);
    #[link_name = "llvm.nvvm.setmaxnreg.inc.sync.aligned.u32"]
    safe fn raise_registers(count: u32);
    #[link_name = "llvm.nvvm.setmaxnreg.dec.sync.aligned.u32"]
    safe fn lower_registers(count: u32);
}

#[inline(always)]
pub fn wgmma_wait<const PENDING: u64>() {
    wait_group(PENDING);
}

#[inline(always)]
pub fn registers_at_start<const COUNT: u32>() {
    ptx!("// wustite.registers {}", const COUNT);
}

#[inline(always)]
pub fn registers_up<const COUNT: u32>() {
    raise_registers(COUNT);
}

#[inline(always)]
pub fn registers_down<const COUNT: u32>() {
    lower_registers(COUNT);
}

#[inline(always)]
pub fn elect() -> bool {
    let elected: u32;
    ptx!("{{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 {}, 1, 0, one; }}", out(reg32) elected);
    elected != 0
}

#[inline(always)]
pub fn sync_cluster() {
    cluster_arrive();
    cluster_wait();
}

#[inline(always)]
pub fn wait_for_previous() {
    #[cfg(feature = "hopper")]
    ptx!("griddepcontrol.wait;");
}

#[inline(always)]
pub fn run_beside_previous() {}

#[inline(always)]
pub fn launch_dependents() {
    #[cfg(feature = "hopper")]
    ptx!("griddepcontrol.launch_dependents;");
}

#[inline(always)]
pub fn mbarrier_init(barrier: u32, arrivals: u32) {
    ptx!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) arrivals);
    ptx!("fence.mbarrier_init.release.cluster;");
}

#[inline(always)]
pub fn mbarrier_arrive(barrier: u32, arrivals: u32) {
    ptx!("mbarrier.arrive.shared::cta.b64 _, [{}], {};", in(reg32) barrier, in(reg32) arrivals)
}

#[inline(always)]
pub fn mbarrier_arrive_in(barrier: u32, rank: u32) {
    let remote: u32 = pure!("mapa.shared::cluster.u32 {}, {}, {};", reg32, in(reg32) barrier, in(reg32) rank);
    ptx!("mbarrier.arrive.shared::cluster.b64 _, [{}];", in(reg32) remote)
}

#[inline(always)]
pub fn mbarrier_expect(barrier: u32, bytes: u32) {
    ptx!("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) bytes)
}

#[inline(always)]
pub fn mbarrier_arrive_after_copies(barrier: u32) {
    ptx!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) barrier)
}

#[allow(named_asm_labels, reason = "the braces give the label a scope of its own")]
#[inline(always)]
pub fn mbarrier_wait(barrier: u32, parity: u32) {
    ptx!(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [{}], {}; @!done bra again; }}",
        in(reg32) barrier, in(reg32) parity
    )
}

#[inline(always)]
pub fn keep_rolled() {
    ptx!(".pragma \"nounroll\";")
}
