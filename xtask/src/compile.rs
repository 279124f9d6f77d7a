//! Runs rustc's `nvptx64-nvidia-cuda` target over the kernels crate.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::ptx::Module;
use crate::tools::{self, RUSTC_VERSION};
use crate::workspace::Workspace;

const TARGET: &str = "nvptx64-nvidia-cuda";

const CODEGEN_FLAGS: [&str; 9] = [
    // Each of these four passes would copy a barrier into both sides of a divergent branch.
    "-Zmir-enable-passes=-JumpThreading",
    "-Cllvm-args=-jump-threading-threshold=0",
    "-Cllvm-args=-simplifycfg-max-small-block-size=0",
    "-Cllvm-args=-disable-early-taildup",
    // Kernels may make no call, and a closure cannot be marked `#[inline(always)]` everywhere.
    "-Cllvm-args=-inline-threshold=1000000",
    "-Cllvm-args=-inline-cold-callsite-threshold=1000000",
    // A loop left rolled puts the register array that it indexes in local memory.
    "-Cllvm-args=-unroll-threshold=4000",
    "-Cllvm-args=-unroll-allow-partial=false",
    "-Cllvm-args=-unroll-runtime=false",
];

/// The GPUs that an image is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Set {
    /// A cubin for `sm_90a`.
    Hopper,
    /// PTX for `sm_80` and later.
    Portable,
}

impl Set {
    pub const ALL: [Self; 2] = [Self::Hopper, Self::Portable];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hopper => "hopper",
            Self::Portable => "portable",
        }
    }

    pub fn architecture(self) -> &'static str {
        match self {
            Self::Hopper => "sm_90a",
            Self::Portable => "sm_80",
        }
    }

    /// LLVM then picks the first PTX version that knows the architecture.
    fn target_flag(self) -> String {
        format!("-Ctarget-cpu={}", self.architecture())
    }
}

/// The pinned Rust toolchain.
struct Toolchain {
    /// Whether rustup must be asked for it, because the default toolchain is another.
    by_name: bool,
}

impl Toolchain {
    fn find() -> Result<Self> {
        let version = |toolchain: &Self| tools::output(toolchain.command("rustc").arg("--version"));
        for toolchain in [Self { by_name: false }, Self { by_name: true }] {
            if version(&toolchain).is_ok_and(|text| text.split(' ').nth(1) == Some(RUSTC_VERSION)) {
                return Ok(toolchain);
            }
        }
        bail!(
            "kernel images are reproducible only with rustc {RUSTC_VERSION}, and this is {}; \
             run `rustup toolchain install {RUSTC_VERSION} --component clippy`",
            version(&Self { by_name: false })?.trim()
        )
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        if self.by_name {
            command.arg(format!("+{RUSTC_VERSION}")).env("RUSTUP_AUTO_INSTALL", "0");
        }
        command
    }

    /// A cargo command for the device whose result does not depend on the caller's settings.
    fn cargo(&self, subcommand: &str, target_dir: &Path, rustflags: &[&str]) -> Command {
        let mut cargo = self.command("cargo");
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("CARGO_PROFILE_") || name == "RUSTC") {
                cargo.env_remove(name);
            }
        }
        cargo.args([subcommand, "--quiet", "--release", "--target", TARGET, "--target-dir"]).arg(target_dir);
        let profile = [("OPT_LEVEL", "3"), ("PANIC", "abort"), ("CODEGEN_UNITS", "1"), ("LTO", "off"), ("DEBUG", "0")];
        cargo.envs(profile.map(|(key, value)| (format!("CARGO_PROFILE_RELEASE_{key}"), value)));
        cargo.env("CARGO_INCREMENTAL", "0").env("RUSTC_BOOTSTRAP", "1");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"));
        cargo
    }

    /// A sysroot with `core` for the device, built once for every checkout and both sets: kernels use only what
    /// inlines, and that is compiled with the kernel's own flags.
    fn device_sysroot(&self) -> Result<PathBuf> {
        tools::cached(&format!("sysroot-{RUSTC_VERSION}"), |sysroot| {
            let host_sysroot = tools::output(self.command("rustc").args(["--print", "sysroot"]))?;
            let library = tools::rust_library(Path::new(host_sysroot.trim()))?;
            eprintln!("building `core` for {TARGET}");
            let seed = sysroot.join("seed");
            fs::create_dir_all(seed.join("src"))?;
            fs::write(seed.join("Cargo.toml"), "[package]\nname = \"seed\"\nedition = \"2024\"\n[workspace]\n")?;
            fs::write(seed.join("src/lib.rs"), "#![no_std]\n")?;
            let mut cargo = self.cargo("build", &seed.join("target"), &[&Set::Portable.target_flag()]);
            cargo.arg("-Zbuild-std=core").env("__CARGO_TESTS_ONLY_SRC_ROOT", library).current_dir(&seed);
            tools::output(&mut cargo)?;

            let libraries = sysroot.join("lib/rustlib").join(TARGET).join("lib");
            fs::create_dir_all(&libraries)?;
            for entry in fs::read_dir(seed.join("target").join(TARGET).join("release/deps"))? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.starts_with("lib") && !name.starts_with("libseed") {
                    fs::rename(entry.path(), libraries.join(name))?;
                }
            }
            Ok(fs::remove_dir_all(seed)?)
        })
    }
}

/// Compiles and lints one family at a time.
pub struct Compiler<'a> {
    workspace: &'a Workspace,
    toolchain: Toolchain,
    sysroot_flag: String,
}

impl<'a> Compiler<'a> {
    pub fn new(workspace: &'a Workspace) -> Result<Self> {
        let toolchain = Toolchain::find()?;
        let sysroot_flag = format!("--sysroot={}", toolchain.device_sysroot()?.display());
        Ok(Self { workspace, toolchain, sysroot_flag })
    }

    /// The PTX of each of a family's images.
    pub fn modules(&self, family: &str, set: Set) -> Result<Vec<Module>> {
        let path = self.workspace.build_dir(family, set).join(TARGET).join(format!("{family}.s"));
        let status = self.cargo("rustc", family, set).arg(format!("--emit=asm={}", path.display())).status()?;
        ensure!(status.success(), "family `{family}` does not compile for the {} set", set.name());
        let ptx = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()))?;
        Module::split(&ptx).with_context(|| format!("family `{family}`, {} set", set.name()))
    }

    pub fn clippy(&self, family: &str, set: Set) -> Result<()> {
        let status = self.cargo("clippy", family, set).arg("-Dwarnings").status()?;
        ensure!(status.success(), "clippy rejects family `{family}` in the {} set", set.name());
        Ok(())
    }

    fn cargo(&self, subcommand: &str, family: &str, set: Set) -> Command {
        let target_flag = set.target_flag();
        let rustflags = [&CODEGEN_FLAGS[..], &[&target_flag, &self.sysroot_flag]].concat();
        let mut cargo = self.toolchain.cargo(subcommand, &self.workspace.build_dir(family, set), &rustflags);
        cargo.current_dir(&self.workspace.root).args(["--package", "wustite-kernels", "--lib"]);
        cargo.arg("--no-default-features");
        if set == Set::Hopper {
            cargo.args(["--features", "hopper"]);
        }
        cargo.args(["--", "--cfg", &format!("wustite_family=\"{family}\"")]);
        cargo
    }
}
