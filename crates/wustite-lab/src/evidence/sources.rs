//! Digests of the source tree. The build script stamps them into the program, and `report` takes them again.
//!
//! The tree is divided into *areas*. A file's folder gives the kind of its area, such as `library`. If the file is named
//! for one *topic*, which is a family of gates or a section of the workloads, its area is `library/attention` or the
//! like. Any other file is shared by all topics, and its area is the bare kind.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

const KERNELS: &str = "crates/wustite-kernels/src";
const IMAGES: &str = "crates/wustite/images";
const FAMILIES: &str = "crates/wustite-lab/src/families";
const WORKLOADS: &str = "crates/wustite-lab/workloads.json";

/// Each kind of area, and its paths. A file goes by the longest path that holds it.
const KINDS: &[(&str, &[&str])] = &[
    ("library", &["crates/wustite/src", KERNELS, "crates/wustite-simt/src/entry.rs"]),
    ("emulator", &["crates/wustite-simt/src"]),
    ("method", &["crates/wustite-lab/src/commands", "crates/wustite-lab/src/harness"]),
    ("gates", &[FAMILIES]),
    ("faults", &["crates/wustite-lab/faults"]),
    ("peers", &["crates/wustite-lab/peers"]),
    ("python", &["bindings/python/src", "bindings/python/python"]),
    ("pytorch", &["bindings/python/python/wustite/torch.py"]),
    ("transformers", &["bindings/python/python/wustite/transformers.py", "bindings/python/qualify.py"]),
    ("engine", &["crates/wustite/src/pager", "crates/wustite-engine/src", "crates/wustite-cli/src", "tools/shapes"]),
    ("server", &["crates/wustite-server/src", "tools/serving"]),
    ("reference", &["tools/reference"]),
    ("integrations", &["integrations"]),
    ("lockfile", &["Cargo.lock"]),
];

/// What no result depends on: lists of exports, and code whose choices are written into the record itself.
const UNMEASURED: &[&str] = &[
    "bindings/python/python/wustite/__init__.py",
    "bindings/python/src/lib.rs",
    "crates/wustite-kernels/src/lib.rs",
    "crates/wustite-lab/src/commands/qualify/gates.rs",
    "crates/wustite-lab/src/commands/qualify/mod.rs",
    "crates/wustite-lab/src/commands/qualify/programs.rs",
    "crates/wustite-lab/src/commands/qualify/speed.rs",
    "crates/wustite-lab/src/commands/report.rs",
    "crates/wustite/src/lib.rs",
];

/// Anything else in those folders is documentation or a build's output.
const EXTENSIONS: [&str; 7] = ["rs", "py", "ptx", "json", "toml", "lock", "txt"];

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Every file or folder that the digests depend on.
pub fn paths() -> impl Iterator<Item = &'static str> {
    KINDS.iter().flat_map(|kind| kind.1).copied().chain([IMAGES, WORKLOADS])
}

/// Whether `name` is `topic`, or has it as its first words.
pub fn is_named_for(name: &str, topic: &str) -> bool {
    name.strip_prefix(topic).is_some_and(|rest| rest.is_empty() || rest.starts_with(['-', '_', '.', '/']))
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn collect(path: PathBuf, files: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    let name = stem(&path);
    if name.starts_with('.') || name == "target" || name == "tests" || name.ends_with("_tests") {
        return Ok(());
    }
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| collect(entry?.path(), files));
    }
    if path.is_file() && path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known)) {
        files.insert(path);
    }
    Ok(())
}

/// Appends the tokens to `code`, without the doc comments, which are attributes by now.
fn spell(tokens: TokenStream, code: &mut String) {
    for token in tokens {
        match token {
            TokenTree::Group(group) => {
                let is_doc = matches!(group.stream().into_iter().next(), Some(TokenTree::Ident(word)) if word == "doc");
                if let Some(before) = code.strip_suffix("# ").or(code.strip_suffix("# ! ")).filter(|_| is_doc) {
                    code.truncate(before.len());
                } else {
                    *code += &format!("<{:?} ", group.delimiter());
                    spell(group.stream(), code);
                    *code += &format!("{:?}> ", group.delimiter());
                }
            }
            TokenTree::Punct(mark) if mark.spacing() == Spacing::Joint && mark.as_char() != '#' => {
                code.push(mark.as_char());
            }
            other => *code += &format!("{other} "),
        }
    }
}

/// That of a Rust file leaves out its comments and layout.
fn digest(file: &Path) -> io::Result<String> {
    if file.extension().is_none_or(|extension| extension != "rs") {
        return Ok(sha256(&fs::read(file)?));
    }
    let tokens = fs::read_to_string(file)?.parse();
    let mut code = String::new();
    spell(tokens.map_err(|_| io::Error::other(format!("{} is not Rust", file.display())))?, &mut code);
    Ok(sha256(code.as_bytes()))
}

/// Whether the host can name something in this module of the kernel crate, such as a layout or a table of kernels.
/// The other modules act only through the images.
fn is_exported(file: &Path) -> bool {
    let module = stem(file);
    let Ok(parent) = fs::read_to_string(file.with_file_name("mod.rs")) else { return true };
    let exports = parent.lines().filter(|line| line.starts_with("pub mod ") || line.starts_with("pub use "));
    module == "mod" || exports.flat_map(|line| line.split([' ', ':', ';', '{'])).any(|word| word == module)
}

