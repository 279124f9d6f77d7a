//! Pointers that know their address space, so that accesses compile to `LDG` and `LDS`, not generic loads.

use core::marker::PhantomData;

use crate::{Half, raw};

/// A value that one instruction moves: 2, 4, 8 or 16 bytes, at an address that is a multiple of its size.
///
/// # Safety
/// The type has one of those sizes and no padding, and every bit pattern is valid for it.
pub unsafe trait Word: Copy {}

macro_rules! words {
    ($($type:ty),*) => {$(
        // SAFETY: plain numbers of 2, 4, 8 or 16 bytes in all.
        unsafe impl Word for $type {}
    )*};
}
words!(u16, u32, i32, f32, u64, i64, f64, [u32; 2], [u32; 4], [i32; 2], [i32; 4], [f32; 2], [f32; 4]);

#[inline(always)]
fn from_bits<T: Word>(bits: [u32; 4]) -> T {
    // SAFETY: a `Word` is at most 16 bytes and takes any bit pattern.
    unsafe { core::mem::transmute_copy(&bits) }
}

#[inline(always)]
fn to_bits<T: Word>(value: T) -> [u32; 4] {
    let mut bits = [0; 4];
    // SAFETY: a `Word` is at most 16 bytes and has no padding.
    unsafe { bits.as_mut_ptr().cast::<T>().write_unaligned(value) };
    bits
}

/// A pointer to global memory.
#[repr(transparent)]
#[derive(Debug)]
pub struct Global<T>(u64, PhantomData<T>);

impl<T> Clone for Global<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Global<T> {}

impl<T> Global<T> {
    /// Stands for an absent optional argument.
    pub const NULL: Self = Self::at(0);

    /// The pointer to a device address.
    #[inline(always)]
    pub const fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// Its device address.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0
    }

    /// Whether this is [`Self::NULL`].
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The pointer `count` elements on.
    #[inline(always)]
    pub fn offset(self, count: impl Into<u64>) -> Self {
        Self::at(self.0.wrapping_add(count.into().wrapping_mul(size_of::<T>() as u64)))
    }

    /// The same address as a pointer to `U`.
    #[inline(always)]
    pub fn cast<U>(self) -> Global<U> {
        Global::at(self.0)
    }

    /// States that no kernel in flight writes this array, if there is one, so that it may be read before
    /// [`wait_for_previous`](crate::grid::wait_for_previous). If an earlier kernel may have changed it, use
    /// [`Self::load_from_l2`]: L1 cannot be trusted before that wait.
    #[inline(always)]
    pub fn assume_constant(self) {
        raw::assume_constant(self.0);
    }

    /// Starts to bring the line at this address into L2.
    #[inline(always)]
    pub fn prefetch(self) {
        raw::prefetch(self.0);
    }

    /// Starts to bring `bytes` bytes from here into L2, on Hopper. Both are multiples of 16, and `bytes` is not 0.
    #[inline(always)]
    pub fn prefetch_span(self, bytes: u32) {
        raw::prefetch_span(self.0, bytes);
    }
}

impl<T: Word> Global<T> {
    /// Reads the element.
    #[inline(always)]
    pub fn load(self) -> T {
        from_bits(raw::load_global(self.0, size_of::<T>()))
    }

    /// Reads from L2, past this SM's L1: for data that another block of this launch wrote, or that is read once.
    #[inline(always)]
    pub fn load_from_l2(self) -> T {
        from_bits(raw::load_global_l2(self.0, size_of::<T>()))
    }

    /// Reads before [`wait_for_previous`](crate::grid::wait_for_previous) what may be stale or torn, and so serves
    /// only to choose what to prefetch.
    #[inline(always)]
    pub fn load_hint(self) -> T {
        from_bits(raw::load_global_hint(self.0, size_of::<T>()))
    }

