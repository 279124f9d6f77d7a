//! Stamps the program with the source that it was built from, so that it can write records on another machine.
//!
//! A stamp goes out of date with every commit. So only release builds get one, and those with `WUSTITE_STAMP` set.

#[path = "src/evidence/sources.rs"]
mod sources;

use std::env;
use std::path::Path;
use std::process::Command;

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed=WUSTITE_STAMP");
    let variable = |name| env::var(name).unwrap_or_default();
    if variable("PROFILE") != "release" && variable("WUSTITE_STAMP").is_empty() {
        return Ok(());
    }
    let root = Path::new("../..");
    let paths = sources::AREAS.iter().flat_map(|area| area.1).map(|path| root.join(path));
    let git_log = output("git", &["rev-parse", "--git-path", "logs/HEAD"]).map(Into::into);
    for path in paths.chain(git_log).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let changes = output("git", &["status", "--porcelain", "--", ":/", ":(top,exclude)evidence"]);
    let facts = [
        ("COMMIT", output("git", &["rev-parse", "HEAD"]).unwrap_or_default()),
        ("CLEAN", changes.is_some_and(|changes| changes.is_empty()).to_string()),
        ("TOOLCHAIN", output(&variable("RUSTC"), &["--version"]).unwrap_or_default()),
        ("PROFILE", format!("{}, opt-level {}", variable("PROFILE"), variable("OPT_LEVEL"))),
        ("SOURCES", format!("{:?}", sources::digests(root)?)),
    ];
    facts.iter().for_each(|(name, value)| println!("cargo::rustc-env=WUSTITE_STAMP_{name}={value}"));
    Ok(())
}
