//! Downloads, from a stand-in hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use crate::fixture::Model;
use crate::{fails, succeeds, wustite};

/// Serves `some/model`, breaks off the first download of its second shard, and reports each path and range start.
fn start_hub(model: &Model) -> (String, Receiver<(String, usize)>) {
    let (folder, listener) = (model.save(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (endpoint, (log, requests)) = (format!("http://{}", listener.local_addr().unwrap()), channel());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines: Vec<String> =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
            let path = lines[0].split(' ').nth(1).unwrap();
            let range =
                lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
            let body = match path.strip_prefix("/some/model/resolve/abc123/") {
                Some(name) => fs::read(folder.path().join(name)).ok(),
                None => (path == "/api/models/some/model/revision/main").then(|| br#"{"sha": "abc123"}"#.into()),
            };
            let status = body.as_ref().map_or(404, |_| if range.is_some() { 206 } else { 200 });
            let body = &body.unwrap_or_default()[range.unwrap_or(0)..];
            let sent = if path.ends_with("model-1.safetensors") && range.is_none() { 1000 } else { body.len() };
            let _ = log.send((path.to_owned(), range.unwrap_or(0)));
            write!(client, "HTTP/1.1 {status} .\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len())
                .unwrap();
            client.write_all(&body[..sent]).unwrap();
        }
    });
    (endpoint, requests)
}

fn generate(home: &Path, endpoint: &str, model: &str) -> Command {
    let mut command = wustite(home, &format!("generate --device cpu --chat --prompt a --max-tokens 5 --model {model}"));
    command.env_clear().env("HF_HOME", home).env("HF_ENDPOINT", endpoint);
    command
}

#[test]
fn a_download_resumes_and_then_needs_no_network() {
    let (model, home) = (Model { shards: 2, ..Model::new("llama") }, tempfile::tempdir().unwrap());
    let (endpoint, requests) = start_hub(&model);
    let command = |model: &str| generate(home.path(), &endpoint, model);
    fails(command("some/model").env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE");
    assert_eq!(requests.try_iter().count(), 0);
    fails(&mut command("other/model"), "no such model");
    fails(&mut command("some/model"), "model-1.safetensors broke off");

    requests.try_iter().for_each(drop);
    let expected = succeeds(&mut command(model.save().path().to_str().unwrap())).0;
    assert_eq!(succeeds(&mut command("some/model")).0, expected);
    assert_eq!(succeeds(&mut command("some/model")).0, expected);
    assert_eq!(
        requests.try_iter().collect::<Vec<_>>(),
        [("/some/model/resolve/abc123/model-1.safetensors".into(), 999)]
    );
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let (endpoint, requests) = start_hub(&Model::new("gpt2"));
    fails(&mut generate(tempfile::tempdir().unwrap().path(), &endpoint, "some/model"), "gpt2 is not supported");
    assert!(requests.try_iter().all(|(path, _)| !path.contains("safetensors")));
}
