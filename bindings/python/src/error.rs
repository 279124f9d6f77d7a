//! Wustite's errors as Python exceptions.

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyValueError};
use pyo3::import_exception;
use pyo3::prelude::*;
use wustite::Error;
use wustite::pager::PagerError;

import_exception!(wustite._errors, DeviceError);
import_exception!(wustite._errors, MetadataError);

/// Lets `?` take errors of both kinds.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

/// `problem` continues a sentence that starts with the argument's name.
pub fn invalid(argument: &str, problem: impl std::fmt::Display) -> Failure {
    Failure(PyValueError::new_err(format!("`{argument}` {problem}")))
}

/// For a planner's error. The Rust API sets capacities by position, and Python has a `max_` keyword for each.
pub fn with_keywords(names: &'static [(&str, &str)]) -> impl Fn(Error) -> Error {
    move |mut error| {
        if let Error::InvalidArgument { argument, .. } = &mut error {
            *argument = names.iter().find(|(rust, _)| rust == argument).map_or(*argument, |&(_, python)| python);
        }
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::InvalidArgument { .. } | Error::WorkspaceTooSmall { .. } => PyValueError::new_err(message),
            Error::Unsupported(_) => PyNotImplementedError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            Error::Rejected(found) => {
                MetadataError::new_err((message, format!("{:?}", found.kind), found.index, found.value))
            }
            _ => DeviceError::new_err(message),
        })
    }
}

impl From<PagerError> for Failure {
    fn from(error: PagerError) -> Self {
        Self(match error {
            PagerError::OutOfPages { .. } => PyMemoryError::new_err(error.to_string()),
            _ => PyValueError::new_err(error.to_string()),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl Failure {
    /// For an argument that has another name in Python than in Rust.
    pub fn renaming(self, py: Python<'_>, rust: &str, python: &str) -> Self {
        if !self.0.get_type(py).is(py.get_type::<PyValueError>()) {
            return self;
        }
        Self(PyValueError::new_err(self.0.value(py).to_string().replace(&format!("`{rust}`"), &format!("`{python}`"))))
    }
}
