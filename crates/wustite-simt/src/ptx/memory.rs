//! Loads, stores, atomics and asynchronous copies.

use crate::HalfFormat;

macro_rules! load {
    ($op:literal, $class:ident, $address:expr, $bytes:expr) => {{
        let a: u32;
        let (mut b, mut c, mut d) = (0u32, 0u32, 0u32);
        match $bytes {
            2 => ptx!(concat!($op, ".u16 {}, [{}];"), out(reg32) a, in($class) $address),
            4 => ptx!(concat!($op, ".b32 {}, [{}];"), out(reg32) a, in($class) $address),
            8 => ptx!(concat!($op, ".v2.b32 {{{}, {}}}, [{}];"), out(reg32) a, out(reg32) b, in($class) $address),
            _ => ptx!(
                concat!($op, ".v4.b32 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in($class) $address
            ),
        }
        [a, b, c, d]
    }};
}

macro_rules! store {
    ($op:literal, $class:ident, $address:expr, $bytes:expr, $bits:expr) => {{
        let [a, b, c, d] = $bits;
        match $bytes {
            2 => ptx!(concat!($op, ".u16 [{}], {};"), in($class) $address, in(reg16) a as u16),
            4 => ptx!(concat!($op, ".b32 [{}], {};"), in($class) $address, in(reg32) a),
            8 => ptx!(concat!($op, ".v2.b32 [{}], {{{}, {}}};"), in($class) $address, in(reg32) a, in(reg32) b),
            _ => ptx!(
                concat!($op, ".v4.b32 [{}], {{{}, {}, {}, {}}};"),
                in($class) $address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
            ),
        }
    }};
}

macro_rules! atomic {
    ($op:literal, $class:ident, $address:expr, $value:expr) => {{
        let old;
        ptx!(concat!($op, " {}, [{}], {};"), out(reg32) old, in($class) $address, in(reg32) $value);
        old
    }};
}

#[inline(always)]
pub fn shared_base() -> u32 {
    pure!("mov.u32 {}, wustite_shared;", reg32)
}

#[inline(always)]
pub fn opaque(mut value: u32) -> u32 {
    ptx!("/* {} */", inout(reg32) value);
    value
}

#[inline(always)]
pub fn load_global(address: u64, bytes: usize) -> [u32; 4] {
    load!("ld.global", reg64, address, bytes)
}

#[inline(always)]
pub fn load_global_l2(address: u64, bytes: usize) -> [u32; 4] {
    load!("ld.global.cg", reg64, address, bytes)
}

#[inline(always)]
pub fn load_global_relaxed(address: u64, bytes: usize) -> [u32; 4] {
    load!("ld.relaxed.gpu.global", reg64, address, bytes)
}

#[inline(always)]
pub fn store_global_relaxed(address: u64, bytes: usize, bits: [u32; 4]) {
    store!("st.relaxed.gpu.global", reg64, address, bytes, bits)
}

#[inline(always)]
pub fn global_take_ticket(address: u64, last: u32) -> u32 {
    atomic!("atom.relaxed.gpu.global.inc.u32", reg64, address, last)
}

pub use load_global_relaxed as load_global_hint;

#[inline(always)]
pub fn global_raise_for_tma(address: u64) {
    ptx!("fence.proxy.async.global;");
    ptx!("st.release.gpu.global.b32 [{}], 1;", in(reg64) address)
}

#[inline(always)]
pub fn global_acquire_for_tma(address: u64) {
    ptx!("ld.acquire.gpu.global.b32 {}, [{}];", out(reg32) _, in(reg64) address);
    ptx!("fence.proxy.async.global;")
}

#[inline(always)]
pub fn load_shared(address: u32, bytes: usize) -> [u32; 4] {
    load!("ld.shared", reg32, address, bytes)
}

#[inline(always)]
pub fn store_global(address: u64, bytes: usize, bits: [u32; 4]) {
    store!("st.global", reg64, address, bytes, bits)
}

#[inline(always)]
pub fn store_shared(address: u32, bytes: usize, bits: [u32; 4]) {
    store!("st.shared", reg32, address, bytes, bits)
}

#[inline(always)]
pub fn shared_fetch_add(address: u32, value: u32) -> u32 {
    atomic!("atom.shared.add.u32", reg32, address, value)
}

#[inline(always)]
pub fn shared_fetch_max(address: u32, value: u32) -> u32 {
    atomic!("atom.shared.max.u32", reg32, address, value)
}

#[inline(always)]
pub fn global_max(address: u64, value: u64) {
    ptx!("red.global.max.u64 [{}], {};", in(reg64) address, in(reg64) value)
}

#[inline(always)]
pub fn global_add_pairs(format: HalfFormat, address: u64, pairs: [u32; 4]) {
    macro_rules! add {
        ($type:literal) => {
            ptx!(
                concat!("red.global.add.noftz.v4.", $type, " [{}], {{{}, {}, {}, {}}};"),
                in(reg64) address, in(reg32) pairs[0], in(reg32) pairs[1], in(reg32) pairs[2], in(reg32) pairs[3]
            )
        };
    }
    match format {
        HalfFormat::Bf16 => add!("bf16x2"),
        HalfFormat::F16 => add!("f16x2"),
    }
}

#[inline(always)]
pub fn assume_constant(_address: u64) {}

#[inline(always)]
pub fn prefetch(address: u64) {
    ptx!("prefetch.global.L2 [{}];", in(reg64) address)
}

#[cfg_attr(not(feature = "hopper"), allow(unused_variables))]
#[inline(always)]
pub fn prefetch_span(address: u64, bytes: u32) {
    #[cfg(feature = "hopper")]
    ptx!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes);
}