fn json_object(text: &str) -> io::Result<BTreeMap<String, &RawValue>> {
    Ok(serde_json::from_str(text)?)
}

/// The files of each area, by name, with their digests.
#[derive(Default)]
struct Listings {
    topics: BTreeSet<String>,
    areas: BTreeMap<String, String>,
}

impl Listings {
    fn add(&mut self, area: String, name: &str, digest: &str) {
        *self.areas.entry(area).or_default() += &format!("{digest}  {name}\n");
    }

    fn topic_of(&self, name: &str) -> Option<&String> {
        self.topics.iter().rfind(|topic| is_named_for(name, topic))
    }

    /// Each section is an area, and a topic.
    fn add_workloads(&mut self, root: &Path) -> io::Result<()> {
        for (section, value) in json_object(&fs::read_to_string(root.join(WORKLOADS))?)? {
            self.add(format!("workloads/{section}"), WORKLOADS, &sha256(value.get().as_bytes()));
            self.topics.insert(section);
        }
        Ok(())
    }

    /// Each manifest is an area. Only its images' own digests count: the rest changes with comments.
    fn add_images(&mut self, root: &Path) -> io::Result<()> {
        let mut files = BTreeSet::new();
        collect(root.join(IMAGES), &mut files)?;
        for file in files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "json")) {
            let (name, text) = (stem(file), fs::read_to_string(file)?);
            let area = self.topic_of(&name).map_or("images".to_owned(), |_| format!("images/{name}"));
            for (set, image) in json_object(&text)? {
                if let Some(digest) = json_object(image.get()).ok().and_then(|mut image| image.remove("image_sha256")) {
                    self.add(area.clone(), &format!("{name}.{set}"), digest.get());
                }
            }
        }
        Ok(())
    }

    fn add_code(&mut self, root: &Path) -> io::Result<()> {
        let places = || KINDS.iter().flat_map(|&(kind, paths)| paths.iter().map(move |&path| (kind, path)));
        let mut files = BTreeSet::new();
        places().try_for_each(|(_, path)| collect(root.join(path), &mut files))?;
        for file in files {
            let name = file.strip_prefix(root).unwrap_or(&file).to_string_lossy().replace('\\', "/");
            let place = places().filter(|(_, path)| Path::new(&name).starts_with(path)).max_by_key(|at| at.1.len());
            let Some((kind, path)) = place.filter(|_| !UNMEASURED.contains(&name.as_str())) else { continue };
            let kind = if path == KERNELS && !is_exported(&file) { "emulator" } else { kind };
            let topic = self.topic_of(name[path.len()..].trim_start_matches('/'));
            self.add(topic.map_or(kind.to_owned(), |topic| format!("{kind}/{topic}")), &name, &digest(&file)?);
        }
        Ok(())
    }
}

/// The digest of each area.
pub fn digests(root: &Path) -> io::Result<BTreeMap<String, String>> {
    let mut listings = Listings::default();
    for entry in root.join(FAMILIES).read_dir()? {
        listings.topics.insert(stem(&entry?.path()));
    }
    listings.topics.retain(|topic| topic != "mod" && topic != "runtime");
    listings.add_workloads(root)?;
    listings.add_images(root)?;
    listings.add_code(root)?;
    Ok(listings.areas.into_iter().map(|(area, listing)| (area, sha256(listing.as_bytes()))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_no_record_measures_lies_outside_the_areas() -> io::Result<()> {
        const OUTSIDE: [&str; 8] = [
            "/examples/",
            "/bindings/c/",
            "/tools/text/",
            "/wustite-lab/build.rs",
            "/wustite-lab/src/evidence/",
            "/wustite-lab/src/lib.rs",
            "/wustite-lab/src/main.rs",
            "/wustite-lab/src/report/",
        ];
        let (root, mut files) = (Path::new("../.."), BTreeSet::new());
        ["bindings", "crates", "tools"].iter().try_for_each(|folder| collect(root.join(folder), &mut files))?;
        assert!(files.iter().any(|file| file.ends_with("foreign.ptx")));
        files.retain(|file| {
            let name = file.to_string_lossy().replace('\\', "/");
            [".rs", ".py", ".ptx"].iter().any(|extension| name.ends_with(extension))
                && !OUTSIDE.iter().any(|part| name.contains(part))
                && !paths().any(|path| file.starts_with(root.join(path)))
        });
        assert!(files.is_empty(), "a change in these would make no record stale: {files:?}");
        Ok(())
    }

    #[test]
    fn comments_and_layout_are_no_part_of_the_code() {
        let code = |text: &str| {
            let mut code = String::new();
            spell(text.parse().unwrap(), &mut code);
            code
        };
        let plain = code("#[inline] fn f(a: u8) { g(a, \"// x\") }");
        assert_eq!(plain, code("//! A.\n/// B.\n#[inline]\nfn f(a: u8) { // C.\n g(a, /* D. */ \"// x\")\n}"));
        for other in ["#[cold] fn f(a: u8) { g(a, \"// x\") }", "#[inline] fn f(a: u8) { g(a, \"// y\") }"] {
            assert_ne!(plain, code(other));
        }
        assert_ne!(code("a && b"), code("a & &b"));
        assert_ne!(code("(a + b) * c"), code("(a + b * c)"));
    }
}
