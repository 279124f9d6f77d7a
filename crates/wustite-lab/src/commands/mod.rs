//! The program's commands.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub mod attention_range;
pub mod bench;
pub mod folding;
pub mod gates;
pub mod qualify;
pub mod record;
pub mod report;

/// Whether `name` holds one of the filters. With none, everything matches.
fn matches(filters: &[String], name: &str) -> bool {
    filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    std::fs::write(path, serde_json::to_string(value)? + "\n")
        .with_context(|| format!("cannot write {}", path.display()))
}