#[inline(always)]
pub fn copy_async(to: u32, from: u64, live: bool) {
    let bytes: u32 = if live { 16 } else { 0 };
    ptx!("cp.async.cg.shared.global.L2::128B [{}], [{}], 16, {};", in(reg32) to, in(reg64) from, in(reg32) bytes)
}

#[cfg(not(feature = "hopper"))]
#[inline(always)]
pub fn copy_async_streaming(to: u32, from: u64) {
    copy_async(to, from, true)
}

#[cfg(feature = "hopper")]
#[inline(always)]
pub fn copy_async_streaming(to: u32, from: u64) {
    let policy: u64 = pure!("createpolicy.fractional.L2::evict_first.b64 {};", reg64);
    // This changes no address, but keeps a uniform register out of it. With one, ptxas emits an illegal instruction.
    let to = to.min(0x00ff_fff0);
    ptx!(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [{}], [{}], 16, {};",
        in(reg32) to, in(reg64) from, in(reg64) policy
    )
}

#[inline(always)]
pub fn copy_commit() {
    ptx!("cp.async.commit_group;")
}

#[inline(always)]
pub fn copy_wait<const PENDING: u32>() {
    ptx!("cp.async.wait_group {};", const PENDING)
}

#[inline(always)]
pub fn tma_prefetch_map(map: u64) {
    ptx!("prefetch.tensormap [{}];", in(reg64) map)
}

#[inline(always)]
pub fn tma_load(to: u32, map: u64, [x, y, z, w]: [u32; 4], barrier: u32) {
    ptx!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}, {}, {}}}], [{}];",
        in(reg32) to, in(reg64) map, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w, in(reg32) barrier
    )
}

#[inline(always)]
pub fn tma_multicast(to: u32, map: u64, [x, y, z, w]: [u32; 4], barrier: u32, ranks: u16) {
    ptx!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
        "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
        in(reg32) to, in(reg64) map, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w, in(reg32) barrier,
        in(reg16) ranks
    )
}

#[inline(always)]
pub fn tma_load_streaming(to: u32, map: u64, [x, y, z, w]: [u32; 4], barrier: u32) {
    let policy: u64 = pure!("createpolicy.fractional.L2::evict_first.b64 {};", reg64);
    ptx!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint",
        "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
        in(reg32) to, in(reg64) map, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w, in(reg32) barrier,
        in(reg64) policy
    )
}

#[inline(always)]
pub fn tma_load_bytes(to: u32, from: u64, bytes: u32, barrier: u32, streaming: bool) {
    let policy: u64 = match streaming {
        true => pure!("createpolicy.fractional.L2::evict_first.b64 {};", reg64),
        false => pure!("createpolicy.fractional.L2::evict_normal.b64 {};", reg64),
    };
    ptx!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {}, [{}], {};",
        in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) barrier, in(reg64) policy
    )
}

#[inline(always)]
pub fn fence_async_proxy() {
    ptx!("fence.proxy.async.shared::cta;")
}
