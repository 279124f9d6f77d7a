/// Why the pager refused a request. A refused request changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PagerError {
    /// The pool is empty, or its slots cannot be numbered with an `i32`.
    #[error("a pool of {pages} pages of {page_size} tokens must hold between 1 and 2147483647 tokens")]
    PoolSize {
        /// The pages asked for.
        pages: usize,
        /// The tokens in a page.
        page_size: usize,
    },
    /// Too few pages are free. Evict or preempt, then ask again.
    #[error("the KV pool is full: {needed} pages are needed and {free} are free")]
    OutOfPages {
        /// The pages that the request would take.
        needed: usize,
        /// The pages that nobody holds.
        free: usize,
    },
    /// The sequence was released, or belongs to another pager.
    #[error("the sequence was released, or belongs to another pager")]
    UnknownSequence,
    /// The page is free or outside the pool, so it holds nothing to share.
    #[error("page {0} is not in use")]
    PageNotInUse(i32),
    /// The page was released more often than it was retained.
    #[error("page {0} is not retained")]
    PageNotRetained(i32),
    /// The positions reach past the end of the sequence.
    #[error("{tokens} tokens were named in a sequence of {length}")]
    BeyondSequence {
        /// The end of the positions asked for.
        tokens: usize,
        /// The tokens in the sequence.
        length: usize,
    },
    /// The page's reference count is at `i32::MAX`.
    #[error("page {0} has too many holders")]
    TooManyHolders(i32),
}
