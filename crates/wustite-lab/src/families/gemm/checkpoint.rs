//! Quantised matrices as checkpoints store them, and the oracle that reads those layouts.

use std::fmt;

use rayon::prelude::*;
use wustite::gemm::{PackedWeights, StoredWeights, WeightFormat, WeightLayout};
use wustite::{DType, Tensor, bf16, f16};

pub use crate::harness::e4m3;
use crate::harness::{Lab, Result, Rng};

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// Which nibble of an AWQ word has each of its rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

fn e2m1(code: u8) -> f64 {
    if code < 8 { E2M1[code as usize] } else { -E2M1[code as usize - 8] }
}

/// One of a checkpoint's arrays, on the host.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: [usize; 2],
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn of_bytes(dtype: DType, shape: [usize; 2], byte: impl FnMut(usize) -> u8) -> Self {
        Self { dtype, shape, bytes: (0..shape[0] * shape[1] * dtype.size()).map(byte).collect() }
    }

    pub fn of_numbers(dtype: DType, shape: [usize; 2], number: impl FnMut(usize) -> f32) -> Self {
        let mut array = Self::of_bytes(dtype, shape, |_| 0);
        (0..shape[0] * shape[1]).map(number).enumerate().for_each(|(index, value)| array.set(index, value));
        array
    }

    pub fn set(&mut self, index: usize, value: f32) {
        let bytes = &mut self.bytes[index * self.dtype.size()..][..self.dtype.size()];
        match self.dtype {
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            _ => bytes.copy_from_slice(&value.to_le_bytes()),
        }
    }

    /// Bytes are MXFP4's exponents.
    fn number(&self, row: usize, column: usize) -> f64 {
        let bytes = &self.bytes[(row * self.shape[1] + column) * self.dtype.size()..];
        match self.dtype {
            DType::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f64(),
            DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f64(),
            DType::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into(),
            DType::F8E4M3 => e4m3(bytes[0]),
            _ => 2f64.powi(i32::from(bytes[0]) - 127),
        }
    }

    fn nibble(&self, row: usize, column: usize, nibble: usize) -> u8 {
        self.bytes[(row * self.shape[1] + column) * self.dtype.size() + nibble / 2] >> (nibble % 2 * 4) & 15
    }

    pub fn upload(&self, lab: &Lab) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(&lab.device, self.dtype, &self.shape)?;
        tensor.write_bytes(0, &self.bytes)?;
        Ok(tensor)
    }
}

/// A way to store a matrix, and the format that it is packed to.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub layout: WeightLayout,
    pub format: WeightFormat,
    /// The rows and inputs that share a scale. `usize::MAX` is all of them.
    pub block: [usize; 2],
    /// Of the scales, or of unquantised weights.
    pub numbers: DType,
}

impl Scheme {
    pub const FP8_TENSOR: Self = Self::new(WeightLayout::Fp8, WeightFormat::Fp8, [usize::MAX; 2], DType::F32);
    pub const FP8_ROWS: Self = Self { block: [1, usize::MAX], ..Self::FP8_TENSOR };
    pub const FP8_BLOCKS: Self = Self::new(WeightLayout::Fp8, WeightFormat::Fp8Block, [128; 2], DType::F32);
    pub const MXFP4: Self = Self::new(WeightLayout::Mxfp4, WeightFormat::Mxfp4, [1, 32], DType::U8);
    pub const NVFP4: Self = Self::new(WeightLayout::Nvfp4, WeightFormat::Nvfp4, [1, 16], DType::F8E4M3);

    const fn new(layout: WeightLayout, format: WeightFormat, block: [usize; 2], numbers: DType) -> Self {
        Self { layout, format, block, numbers }
    }

    /// A group of over 128 inputs is packed as several.
    pub const fn int4(layout: WeightLayout, group: usize, zero_points: bool) -> Self {
        let format = WeightFormat::Int4 { group: if group < 128 { group } else { 128 }, zero_points };
        Self::new(layout, format, [1, group], DType::F16)
    }

    pub const fn with_numbers(self, numbers: DType) -> Self {
        Self { numbers, ..self }
    }

