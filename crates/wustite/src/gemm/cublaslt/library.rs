//! Finds and loads cuBLASLt, which does not come with the driver.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::{Error, Result};

/// Names the library's file, in place of the search.
const PATH_VARIABLE: &str = "WUSTITE_CUBLASLT";

/// The copy of cuBLASLt that this process uses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CublasLtInfo {
    /// Its file, or only its name if the system's loader found it.
    pub path: PathBuf,
    /// Such as `13.1.0`.
    pub version: String,
}

/// Loads cuBLASLt on first use. The error says how to get it.
///
/// `WUSTITE_CUBLASLT` may name the file. Otherwise the search covers the system's library path, the CUDA toolkit,
/// and Python environments that have the `nvidia-cublas` package.
pub fn cublaslt() -> Result<CublasLtInfo> {
    Api::get().map(|api| api.info.clone())
}

pub(super) type Object = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Algorithm([u64; 8]);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Heuristic {
    pub algorithm: Algorithm,
    pub workspace_bytes: usize,
    state_and_waves: [c_int; 6],
}

pub(super) type Destroy = unsafe extern "C" fn(Object) -> c_int;
pub(super) type SetAttribute = unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> c_int;

macro_rules! api {
    ($($field:ident = $symbol:literal: $type:ty,)*) => {
        /// The functions that we call. CUDA 12 and 13 declare them alike.
        pub(super) struct Api {
            pub info: CublasLtInfo,
            $(pub $field: $type,)*
            _library: libloading::Library,
        }

        impl Api {
            fn open(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the file is cuBLASLt, by its name or on the user's word, and the types are its header's.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    let number = library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?();
                    let version = format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
                    let info = CublasLtInfo { path: path.to_owned(), version };
                    Ok(Self { info, $($field: *library.get($symbol)?,)* _library: library })
                }
            }
        }
    };
}

api! {
    status_name = "cublasLtGetStatusName": unsafe extern "C" fn(c_int) -> *const c_char,
    create = "cublasLtCreate": unsafe extern "C" fn(*mut Object) -> c_int,
    destroy = "cublasLtDestroy": Destroy,
    create_operation = "cublasLtMatmulDescCreate": unsafe extern "C" fn(*mut Object, c_int, c_int) -> c_int,
    set_operation = "cublasLtMatmulDescSetAttribute": SetAttribute,
    destroy_operation = "cublasLtMatmulDescDestroy": Destroy,
    create_layout = "cublasLtMatrixLayoutCreate": unsafe extern "C" fn(*mut Object, c_int, u64, u64, i64) -> c_int,
    destroy_layout = "cublasLtMatrixLayoutDestroy": Destroy,
    create_preference = "cublasLtMatmulPreferenceCreate": unsafe extern "C" fn(*mut Object) -> c_int,
    set_preference = "cublasLtMatmulPreferenceSetAttribute": SetAttribute,
    destroy_preference = "cublasLtMatmulPreferenceDestroy": Destroy,
    heuristic = "cublasLtMatmulAlgoGetHeuristic": unsafe extern "C" fn(
        Object, Object, Object, Object, Object, Object, Object, c_int, *mut Heuristic, *mut c_int
    ) -> c_int,
    check_algorithm = "cublasLtMatmulAlgoCheck": unsafe extern "C" fn(
        Object, Object, Object, Object, Object, Object, *const Algorithm, *mut Heuristic
    ) -> c_int,
    matmul = "cublasLtMatmul": unsafe extern "C" fn(
        Object, Object, *const f32, u64, Object, u64, Object, *const f32, u64, Object, u64, Object,
        *const Algorithm, u64, usize, usize
    ) -> c_int,
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        API.get_or_init(|| Self::find(&variable, crate::runtime::driver_version().ok())).as_ref().map_err(Error::clone)
    }

    fn find(variable: &Variables<'_>, driver_version: Option<u32>) -> Result<Self> {
        if let Some(path) = variable(PATH_VARIABLE) {
            return Self::open(&path).map_err(|error| {
                let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                Error::Unsupported(format!("{PATH_VARIABLE} is {}, which is not cuBLASLt: {cause}", path.display()))
            });
        }
        // A driver runs no library from a later major version.
        let (majors, package): (&[u32], _) = match driver_version {
            Some(..13000) => (&[12], "nvidia-cublas-cu12"),
            _ => (&[13, 12], "nvidia-cublas"),
        };
        let directories = directories(variable);
        let files = majors.iter().flat_map(|major| {
            let name =
                if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") };
            let found = directories.iter().map(|directory| directory.join(&name)).filter(|file| file.is_file());
            [PathBuf::from(&name)].into_iter().chain(found).collect::<Vec<_>>()
        });
        files.into_iter().find_map(|file| Self::open(&file).ok()).ok_or_else(|| {
            Error::Unsupported(format!(
                "cuBLASLt was not found; get it with `pip install {package}` or from the CUDA toolkit, \
                 or set {PATH_VARIABLE} to its file"
            ))
        })
    }

    pub fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library gives a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.status_name)(status)) }.to_string_lossy().into_owned();
        Err(Error::Driver { call, cause })
    }
}

