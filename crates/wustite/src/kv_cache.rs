//! Where keys and values lie.

use crate::tensor::check::ANY;
use crate::{DType, Error, Result, View};

/// One layer's keys and values, in place, in whatever layout the engine keeps them.
///
/// Strides describe the layout, and each head's elements are contiguous:
///
/// | Memory | Views |
/// | --- | --- |
/// | NHD, `[pages, page_size, heads, dim]` | as they are |
/// | HND, `[pages, heads, page_size, dim]` | `permute(&[0, 2, 1, 3])` |
/// | K and V in one row, or all layers in one pool | `select` or `narrow` each out of the pool |
#[derive(Clone, Copy, Debug)]
pub struct KvCache<'a> {
    pub(crate) keys: View<'a>,
    pub(crate) values: View<'a>,
}

impl<'a> KvCache<'a> {
    /// A pool of pages. Both views have shape `[pages, page_size, kv_heads, head_dim]`.
    pub fn paged(keys: View<'a>, values: View<'a>) -> Result<Self> {
        let shape = keys.expect("keys", keys.dtype(), [ANY; 4])?;
        values.expect("values", keys.dtype(), shape)?;
        keys.expect_aligned_rows("keys", 1)?;
        values.expect_aligned_rows("values", 1)?;
        if shape[1] == 0 {
            return Err(Error::argument("keys", "has a page size of 0"));
        }
        Ok(Self { keys, values })
    }

    /// Tokens one after another, which is a pool with a page size of 1. Both views have shape
    /// `[tokens, kv_heads, head_dim]`.
    pub fn ragged(keys: View<'a>, values: View<'a>) -> Result<Self> {
        let shape @ [tokens, heads, dim] = keys.expect("keys", keys.dtype(), [ANY; 3])?;
        values.expect("values", keys.dtype(), shape)?;
        Self::paged(keys.reshape(&[tokens, 1, heads, dim])?, values.reshape(&[tokens, 1, heads, dim])?)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.keys.dtype()
    }

    /// The number of pages in the pool.
    pub fn pages(&self) -> usize {
        self.keys.shape()[0]
    }

    /// The number of tokens in a page.
    pub fn page_size(&self) -> usize {
        self.keys.shape()[1]
    }
}
