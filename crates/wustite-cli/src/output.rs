use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A file for results. A bad path fails before the work starts, and old contents stay until there are new ones.
pub struct OutputFile(Option<PathBuf>);

impl OutputFile {
    /// With no path, writing does nothing.
    pub fn check(path: Option<&Path>) -> Result<Self> {
        if let Some(path) = path {
            let is_new = path.symlink_metadata().is_err();
            File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
            if is_new {
                std::fs::remove_file(path).with_context(|| cannot_write(path))?;
            }
        }
        Ok(Self(path.map(Path::to_owned)))
    }

    pub fn write(self, contents: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
        let Some(path) = self.0 else { return Ok(()) };
        let written =
            File::create(&path).map(BufWriter::new).and_then(|mut file| contents(&mut file).and(file.flush()));
        written.with_context(|| cannot_write(&path))
    }

    pub fn write_json(self, value: &impl serde::Serialize) -> Result<()> {
        self.write(|file| {
            serde_json::to_writer(&mut *file, value)?;
            writeln!(file)
        })
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
