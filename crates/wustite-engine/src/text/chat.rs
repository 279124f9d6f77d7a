use std::collections::BTreeMap;
use std::path::Path;

use minijinja::{Environment, ErrorKind, Value, context};
use serde_json::Value as Json;

use super::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use crate::checkpoint::read_json_if_present;
use crate::{Error, Result, read_text};

/// A template comes with a download, so the instructions that it may run are limited.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// A turn by `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub(super) struct ChatTemplate {
    /// A template that does not compile spoils only chat, so its error waits until then.
    environment: Result<Environment<'static>, minijinja::Error>,
}

impl ChatTemplate {
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let config: BTreeMap<String, Json> = read_json_if_present(&folder.join(TOKENIZER_CONFIG))?.unwrap_or_default();
        let own_file = folder.join(CHAT_TEMPLATE);
        let source = match config.get("chat_template") {
            _ if own_file.exists() => Some(read_text(&own_file)?.replace("\r\n", "\n")),
            Some(Json::Array(named)) => {
                let default = named.iter().find(|entry| entry["name"] == "default");
                default.and_then(|entry| entry["template"].as_str()).map(str::to_owned)
            }
            single => single.and_then(Json::as_str).map(str::to_owned),
        };
        Ok(source.map(|source| Self { environment: compile(source, &config) }))
    }

    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let refuse = |error: &minijinja::Error| Error::Request(format!("the model's chat template failed: {error}"));
        let template = self.environment.as_ref().map_err(refuse)?.get_template("chat");
        let variables = context! { messages, add_generation_prompt => true, tools => (), documents => () };
        template.and_then(|template| template.render(variables)).map_err(|error| refuse(&error))
    }
}

/// Sets up Jinja as `transformers` does.
fn compile(source: String, config: &BTreeMap<String, Json>) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    for (name, token) in config.iter().filter(|(name, _)| name.ends_with("_token")) {
        if let Some(text) = token.as_str().or(token["content"].as_str()) {
            environment.add_global(name.clone(), text);
        }
    }
    environment.add_template_owned("chat", source)?;
    Ok(environment)
}
