//! Outputs that show a missed write or a stray one.

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use wustite::{DType, Element, Scope, Tensor, View, bf16, f16};

use super::{Input, Lab};

const GUARD_BYTES: usize = 1024;
const GUARD: u8 = 0xa5;
/// All ones: a NaN in each floating-point type, and -1 as an integer.
const POISON: u8 = 0xff;

/// Memory for an operator to write, between guard bytes.
#[derive(Debug)]
pub struct Output {
    buffer: Tensor,
    dtype: DType,
    shape: Vec<usize>,
    /// What it starts as, if not poison.
    initial: Option<Tensor>,
}

impl Lab {
    /// An output that starts as NaN, or as -1 for integers.
    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Result<Output> {
        self.guarded(dtype, shape, None)
    }

    /// An output that starts as a copy of `input`, for an operator that works in place.
    pub fn in_place(&mut self, input: &Input) -> Result<Output> {
        let (dtype, shape) = (input.tensor.dtype(), input.tensor.shape());
        let mut initial = Tensor::zeros(&self.device, dtype, shape)?;
        self.stream.scope(|s| s.copy(input.view(), initial.view_mut()))?;
        self.guarded(dtype, shape, Some(initial))
    }

    fn guarded(&mut self, dtype: DType, shape: &[usize], initial: Option<Tensor>) -> Result<Output> {
        let bytes = shape.iter().product::<usize>() * dtype.size() + 2 * GUARD_BYTES;
        let buffer = Tensor::zeros(&self.device, DType::U8, &[bytes])?;
        let mut output = Output { buffer, dtype, shape: shape.to_vec(), initial };
        self.stream.scope(|s| {
            s.fill_bytes(output.buffer.view_mut(), GUARD)?;
            output.fresh(s).map(|_| ())
        })?;
        Ok(output)
    }
}

fn inside<'a>(buffer: View<'a>, dtype: DType, shape: &[usize]) -> View<'a> {
    let inside = buffer.narrow(0, GUARD_BYTES..buffer.len() - GUARD_BYTES);
    inside.and_then(|bytes| bytes.reinterpret(dtype)?.reshape(shape)).expect("the buffer was made for this shape")
}

impl Output {
    /// Puts it back to how it started, in stream order, and returns the view to write.
    pub fn fresh(&mut self, scope: &mut Scope<'_>) -> wustite::Result<View<'_>> {
        let view = inside(self.buffer.view_mut(), self.dtype, &self.shape);
        match &self.initial {
            Some(initial) => scope.copy(initial.view(), view)?,
            None => scope.fill_bytes(view, POISON)?,
        }
        Ok(view)
    }

    /// The view to write, with its contents as they are.
    pub fn view_mut(&mut self) -> View<'_> {
        inside(self.buffer.view_mut(), self.dtype, &self.shape)
    }

    pub fn view(&self) -> View<'_> {
        inside(self.buffer.view(), self.dtype, &self.shape)
    }

    /// Its bytes, after checking the guards.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = self.buffer.to_vec::<u8>()?;
        let after = bytes.split_off(bytes.len() - GUARD_BYTES);
        ensure!(after.iter().all(|&byte| byte == GUARD), "the guard bytes after an output were overwritten");
        ensure!(
            bytes.drain(..GUARD_BYTES).all(|byte| byte == GUARD),
            "the guard bytes before an output were overwritten"
        );
        Ok(bytes)
    }

    /// Its elements, after checking the guards.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(T::DTYPE == self.dtype, "the output is {}, not {}", self.dtype, T::DTYPE);
        Ok(bytemuck::pod_collect_to_vec(&self.bytes()?))
    }

    /// Its floating-point elements widened, after checking the guards.
    pub fn values(&self) -> Result<Vec<f32>> {
        Ok(match self.dtype {
            DType::BF16 => self.to_vec::<bf16>()?.par_iter().with_min_len(1 << 14).map(|x| x.to_f32()).collect(),
            DType::F16 => self.to_vec::<f16>()?.par_iter().with_min_len(1 << 14).map(|x| x.to_f32()).collect(),
            DType::F32 => self.to_vec()?,
            other => bail!("{other} is not a floating-point type"),
        })
    }

    /// Demands that it is still all poison.
    pub fn expect_untouched(&self) -> Result<()> {
        ensure!(self.bytes()?.iter().all(|&byte| byte == POISON), "an output was written");
        Ok(())
    }
}
