//! A step's metadata, and the rules for it. The host and the planning kernel both check with this code.

use wustite_simt::{Divisor, Global};

use crate::common::status::Code;

/// The most keys in one request.
pub const MAX_KEYS: u32 = 1 << 24;

/// The caller's arrays. Which of them are null tells the three forms apart.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub query_indptr: Global<i32>,
    /// Offsets into `page_ids`, or into the keys if ragged. Null for a block table.
    pub kv_indptr: Global<i32>,
    /// Of each last page, or of each whole request for a block table. Null if ragged.
    pub lengths: Global<i32>,
    /// Null if ragged.
    pub page_ids: Global<i32>,
    /// From one row of a block table to the next.
    pub table_stride: u64,
    /// The largest value in `kv_indptr`, or a block table's width.
    pub extent: u32,
    pub requests: u32,
    pub max_tokens: u32,
    pub pool_pages: u32,
    pub page_size: Divisor,
    pub unused: u32,
}

/// A request whose offsets and lengths are in range. Its page ids have yet to be checked.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub first_token: u32,
    pub queries: u32,
    pub keys: u32,
    /// Where its pages start in the plan's copy of the page ids, or its first key if ragged.
    pub first_page: u32,
}

impl Metadata {
    /// Reads and checks one request. A fault comes with the value that caused it.
    #[inline(always)]
    pub fn request(&self, index: u32, load: impl Fn(Global<i32>) -> i32) -> Result<Request, (Code, i32)> {
        let read = |array: Global<i32>, at: u32| if array.is_null() { 0 } else { load(array.offset(at)) };
        let tokens = [read(self.query_indptr, index), read(self.query_indptr, index + 1)];
        let offsets = [read(self.kv_indptr, index), read(self.kv_indptr, index + 1)];
        let length = read(self.lengths, index);
        let (first_token, queries) = range(tokens, self.max_tokens).map_err(|value| (Code::QueryIndptr, value))?;
        let (first, count) = range(offsets, self.extent).map_err(|value| (Code::KvIndptr, value))?;
        let page_size = self.page_size.get() as u64;
        let (first_page, keys) = if self.kv_indptr.is_null() {
            if length < 0 || length as u64 > self.extent as u64 * page_size {
                return Err((Code::KvLength, length));
            }
            (index * self.extent, length as u64)
        } else if self.lengths.is_null() {
            (first, count as u64)
        } else {
            if length < count.min(1) as i32 || length as u64 > page_size {
                return Err((Code::LastPageLength, length));
            }
            (first, if count == 0 { 0 } else { (count - 1) as u64 * page_size + length as u64 })
        };
        if keys > MAX_KEYS as u64 {
            return Err((Code::KvLength, keys.min(i32::MAX as u64) as i32));
        }
        Ok(Request { first_token, queries, keys: keys as u32, first_page })
    }

    /// Where the caller keeps a request's page ids, and how many it has.
    #[inline(always)]
    pub fn pages(&self, index: u32, request: &Request) -> (Global<i32>, u32) {
        let first = if self.kv_indptr.is_null() { index as u64 * self.table_stride } else { request.first_page as u64 };
        let count = self.page_size.quotient(request.keys + self.page_size.get() - 1);
        (self.page_ids.offset(first), if self.page_ids.is_null() { 0 } else { count })
    }
}

/// The start and length of a range within `0..=limit`, or the offset that is wrong.
#[inline(always)]
fn range([start, end]: [i32; 2], limit: u32) -> Result<(u32, u32), i32> {
    if start as u32 > limit {
        Err(start)
    } else if end < start || end as u32 > limit {
        Err(end)
    } else {
        Ok((start as u32, (end - start) as u32))
    }
}
