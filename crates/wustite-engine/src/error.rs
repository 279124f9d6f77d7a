use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing or damaged, or describes something that the engine does not run.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A model could not be fetched from the hub.
    #[error("cannot fetch {model}: {problem}")]
    #[non_exhaustive]
    Hub {
        /// The hub id.
        model: String,
        /// What went wrong.
        problem: String,
    },
    /// One request was refused. The engine and its other requests are unharmed.
    #[error("{0}")]
    Request(String),
    /// The engine's options are out of range.
    #[error("{0}")]
    Options(String),
    /// The model and its cache do not fit on the device.
    #[error("too little memory on {device}: {what} would take {} MiB, and {} MiB are free", needed.div_ceil(1 << 20), free >> 20)]
    #[non_exhaustive]
    Memory {
        /// The device's name.
        device: String,
        /// What was to be allocated.
        what: &'static str,
        /// Its size in bytes.
        needed: usize,
        /// The bytes that are free.
        free: usize,
    },
    /// The pager refused a call from the scheduler.
    #[error(transparent)]
    Pager(#[from] wustite::pager::PagerError),
    /// The device or an operator failed.
    #[error(transparent)]
    Device(#[from] wustite::Error),
    /// An earlier step failed in a way that the engine cannot recover from.
    #[error("the engine stopped after a fatal error: {0}")]
    Stopped(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
