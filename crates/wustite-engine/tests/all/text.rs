use std::fs;

use wustite_engine::{Checkpoint, Message, Tokenizer};

use crate::fixture::{END, Model};

fn tokenizer_with(files: &[(&str, &str)]) -> Tokenizer {
    let folder = Model::new("llama").save();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    Checkpoint::open(folder.path()).unwrap().tokenizer().unwrap()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn message_text_is_not_evaluated() {
    let ids = tokenizer_with(&[]).encode_chat(&[Message::new("user", "{{ 6 * 7 }}")]).unwrap();
    assert_eq!(ids, [bytes("[USER] {{ 6 * 7 }}"), vec![END], bytes("[AI]")].concat());
}

#[test]
fn a_template_file_wins_and_may_have_a_mark_and_crlf() {
    let tokenizer = tokenizer_with(&[(
        "chat_template.jinja",
        "\u{feff}{% if true %}\r\nQ\r\n{% endif %}{{ messages[0].content }}",
    )]);
    assert_eq!(tokenizer.encode_chat(&[Message::new("user", "x")]).unwrap(), bytes("Q\nx"));
}

#[test]
fn a_bad_template_spoils_only_chat() {
    for (file, text, cause) in [
        ("tokenizer_config.json", "{}", "no chat template"),
        ("chat_template.jinja", "{% if %}", "syntax error"),
        ("chat_template.jinja", "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ] {
        let tokenizer = tokenizer_with(&[(file, text)]);
        assert_eq!(tokenizer.encode("a").unwrap(), bytes("a"));
        let error = tokenizer.encode_chat(&[Message::new("user", "a")]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn characters_come_out_whole() {
    let tokenizer = tokenizer_with(&[]);
    // The last four bytes of one prompt start inside a character.
    for prompt in ["hello", "日本語", "é"] {
        let mut detokenizer = tokenizer.detokenizer(&bytes(prompt));
        let pieces: Vec<String> = bytes("aé🦀").into_iter().map(|id| detokenizer.push(id).unwrap()).collect();
        assert_eq!(pieces, ["a", "", "é", "", "", "", "🦀"]);
        assert_eq!(detokenizer.push(END).unwrap(), "");
        assert_eq!(detokenizer.push(0xc3).unwrap(), "");
        assert_eq!(detokenizer.finish().unwrap(), "\u{fffd}");
        assert_eq!(detokenizer.finish().unwrap(), "");
    }
}
