//! One family built for one set, and its place in the family's manifest.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::compile::{Compiler, Set};
use crate::ptx::Module;
use crate::ptxas::{self, Report};
use crate::tools::{PTXAS_VERSION, RUSTC_VERSION, sha256};
use crate::workspace::Workspace;

pub struct Image {
    family: String,
    set: Set,
    /// The cubin or the PTX text.
    bytes: Vec<u8>,
    ptx_version: String,
    source_digest: String,
    report: Report,
    cubin_path: PathBuf,
}

impl Image {
    pub fn build(compiler: &Compiler, workspace: &Workspace, family: &str, set: Set) -> Result<Self> {
        let source_digest = workspace.source_digest(family)?;
        let mut module = Module::prepare(&compiler.ptx(family, set)?)
            .with_context(|| format!("family `{family}`, {} set", set.name()))?;
        let ptx_path = workspace.build_dir(set).join(format!("{family}.ptx"));
        let cubin_path = ptx_path.with_extension("cubin");
        let report = ptxas::assemble(&mut module, set.architecture(), &ptx_path, &cubin_path)?;
        let bytes = fs::read(if set == Set::Hopper { &cubin_path } else { &ptx_path })?;
        let family = family.to_owned();
        Ok(Self { family, set, bytes, ptx_version: module.version, source_digest, report, cubin_path })
    }

    pub fn cubin_path(&self) -> &Path {
        &self.cubin_path
    }

    pub fn ensure_clean(&self) -> Result<()> {
        let faults = &self.report.faults;
        ensure!(faults.is_empty(), "family `{}` is unfit to ship:\n  {}", self.family, faults.join("\n  "));
        Ok(())
    }

    pub fn write(&self, workspace: &Workspace) -> Result<()> {
        fs::create_dir_all(workspace.images())?;
        // An unchanged image keeps its time stamp, so that the library is not rebuilt.
        if committed_image(workspace, &self.family, self.set).as_ref() != Some(&self.bytes) {
            let compressed = miniz_oxide::deflate::compress_to_vec_zlib(&self.bytes, 9);
            fs::write(image_path(workspace, &self.family, self.set), compressed)?;
        }
        let mut manifest = committed_manifest(workspace, &self.family);
        manifest[self.set.name()] = self.record();
        Ok(fs::write(manifest_path(workspace, &self.family), format!("{manifest:#}\n"))?)
    }

    pub fn matches_committed(&self, workspace: &Workspace) -> bool {
        committed_image(workspace, &self.family, self.set).as_ref() == Some(&self.bytes)
            && committed_manifest(workspace, &self.family)[self.set.name()] == self.record()
    }

    fn record(&self) -> Value {
        json!({
            "architecture": self.set.architecture(),
            "image_sha256": sha256(&self.bytes),
            "ptx_version": self.ptx_version,
            "ptxas": PTXAS_VERSION,
            "registers": self.report.registers,
            "rustc": RUSTC_VERSION,
            "sources_sha256": self.source_digest,
        })
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kibibytes = self.bytes.len().div_ceil(1024);
        writeln!(f, "{} ({}, PTX {}): {kibibytes} KiB", self.family, self.set.name(), self.ptx_version)?;
        self.report.registers.iter().try_for_each(|(entry, count)| writeln!(f, "  {count:3} registers  {entry}"))
    }
}

fn image_path(workspace: &Workspace, family: &str, set: Set) -> PathBuf {
    workspace.images().join(format!("{family}.{}.z", set.name()))
}

fn manifest_path(workspace: &Workspace, family: &str) -> PathBuf {
    workspace.images().join(format!("{family}.json"))
}

fn committed_image(workspace: &Workspace, family: &str, set: Set) -> Option<Vec<u8>> {
    miniz_oxide::inflate::decompress_to_vec_zlib(&fs::read(image_path(workspace, family, set)).ok()?).ok()
}

/// A manifest that is missing, or broken by a merge, counts as empty.
fn committed_manifest(workspace: &Workspace, family: &str) -> Value {
    let bytes = fs::read(manifest_path(workspace, family)).unwrap_or_default();
    Value::Object(serde_json::from_slice(&bytes).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn manifests_match_the_sources_and_the_images() {
        let workspace = Workspace::locate();
        let families = workspace.families().unwrap();
        for family in &families {
            for set in Set::ALL {
                let record = &committed_manifest(&workspace, family)[set.name()];
                let advice = format!("run `cargo xtask kernels {family}`");
                assert_eq!(record["sources_sha256"], workspace.source_digest(family).unwrap(), "{advice}");
                let image = committed_image(&workspace, family, set).expect(&advice);
                assert_eq!(record["image_sha256"], sha256(&image), "{advice}");
            }
        }
        let files = fs::read_dir(workspace.images()).unwrap().count();
        assert_eq!(files, families.len() * (Set::ALL.len() + 1), "an image belongs to no family");
    }
}