type Variables<'a> = dyn Fn(&str) -> Option<PathBuf> + 'a;

/// Where the toolkit and Python's packages put the library, the active environment first.
fn directories(variable: &Variables<'_>) -> Vec<PathBuf> {
    let list = |name| variable(name).map(|paths| env::split_paths(&paths).collect::<Vec<_>>()).unwrap_or_default();
    let children = |parent: PathBuf| {
        let mut paths: Vec<_> = parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths
    };
    let mut prefixes: Vec<_> = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].map(variable).into();
    prefixes.extend(list("PATH").iter().map(|bin| bin.parent().map(Path::to_owned)));
    if let Some(home) = variable("HOME") {
        prefixes.push(Some(home.join(".local")));
        prefixes.extend(children(home.join(".pyenv/versions")).into_iter().map(Some));
    }
    prefixes.push(Some("/usr/local/cuda".into()));

    let wheels = |site: PathBuf| ["nvidia/cu13/lib", "nvidia/cublas/lib"].map(|path| site.join(path));
    let mut directories: Vec<_> = list("PYTHONPATH").into_iter().flat_map(wheels).collect();
    for prefix in prefixes.into_iter().flatten() {
        directories.extend([prefix.join("lib64"), prefix.join("lib")]);
        let is_python =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"));
        for python in children(prefix.join("lib")).into_iter().filter(is_python) {
            directories
                .extend(["site-packages", "dist-packages"].into_iter().flat_map(|site| wheels(python.join(site))));
        }
    }
    // A relative entry would load code from wherever the program happens to run.
    directories.retain(|directory| directory.is_absolute());
    directories
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_covers_a_python_environment_and_no_relative_path() {
        let root = env::temp_dir().join(format!("wustite-venv-{}", std::process::id()));
        std::fs::create_dir_all(root.join("lib/python3.12")).unwrap();
        let found = directories(&|name| match name {
            "VIRTUAL_ENV" => Some(root.clone()),
            "PYTHONPATH" | "PATH" => Some("here/bin".into()),
            _ => None,
        });
        std::fs::remove_dir_all(&root).unwrap();
        assert!(found.contains(&root.join("lib/python3.12/site-packages/nvidia/cu13/lib")));
        assert!(found.iter().all(|directory| directory.is_absolute()));
    }

    #[test]
    fn a_named_file_that_does_not_load_is_an_error_and_ends_the_search() {
        let error = Api::find(&|name| (name == PATH_VARIABLE).then(|| "/no/such/file.so".into()), None).err().unwrap();
        assert!(error.to_string().contains("WUSTITE_CUBLASLT is /no/such/file.so"), "{error}");
    }
}
