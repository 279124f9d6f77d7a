//! What the compiler refuses. Each case is this program, which compiles, with one mistake in it.
//!
//! ```
//! # use wustite::*;
//! # let device = Device::cpu();
//! # let (mut stream, mut other) = (Stream::new(&device)?, Stream::new(&device)?);
//! let mut tensor = Tensor::zeros(&device, DType::U8, &[8])?;
//! let mut host = vec![0u8; 8];
//! let (view, slice) = (tensor.view_mut(), View::from_mut_slice(&mut host));
//! stream.scope(|s| other.scope(|_| s.copy(view, slice)))?;
//! # Ok::<(), Error>(())
//! ```

/// Declares a module whose documentation is a program that must not compile, for the reason that `code` gives.
macro_rules! refused {
    ($($name:ident, $code:literal: $mistake:literal;)*) => {$(
        #[doc = concat!("```compile_fail,", $code, r#"
use wustite::*;
let device = Device::cpu();
let (mut stream, mut other) = (Stream::new(&device)?, Stream::new(&device)?);
let mut tensor = Tensor::zeros(&device, DType::U8, &[8])?;
let mut host = vec![0u8; 8];
let (view, slice) = (tensor.view_mut(), View::from_mut_slice(&mut host));
"#, $mistake, "\nOk::<(), Error>(())\n```")]
        mod $name {}
    )*};
}

refused! {
    freeing_a_tensor_under_its_view, "E0505": "drop(tensor); stream.scope(|s| s.copy(view, slice))?;";
    reading_a_tensor_under_a_writable_view, "E0502":
        "stream.scope(|s| tensor.to_vec::<u8>().and_then(|_| s.copy(slice, view)))?;";
    freeing_a_slice_under_its_view, "E0505": "drop(host); stream.scope(|s| s.copy(view, slice))?;";
    writing_a_slice_under_its_view, "E0499": "stream.scope(|s| { host[0] = 1; s.copy(slice, view) })?;";
    using_a_view_on_two_threads, "E0277":
        "std::thread::scope(|threads| drop(threads.spawn(|| stream.scope(|s| s.copy(view, slice)))));";
    keeping_a_scope, "E0521": "let mut kept = None; stream.scope(|s| Ok(kept = Some(s)))?;";
    trading_scopes, "E0521": "stream.scope(|s| other.scope(|t| Ok(std::mem::swap(s, t))))?;";
    entering_a_stream_twice, "E0499": "stream.scope(|_| stream.scope(|s| s.copy(view, slice)))?;";
    enqueueing_without_unsafe, "E0133": "stream.enqueue(|s| s.copy(view, slice))?;";
}
