//! PTX bodies. The primitives are documented on their host bodies, in `emulator/raw/`.

/// One instruction with side effects.
macro_rules! ptx {
    ($($asm:tt)*) => {
        // SAFETY: runs only in a kernel, whose launcher vouches for its accesses: see the crate's safety model.
        unsafe { core::arch::asm!($($asm)*, options(nostack)) }
    };
}

/// One instruction that computes its first operand from the others.
macro_rules! pure {
    ($template:expr, $class:ident $(, $($operands:tt)*)?) => {{
        let result;
        // SAFETY: touches registers only.
        unsafe { core::arch::asm!($template, out($class) result, $($($operands)*,)? options(pure, nomem, nostack)) };
        result
    }};
}

mod math;
mod memory;
mod sync;
mod tensor;

pub use math::*;
pub use memory::*;
pub use sync::*;
pub use tensor::*;
