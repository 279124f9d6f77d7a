//! Where things are in the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::compile::Set;
use crate::tools::sha256;

const KERNELS: &str = "crates/wustite-kernels/src";

pub struct Workspace {
    pub root: PathBuf,
}

impl Workspace {
    pub fn locate() -> Self {
        // Cargo sets this at run time too, which stays right when checkouts share a target directory.
        let xtask = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
        let mut root = PathBuf::from(xtask);
        root.pop();
        Self { root }
    }

    pub fn images(&self) -> PathBuf {
        self.root.join("crates/wustite/images")
    }

    pub fn build_dir(&self, set: Set) -> PathBuf {
        self.root.join("target/kernels").join(set.name())
    }

    /// Every directory of the kernels crate but `common`.
    pub fn families(&self) -> Result<Vec<String>> {
        let mut families = Vec::new();
        for entry in fs::read_dir(self.root.join(KERNELS)).context("reading the kernels crate")? {
            let entry = entry?;
            if entry.path().is_dir() && entry.file_name() != "common" {
                families.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        families.sort();
        Ok(families)
    }

    /// The named families, or all of them when there is no name.
    pub fn select_families(&self, names: &[String]) -> Result<Vec<String>> {
        let families = self.families()?;
        for name in names {
            ensure!(families.contains(name), "no kernel family `{name}`; there are: {}", families.join(", "));
        }
        Ok(if names.is_empty() { families } else { names.to_vec() })
    }

    /// A digest of the names and contents of a family's files and of `common`.
    ///
    /// It leaves out `wustite-simt`, where a new primitive changes no image. `kernels --check` covers that crate.
    pub fn source_digest(&self, family: &str) -> Result<String> {
        let mut files = Vec::new();
        for directory in [format!("{KERNELS}/common"), format!("{KERNELS}/{family}")] {
            self.list_rust_files(&directory, &mut files)?;
        }
        files.sort();
        let mut listing = String::new();
        for file in files {
            let text = fs::read_to_string(self.root.join(&file)).with_context(|| format!("reading {file}"))?;
            listing += &format!("{} {file}\n", sha256(text.replace("\r\n", "\n").as_bytes()));
        }
        Ok(sha256(listing.as_bytes()))
    }

    fn list_rust_files(&self, path: &str, files: &mut Vec<String>) -> Result<()> {
        let full = self.root.join(path);
        if full.is_dir() {
            for entry in fs::read_dir(full)? {
                self.list_rust_files(&format!("{path}/{}", entry?.file_name().to_string_lossy()), files)?;
            }
        } else if Path::new(path).extension().is_some_and(|extension| extension == "rs") {
            files.push(path.to_owned());
        }
        Ok(())
    }
}
