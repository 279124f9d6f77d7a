//! What an attention kernel is compiled for. A new option is a new shape, since a branch would cost registers.

use core::marker::PhantomData;

use wustite_simt::{Columns, E4m3, Element, Format, Half, N, Size};

use super::extras::{Extras, Options};
use super::masking::{Band, Masking};

/// The size of values whose kernels can gate their output. It is that of the models which have such a gate.
pub const GATED_SIZE: u32 = 256;

pub trait Shape {
    /// Also the type of the weights, and of the output.
    type Query: Half;
    /// Widened to that type before any product.
    type Cache: Element;
    /// Of a query too.
    type KeySize: Columns;
    /// Of the output too.
    type ValueSize: Columns;
    type Masking: Masking;
    type Extras: Options;
    /// Whether a value is the start of its key.
    const LATENT: bool = false;
    /// Whether it sums in the [`invariant`](super::invariant) order.
    const INVARIANT: bool = false;

    const FP8: bool = matches!(Self::Cache::FORMAT, Format::E4m3);
    /// Of 16 bytes, in a row of the output.
    const OUTPUT_CHUNKS: u32 = Self::Query::FORMAT.bytes(Self::ValueSize::VALUE) / 16;
    /// Whether it can gate its output.
    const GATES: bool = Self::ValueSize::VALUE == GATED_SIZE;
    const KEY: Key = Key {
        query: Self::Query::FORMAT,
        cache: Self::Cache::FORMAT,
        key_size: Self::KeySize::VALUE,
        value_size: Self::ValueSize::VALUE,
        latent: Self::LATENT,
        invariant: Self::INVARIANT,
    };
}

/// One type and one head size throughout.
pub struct Plain<H, D>(PhantomData<(H, D)>);

impl<H: Half, D: Columns> Shape for Plain<H, D> {
    type Query = H;
    type Cache = H;
    type KeySize = D;
    type ValueSize = D;
    type Masking = Band;
    type Extras = ();
}

/// Keys and values of up to these sizes, and perhaps trees.
pub struct General<H, K, V = K>(PhantomData<(H, K, V)>);

impl<H: Half, K: Columns, V: Columns> Shape for General<H, K, V> {
    type Query = H;
    type Cache = H;
    type KeySize = K;
    type ValueSize = V;
    type Masking = Band;
    type Extras = Extras;
}

/// [`General`], over a cache in FP8.
pub struct Fp8<H, D>(PhantomData<(H, D)>);

impl<H: Half, D: Columns> Shape for Fp8<H, D> {
    type Query = H;
    type Cache = E4m3;
    type KeySize = D;
    type ValueSize = D;
    type Masking = Band;
    type Extras = Extras;
}

/// [`General`], over the cache of multi-head latent attention.
pub struct Latent<H>(PhantomData<H>);

impl<H: Half> Shape for Latent<H> {
    type Query = H;
    type Cache = H;
    type KeySize = N<576>;
    type ValueSize = N<512>;
    type Masking = Band;
    type Extras = Extras;
    const LATENT: bool = true;
}

/// The shape `S` in batch-invariant mode.
pub struct Invariant<S>(PhantomData<S>);

impl<S: Shape> Shape for Invariant<S> {
    type Query = S::Query;
    type Cache = S::Cache;
    type KeySize = S::KeySize;
    type ValueSize = S::ValueSize;
    type Masking = S::Masking;
    type Extras = S::Extras;
    const LATENT: bool = S::LATENT;
    const INVARIANT: bool = true;
}

/// A shape as a value, which the host looks for in a table of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub query: Format,
    pub cache: Format,
    pub key_size: u32,
    pub value_size: u32,
    pub latent: bool,
    pub invariant: bool,
}

impl Key {
    /// Whether a general kernel of this shape can run `wanted`.
    pub fn covers(self, wanted: Self) -> bool {
        let sizes_fit = self.key_size >= wanted.key_size && self.value_size >= wanted.value_size;
        sizes_fit && Self { key_size: wanted.key_size, value_size: wanted.value_size, ..self } == wanted
    }
}

/// What the host and the planning kernel must know of a work kernel.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub shared_bytes: u32,
    /// Further bytes for each stage, if the host chooses their number.
    pub stage_bytes: u32,
    pub tile_rows: u32,
    pub block_keys: u32,
    /// Of the output, that one warp accumulates.
    pub warp_columns: u32,
}

/// A row of a table of work kernels.
#[derive(Debug)]
pub struct WorkKernel<P: 'static> {
    pub kernel: &'static wustite_simt::Kernel<P>,
    pub geometry: Geometry,
}

pub type WorkKernels<P> = &'static [(Key, WorkKernel<P>)];

/// Declares a kernel for each shape, and `KERNELS`, their table.
macro_rules! work_kernels {
    ($params:ty, $layout:path, $declare:ident; $($name:ident: $shape:ty,)*) => {
        $($declare!($name, $shape);)*
        // So that the device's build checks each layout's assertions too.
        $(const _: $crate::attention::shape::Geometry = <$shape as $layout>::GEOMETRY;)*

        #[cfg(not(target_arch = "nvptx64"))]
        pub static KERNELS: $crate::attention::shape::WorkKernels<$params> = &[$((
            <$shape as $crate::attention::shape::Shape>::KEY,
            $crate::attention::shape::WorkKernel { kernel: &$name, geometry: <$shape as $layout>::GEOMETRY },
        )),*];
    };
}
pub(crate) use work_kernels;