    pub fn takes(&self, dtype: DType) -> bool {
        (self.format, dtype) != (WeightFormat::Mxfp4, DType::F16)
    }

    fn has_inputs_first(&self) -> bool {
        matches!(self.layout, WeightLayout::Gptq | WeightLayout::GptqV2 | WeightLayout::Awq)
    }

    /// Random weights, of about the size that keeps a product as large as its inputs.
    pub fn random(self, rng: &mut Rng, [rows, inputs]: [usize; 2]) -> Part {
        use WeightLayout as Layout;
        let size = (inputs as f32).sqrt().recip();
        let mut bytes = |dtype, shape| Array::of_bytes(dtype, shape, |_| rng.bits() as u8);
        let (mut codes, code_size) = match self.layout {
            Layout::Fp8 => (bytes(DType::F8E4M3, [rows, inputs]), 100.0),
            Layout::CompressedInt4 => (bytes(DType::I32, [rows, inputs / 8]), 6.0),
            Layout::Gptq | Layout::GptqV2 => (bytes(DType::I32, [inputs / 8, rows]), 6.0),
            Layout::Awq => (bytes(DType::I32, [inputs, rows / 8]), 6.0),
            _ => (bytes(DType::U8, [rows, inputs / 2]), 3.0),
        };
        if self.layout == Layout::Fp8 {
            codes.bytes.iter_mut().for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        }
        let [down, groups] = [rows.div_ceil(self.block[0]), inputs.div_ceil(self.block[1])];
        let in_order =
            |shape @ [down, across]: [usize; 2]| if self.has_inputs_first() { [across, down] } else { shape };
        let zero_points = match self.format {
            WeightFormat::Int4 { zero_points: true, .. } => {
                Some(bytes(DType::I32, in_order([rows.div_ceil(8), groups])))
            }
            // A symmetric GPTQ checkpoint stores them too.
            _ if self.layout == Layout::Gptq => Some(Array::of_bytes(DType::I32, [groups, rows.div_ceil(8)], |_| 0x77)),
            _ => None,
        };
        let mut scale = || size / code_size * (rng.in_range(0..2000) as f32 / 1000.0 - 1.0).exp2();
        let (shape, global_scale) = (in_order([down, groups]), scale());
        let scales = match self.numbers {
            DType::U8 => Array::of_bytes(DType::U8, shape, |_| (scale().log2().round() + 127.0) as u8),
            DType::F8E4M3 => Array::of_bytes(DType::F8E4M3, shape, |_| rng.in_range(0x30..0x40) as u8),
            numbers => Array::of_numbers(numbers, shape, |_| scale()),
        };
        let global_scale = match self.layout {
            Layout::Nvfp4 => Some(global_scale),
            Layout::CompressedNvfp4 => Some(global_scale.recip()),
            _ => None,
        };
        Part { scheme: self, shape: [rows, inputs], codes, scales, zero_points, global_scale }
    }

    /// A random matrix that is stored as parts of these heights.
    pub fn matrix(self, lab: &mut Lab, dtype: DType, heights: &[usize], inputs: usize) -> Result<Matrix> {
        let parts: Vec<_> = heights.iter().map(|&rows| self.random(&mut lab.rng, [rows, inputs])).collect();
        Matrix::join(lab, dtype, &parts)
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, inputs] =
            self.block.map(|size| if size == usize::MAX { "all".to_owned() } else { size.to_string() });
        write!(f, "{:?} with {} scales for {rows} x {inputs}", self.layout, self.numbers)
    }
}

/// One tensor of a checkpoint, with its scales.
#[derive(Clone)]
pub struct Part {
    pub scheme: Scheme,
    pub shape: [usize; 2],
    pub codes: Array,
    pub scales: Array,
    pub zero_points: Option<Array>,
    pub global_scale: Option<f32>,
}

