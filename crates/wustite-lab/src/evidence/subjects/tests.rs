//! Edits a copy of the real tree, and sees which records go stale.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use super::*;
use crate::evidence::sources;

const ATTENTION: [&str; 4] = ["decode", "prefill", "mixed", "short"];

/// Calls `visit` with each file at or under `path`.
fn walk(path: &Path, visit: &mut impl FnMut(&Path) -> Result<()>) -> Result<()> {
    if path.is_file() {
        visit(path)?;
    } else if path.is_dir() && !path.ends_with("target") {
        path.read_dir()?.try_for_each(|entry| walk(&entry?.path(), visit))?;
    }
    Ok(())
}

struct Tree {
    root: TempDir,
    before: BTreeMap<String, String>,
}

impl Tree {
    fn copy() -> Result<Self> {
        let (from, root) = (Path::new("../.."), tempfile::tempdir()?);
        for path in sources::paths() {
            walk(&from.join(path), &mut |file| {
                let copy = root.path().join(file.strip_prefix(from)?);
                fs::create_dir_all(copy.with_file_name(""))?;
                Ok(fs::copy(file, copy).map(drop)?)
            })?;
        }
        Ok(Self { before: sources::digests(root.path())?, root })
    }

    fn append(&self, path: &str, text: &str) -> Result<()> {
        let path = self.root.path().join(path);
        assert!(path.exists(), "there is no {path:?}");
        walk(&path, &mut |file| Ok(fs::write(file, fs::read_to_string(file)? + text)?))
    }

    /// Changes one field of every set, in the manifests whose names start with `prefix`.
    fn rebuild(&self, prefix: &str, field: &str) -> Result<()> {
        walk(&self.root.path().join("crates/wustite/images"), &mut |file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(prefix) && name.ends_with(".json") {
                let mut manifest: BTreeMap<String, Value> = serde_json::from_slice(&fs::read(file)?)?;
                manifest.values_mut().filter(|set| set.is_object()).for_each(|set| set[field] = "changed".into());
                fs::write(file, serde_json::to_string(&manifest)?)?;
            }
            Ok(())
        })
    }

    /// The subjects whose records are stale, among those of `qualify` and of the other programs in the docs.
    fn stale(&self) -> Result<Vec<String>> {
        let now = sources::digests(self.root.path())?;
        let others = [(Level::Host, "cpu-reference"), (Level::Engine, "candle"), (Level::Engine, "mistralrs")];
        let others = others.map(|(level, subject)| (level, subject.to_owned()));
        let is_stale = |(level, subject): &(Level, String)| {
            measures(*level, subject, &self.before).iter().any(|area| self.before.get(area) != now.get(area))
        };
        Ok(crate::commands::qualify::parts().into_iter().chain(others).filter(is_stale).map(|part| part.1).collect())
    }
}

#[test]
fn comments_in_kernels_stale_no_record() -> Result<()> {
    let tree = Tree::copy()?;
    tree.append("crates/wustite-kernels/src", "// A remark.\n/* Another. */\n")?;
    tree.rebuild("", "sources_sha256")?;
    assert_eq!(tree.stale()?, [""; 0]);
    assert_eq!(sources::digests(tree.root.path())?, tree.before);
    Ok(())
}

#[test]
fn a_change_to_sampling_stales_no_attention_record() -> Result<()> {
    let tree = Tree::copy()?;
    for path in ["wustite/src", "wustite-kernels/src", "wustite-lab/src/families"] {
        tree.append(&format!("crates/{path}/sampling"), "fn added() {}\n")?;
    }
    tree.append("bindings/python/src/sampling.rs", "fn added() {}\n")?;
    tree.append("crates/wustite/src/lib.rs", "pub use sampling::added;\n")?;
    tree.append("crates/wustite-lab/peers/sampling.py", "added = 1\n")?;
    tree.rebuild("sampling", "image_sha256")?;
    let stale = tree.stale()?;
    for subject in ATTENTION.iter().chain(&["attention-range", "transformers", "candle", "mistralrs", "gemm"]) {
        assert!(!stale.contains(&(*subject).to_owned()), "{subject} is stale");
    }
    for subject in ["sampling", "step", "gates", "memcheck", "logits", "load", "model-qwen3-8b"] {
        assert!(stale.contains(&subject.to_owned()), "{subject} is current");
    }
    Ok(())
}

#[test]
fn the_engines_checks_depend_on_neither_the_bindings_nor_the_plug_in() -> Result<()> {
    let tree = Tree::copy()?;
    tree.append("integrations/vllm/wustite_vllm/ledger.py", "added = 1\n")?;
    tree.append("bindings/python/python/wustite/torch.py", "added = 1\n")?;
    tree.append("bindings/python/src/sampling.rs", "fn added() {}\n")?;
    let is_stale = |subject: &str| Ok::<_, anyhow::Error>(tree.stale()?.contains(&subject.to_owned()));
    assert!(is_stale(PLUGIN)? && !is_stale("logits")? && !is_stale("greedy")?);

    tree.append("tools/reference/logits.py", "added = 1\n")?;
    assert!(is_stale("logits")? && is_stale("greedy")?);
    Ok(())
}

#[test]
fn a_suite_goes_stale_with_whatever_it_ran() -> Result<()> {
    let stales_attention = |tree: Tree| -> Result<bool> {
        let stale = tree.stale()?;
        Ok(ATTENTION.iter().all(|&suite| stale.contains(&suite.to_owned())))
    };
    for path in [
        "crates/wustite/src/attention/mod.rs",
        "crates/wustite/src/runtime/mod.rs",
        "crates/wustite-kernels/src/attention/params.rs",
        "crates/wustite-lab/peers/timing.py",
    ] {
        let tree = Tree::copy()?;
        tree.append(path, "changed\n")?;
        assert!(stales_attention(tree)?, "{path}");
    }
    for images in ["attention", "runtime"] {
        let tree = Tree::copy()?;
        tree.rebuild(images, "image_sha256")?;
        assert!(stales_attention(tree)?, "{images}");
    }
    Ok(())
}

#[test]
fn a_private_kernel_module_counts_only_through_its_image() -> Result<()> {
    let tree = Tree::copy()?;
    tree.append("crates/wustite-kernels/src/attention/warpgroups/consumer.rs", "fn unused() {}\n")?;
    assert_eq!(tree.stale()?, [""; 0]);
    Ok(())
}

#[test]
fn a_record_keeps_only_the_images_that_it_launched() -> Result<()> {
    let areas = sources::digests(Path::new("../.."))?;
    let images = |launched: &[&str]| -> Result<Vec<String>> {
        let mut measures = measures(Level::Performance, "step", &areas);
        keep_launched(&mut measures, &launched.iter().map(|&name| name.to_owned()).collect(), &areas)?;
        assert!(measures.contains(&"images".to_owned()), "every launch may use the runtime's");
        Ok(measures.into_iter().filter(|area| area.starts_with("images/")).collect())
    };
    let seen = images(&["plan_attention", "a kernel of PyTorch"])?;
    assert!(seen.len() == 1 && seen[0].starts_with("images/attention"), "{seen:?}");
    assert!(images(&["a kernel of PyTorch"])?.iter().any(|area| area.starts_with("images/gemm")));
    Ok(())
}

#[test]
fn every_topic_of_a_suite_exists() -> Result<()> {
    let areas = sources::digests(Path::new("../.."))?;
    for topic in OPERATOR_SUITES.iter().flat_map(|suite| suite.1) {
        assert!(["library", "peers"].iter().any(|kind| areas.contains_key(&format!("{kind}/{topic}"))), "{topic}");
    }
    Ok(())
}