    /// Writes the element.
    #[inline(always)]
    pub fn store(self, value: T) {
        raw::store_global(self.0, size_of::<T>(), to_bits(value));
    }
}

impl<T: Word> Global<T> {
    /// Reads what another block may be writing. Each 32-bit word is atomic, and nothing is ordered.
    #[inline(always)]
    pub fn load_relaxed(self) -> T {
        from_bits(raw::load_global_relaxed(self.0, size_of::<T>()))
    }

    /// The write that goes with [`Self::load_relaxed`].
    #[inline(always)]
    pub fn store_relaxed(self, value: T) {
        raw::store_global_relaxed(self.0, size_of::<T>(), to_bits(value));
    }
}

impl Global<u32> {
    /// Returns the element and counts it up atomically, back to 0 after `last`. Nothing is ordered.
    #[inline(always)]
    pub fn take_ticket(self, last: u32) -> u32 {
        raw::global_take_ticket(self.0, last)
    }

    /// Sets a flag, after the stores of this thread and of all that have met it at a barrier since. Hopper only.
    #[inline(always)]
    pub fn raise_for_tma(self) {
        raw::global_raise_for_tma(self.0);
    }

    /// Waits for [`Self::raise_for_tma`] and lowers the flag. This thread's TMA copies then see those stores.
    #[inline(always)]
    pub fn await_for_tma(self) {
        while self.load_relaxed() == 0 {}
        raw::global_acquire_for_tma(self.0);
        self.store_relaxed(0);
    }
}

impl Global<[u32; 4]> {
    /// Has L2 add four pairs to those here, so that the thread waits for no load. Hopper only.
    #[inline(always)]
    pub fn add_pairs<H: Half>(self, pairs: [u32; 4]) {
        raw::global_add_pairs(H::HALF, self.0, pairs);
    }
}

impl Global<u64> {
    /// Raises the element to at least `value`, atomically.
    #[inline(always)]
    pub fn atomic_max(self, value: u64) {
        raw::global_max(self.0, value);
    }
}

/// A pointer to the block's shared memory.
#[derive(Debug)]
pub struct Shared<T>(u32, PhantomData<T>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Shared<T> {}

impl<T> Shared<T> {
    /// The pointer `bytes` into shared memory, which starts on a multiple of 1,024.
    #[inline(always)]
    pub fn at(bytes: u32) -> Self {
        Self(raw::shared_base() + bytes, PhantomData)
    }

    /// Its address in the shared window.
    #[inline(always)]
    pub fn address(self) -> u32 {
        self.0
    }

    /// The pointer `count` elements on.
    #[inline(always)]
    pub fn offset(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count.wrapping_mul(size_of::<T>() as u32)), PhantomData)
    }

    /// The same pointer, hidden from the optimiser, so that constant offsets from it stay in the instructions and
    /// are not each hoisted into a register.
    #[inline(always)]
    pub fn opaque(self) -> Self {
        Self(raw::opaque(self.0), PhantomData)
    }

    /// The same address as a pointer to `U`.
    #[inline(always)]
    pub fn cast<U>(self) -> Shared<U> {
        Shared(self.0, PhantomData)
    }
}

impl<T: Word> Shared<T> {
    /// Reads the element.
    #[inline(always)]
    pub fn load(self) -> T {
        from_bits(raw::load_shared(self.0, size_of::<T>()))
    }

    /// Writes the element.
    #[inline(always)]
    pub fn store(self, value: T) {
        raw::store_shared(self.0, size_of::<T>(), to_bits(value));
    }
}

impl Shared<u32> {
    /// Adds atomically and returns the old value.
    #[inline(always)]
    pub fn fetch_add(self, value: u32) -> u32 {
        raw::shared_fetch_add(self.0, value)
    }

    /// Raises the element to at least `value` atomically and returns the old value.
    #[inline(always)]
    pub fn fetch_max(self, value: u32) -> u32 {
        raw::shared_fetch_max(self.0, value)
    }
}