impl Part {
    fn weight(&self, n: usize, k: usize) -> f64 {
        use WeightLayout as Layout;
        let (Scheme { layout, block, .. }, codes) = (self.scheme, &self.codes);
        let (down, group) = (n / block[0], k / block[1]);
        let zero = |row, column, nibble| self.zero_points.as_ref().map(|zeros| zeros.nibble(row, column, nibble));
        let less = |code: u8, zero: Option<u8>| f64::from(code) - f64::from(zero.unwrap_or(8));
        let global = f64::from(self.global_scale.unwrap_or(1.0));
        let code = match layout {
            Layout::Fp8 => codes.number(n, k),
            Layout::CompressedInt4 => less(codes.nibble(n, k / 8, k % 8), zero(n / 8, group, n % 8)),
            Layout::Gptq => less(codes.nibble(k / 8, n, k % 8), zero(group, n / 8, n % 8).map(|zero| zero + 1)),
            Layout::GptqV2 => less(codes.nibble(k / 8, n, k % 8), zero(group, n / 8, n % 8)),
            Layout::Awq => less(codes.nibble(k, n / 8, AWQ_NIBBLES[n % 8]), zero(group, n / 8, AWQ_NIBBLES[n % 8])),
            Layout::CompressedNvfp4 => e2m1(codes.nibble(n, k / 2, k % 2)) / global,
            _ => e2m1(codes.nibble(n, k / 2, k % 2)) * global,
        };
        code * if self.scheme.has_inputs_first() {
            self.scales.number(group, n)
        } else {
            self.scales.number(down, group)
        }
    }

    /// What it stands for, row by row.
    pub fn weights(&self) -> Vec<f32> {
        let [rows, inputs] = self.shape;
        let mut weights = vec![0.0; rows * inputs];
        weights.par_chunks_mut(inputs).enumerate().for_each(|(row, weights)| {
            weights.iter_mut().enumerate().for_each(|(input, weight)| *weight = self.weight(row, input) as f32);
        });
        weights
    }

    pub fn upload(&self, lab: &Lab) -> Result<Uploaded> {
        let group = self.scheme.block[1].min(self.shape[1]);
        Ok(Uploaded {
            layout: self.scheme.layout,
            codes: self.codes.upload(lab)?,
            scales: self.scales.upload(lab)?,
            zero_points: self.zero_points.as_ref().map(|zeros| zeros.upload(lab)).transpose()?,
            group: matches!(self.scheme.format, WeightFormat::Int4 { .. } if group > 128).then_some(group),
            global_scale: self.global_scale,
        })
    }
}

/// A [`Part`] on the device.
pub struct Uploaded {
    layout: WeightLayout,
    pub codes: Tensor,
    pub scales: Tensor,
    zero_points: Option<Tensor>,
    group: Option<usize>,
    global_scale: Option<f32>,
}

impl Uploaded {
    pub fn stored(&self) -> StoredWeights<'_> {
        let stored = StoredWeights::new(self.layout, self.codes.view()).scales(self.scales.view());
        let stored = self.zero_points.iter().map(Tensor::view).fold(stored, StoredWeights::zero_points);
        let stored = self.group.into_iter().fold(stored, StoredWeights::group);
        self.global_scale.into_iter().fold(stored, StoredWeights::global_scale)
    }
}

/// Packed weights, and on the host what they stand for.
pub struct Matrix {
    pub packed: PackedWeights,
    pub values: Vec<f32>,
}

impl Matrix {
    /// The parts, one below the other.
    pub fn join(lab: &mut Lab, dtype: DType, parts: &[Part]) -> Result<Self> {
        let (mut row, inputs) = (parts.iter().map(|part| part.shape[0]).sum(), parts[0].shape[1]);
        let mut packed = PackedWeights::zeros(&lab.device, parts[0].scheme.format, dtype, row, inputs)?;
        // The last goes first, so that a part which spills into the next is seen.
        for part in parts.iter().rev() {
            row -= part.shape[0];
            let uploaded = part.upload(lab)?;
            lab.run(|s| packed.load(s, row, uploaded.stored()))?;
        }
        Ok(Self {
            packed,
            values: parts.iter().map(Part::weights).reduce(|above, below| [above, below].concat()).unwrap_or_default(),
        })
    }
}
