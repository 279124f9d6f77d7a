//! A model on disk, in the layout that `transformers` saves.

mod config;
mod hub;
mod rope;
mod weights;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use config::ModelConfig;
pub use hub::Download;
pub(crate) use weights::WeightFiles;

use crate::model::PAGE_SIZE;
use crate::{Error, Limits, Options, Result, Sampling, Tokenizer};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A model's configuration, and where its weights and tokenizer are.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: ModelConfig,
    end_tokens: Vec<u32>,
    sampling: Sampling,
    pub(crate) random_seed: Option<u64>,
}

impl Checkpoint {
    /// Opens a folder, or fetches a hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`.
    ///
    /// Downloads go to the cache that `transformers` uses, and are reported to `progress`.
    pub fn find(model: &str, progress: impl FnMut(&Download<'_>)) -> Result<Self> {
        Self::open(locate(model, hub::Files::All, progress)?)
    }

    /// Opens a folder that holds `config.json`, or a config file in the model's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (folder, config) = match path.parent() {
            Some(folder) if path.is_file() => (folder, path.to_owned()),
            _ => (path, path.join(CONFIG)),
        };
        let config = ModelConfig::read(&config)?;
        let generation_path = folder.join(GENERATION_CONFIG);
        let generation: Generation = read_json_if_present(&generation_path)?.unwrap_or_default();
        let sampling = generation.sampling();
        sampling.check().map_err(|problem| Error::file(&generation_path, problem))?;
        let end_tokens = generation.eos_token_id.map_or_else(|| config.end_tokens.clone(), TokenIds::into_vec);
        Ok(Self { folder: folder.to_owned(), config, end_tokens, sampling, random_seed: None })
    }

    /// Takes only the config of a folder, file or hub id, and gives the model seeded random weights.
    pub fn random(model: &str, seed: u64) -> Result<Self> {
        Ok(Self { random_seed: Some(seed), ..Self::open(locate(model, hub::Files::Config, |_| {})?)? })
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The sampling that the model's authors recommend: greedy, unless the generation config says otherwise.
    pub fn default_sampling(&self) -> Sampling {
        self.sampling
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// What an engine with these options accepts at best, to check requests before the weights are loaded.
    pub fn limits(&self, options: &Options) -> Result<Limits> {
        options.check()?;
        Ok(Limits {
            vocabulary: self.config.vocabulary,
            context: self.config.context.min(options.max_context),
            cache_tokens: options.kv_cache_tokens.map_or(usize::MAX, |tokens| tokens.next_multiple_of(PAGE_SIZE)),
        })
    }

    /// Loads the tokenizer and the chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::open(&self.folder)
    }

    pub(crate) fn weight_files(&self) -> Result<WeightFiles> {
        WeightFiles::open(&self.folder)
    }
}

fn locate(model: &str, files: hub::Files, mut progress: impl FnMut(&Download<'_>)) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.exists() {
        Ok(path.to_owned())
    } else if hub::is_model_id(model) {
        hub::Hub::from_environment(model)?.fetch(files, &mut progress)
    } else {
        Err(Error::file(path, "no such folder, and not a hub id of the form OWNER/NAME"))
    }
}

#[derive(Debug, Default, Deserialize)]
struct Generation {
    eos_token_id: Option<TokenIds>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
}

impl Generation {
    fn sampling(&self) -> Sampling {
        if self.do_sample != Some(true) {
            return Sampling::greedy();
        }
        Sampling::greedy()
            .temperature(self.temperature.unwrap_or(1.0))
            .top_k(self.top_k.map_or(0, |k| k.clamp(0, u32::MAX.into()) as u32))
            .top_p(self.top_p.unwrap_or(1.0))
            .min_p(self.min_p.unwrap_or(0.0))
    }
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected an end token's id, or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TokenIds {
    fn into_vec(self) -> Vec<u32> {
        match self {
            Self::One(id) => vec![id],
            Self::Many(ids) => ids,
        }
    }
}

/// Reads a text file of at most 256 MiB: UTF-8, or UTF-16 with a byte-order mark. The mark is dropped.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::file(path, error))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::file(path, "larger than the limit of 256 MiB for a text file"));
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, odd) = bytes.as_chunks();
        let text = String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>());
        text.ok().filter(|_| odd.is_empty()).ok_or_else(|| Error::file(path, "damaged UTF-16 text"))
    };
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|error| {
            let line = 1 + rest[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            Error::file(path, format_args!("line {line} is not UTF-8; save the file as UTF-8"))
        }),
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| match error.is_data() {
        true => Error::file(path, error),
        false => Error::file(path, format_args!("not valid JSON: {error}")),
    })
}

pub(crate) fn read_json_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read_json(path)).transpose()
}
