//! wustite

pub mod pager;
