//! The compressed kernel images, which `cargo xtask kernels` builds.

use crate::{Error, KernelSet, Result};

macro_rules! images {
    ($($family:literal,)*) => {
        &[$((
            $family,
            include_bytes!(concat!("../../images/", $family, ".hopper.z")),
            include_bytes!(concat!("../../images/", $family, ".portable.z")),
        )),*]
    };
}

#[rustfmt::skip]
const IMAGES: &[(&str, &[u8], &[u8])] = images![
    "attention",
    "gemm",
    "pointwise",
    "runtime",
    "sampling",
];

/// A family's cubin or PTX text, with a zero byte after it.
pub(super) fn unpack(family: &str, set: KernelSet) -> Result<Vec<u8>> {
    let missing = || Error::Unsupported(format!("this build has no usable image of the `{family}` kernels"));
    let &(_, hopper, portable) = IMAGES.iter().find(|image| image.0 == family).ok_or_else(missing)?;
    let packed = if set == KernelSet::Hopper { hopper } else { portable };
    let mut image = miniz_oxide::inflate::decompress_to_vec_zlib(packed).map_err(|_| missing())?;
    image.push(0);
    Ok(image)
}
