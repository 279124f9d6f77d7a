//! Digests of the source tree. The build script stamps them into the program, and `report` takes them again.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// The parts of the tree that a record can depend on, each a name and its paths.
pub const AREAS: &[(&str, &[&str])] = &[
    ("library", &["crates/wustite/src", "crates/wustite-kernels/src", "crates/wustite-simt/src"]),
    ("images", &["crates/wustite/images"]),
    ("method", &["crates/wustite-lab/src/commands", "crates/wustite-lab/src/harness"]),
    ("gates", &["crates/wustite-lab/src/families"]),
    ("faults", &["crates/wustite-lab/faults"]),
    ("peers", &["crates/wustite-lab/peers", "crates/wustite-lab/workloads.json"]),
    ("python", &["bindings/python/src", "bindings/python/python", "bindings/python/qualify.py"]),
    ("engine", &["crates/wustite-engine/src", "crates/wustite-cli/src", "tools/reference", "tools/shapes"]),
    ("serving", &["tools/serving"]),
    ("integrations", &["integrations"]),
    ("lockfile", &["Cargo.lock"]),
];

/// Anything else in those folders is documentation or a build's output.
const EXTENSIONS: [&str; 8] = ["rs", "py", "ptx", "z", "json", "toml", "lock", "txt"];

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.starts_with('.') || name == "target" {
        return Ok(());
    }
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| collect(entry?.path(), files));
    }
    if path.is_file() && path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known)) {
        files.push(path);
    }
    Ok(())
}

/// The digest of each area: that of a listing of its files' names and digests.
pub fn digests(root: &Path) -> io::Result<BTreeMap<String, String>> {
    let area = |&(name, paths): &(&str, &[&str])| {
        let (mut files, mut listing) = (Vec::new(), String::new());
        paths.iter().try_for_each(|path| collect(root.join(path), &mut files))?;
        files.sort();
        for file in files {
            let relative = file.strip_prefix(root).unwrap_or(&file).to_string_lossy().replace('\\', "/");
            listing += &format!("{}  {relative}\n", sha256(&std::fs::read(&file)?));
        }
        Ok((name.to_owned(), sha256(listing.as_bytes())))
    };
    AREAS.iter().map(area).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_no_record_measures_lies_outside_the_areas() -> io::Result<()> {
        const UNMEASURED: [&str; 8] = [
            "/tests/",
            "/examples/",
            "/bindings/c/",
            "/wustite-lab/build.rs",
            "/wustite-lab/src/evidence/",
            "/wustite-lab/src/lib.rs",
            "/wustite-lab/src/main.rs",
            "/wustite-lab/src/report/",
        ];
        let (root, mut files) = (Path::new("../.."), Vec::new());
        ["bindings", "crates", "tools"].iter().try_for_each(|folder| collect(root.join(folder), &mut files))?;
        assert!(files.iter().any(|file| file.ends_with("foreign.ptx")));
        files.retain(|file| {
            let name = file.to_string_lossy().replace('\\', "/");
            [".rs", ".py", ".ptx"].iter().any(|extension| name.ends_with(extension))
                && !UNMEASURED.iter().any(|part| name.contains(part))
                && !AREAS.iter().flat_map(|area| area.1).any(|path| file.starts_with(root.join(path)))
        });
        assert!(files.is_empty(), "a change in these would make no record stale: {files:?}");
        Ok(())
    }
}
