use std::collections::BTreeMap;

use super::*;
use crate::evidence::{Backend, Build, CommandResult, EngineFigures, Gpu, OURS};

fn sources(library: &str) -> BTreeMap<String, String> {
    [("library", library), ("engine", library)].map(|(area, digest)| (area.to_owned(), digest.to_owned())).into()
}

/// `peer` holds the faster peer's time in each order, and ours is 10.
fn row(suite: &str, name: &str, peer: [f64; 2]) -> SpeedRow {
    let backend = |times: [f64; 2]| Backend { orders: times.map(|us| vec![us, 1e3, us]), ..Backend::default() };
    let backends = [(OURS, [10.0; 2]), ("fast", peer), ("slow", [99.0; 2])];
    let backends = backends.map(|(name, times)| (name.to_owned(), backend(times))).into();
    let (bytes, read_tb_s, flops, product_tflop_s) = (8_000_000, 4.0, 4_000_000_000, 800.0);
    let (suite, name) = (suite.to_owned(), name.to_owned());
    SpeedRow { suite, name, bytes, flops, read_tb_s, product_tflop_s, backends, failures: BTreeMap::new() }
}

fn record(subject: &str) -> Record {
    Record {
        subject: subject.to_owned(),
        level: Level::Performance,
        date: "2026-01-02T03:04:05Z".to_owned(),
        build: Build { sources: sources("a"), ..Build::default() },
        measures: vec!["library".to_owned()],
        gpu: Some(Gpu { name: "NVIDIA Test Card".to_owned(), ..Gpu::default() }),
        tools: [("peer".to_owned(), "1".to_owned())].into(),
        contract: BTreeMap::new(),
        fixture: String::new(),
        method: String::new(),
        commands: Vec::new(),
        accepted: Vec::new(),
        excluded: Vec::new(),
        results: Results::Speed(vec![row(subject, "win", [20.0, 20.5]), row(subject, "loss", [9.0, 8.0])]),
    }
}

fn report_of(records: &[Record]) -> Result<Report> {
    let folder = tempfile::tempdir()?;
    records.iter().try_for_each(|record| record.save(folder.path()).map(drop))?;
    Report::new(load(folder.path())?)
}

#[track_caller]
fn assert_names<T>(result: Result<T>, cause: &str) {
    let message = format!("{:#}", result.err().expect("a refusal"));
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

#[test]
fn a_damaged_record_is_refused_with_its_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = record("decode").save(folder.path())?;
    assert!(path.ends_with("test-card-decode-performance-20260102T030405Z.json"));
    assert_names(record("decode").save(folder.path()), "exists");
    let text = std::fs::read_to_string(&path)?;
    for (damaged, cause) in [
        (text.replace("20.5", "30.5"), "edited"),
        (text.replacen('{', "{\"note\":1,", 1), "edited"),
        (text[..text.len() / 2].to_owned(), "cut off"),
        (String::new(), "cut off"),
        (text.replace("\"version\":2", "\"version\":3"), "newer"),
        ("{}".to_owned(), "not a record"),
    ] {
        std::fs::write(&path, damaged)?;
        assert_names(load(folder.path()), cause);
    }
    std::fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n")))?;
    assert_eq!(Record::load(&path)?, record("decode"));
    Ok(())
}

/// A folder holds every field that its version added. The files never change: a new version gets a folder of its own.
#[test]
fn released_formats_open_whole() -> Result<()> {
    let records = load(Path::new("tests/records/version-1"))?;
    for (path, record) in records.iter().chain(&load(Path::new("tests/records/version-2"))?) {
        let stored: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        assert_eq!(serde_json::to_value(record)?, stored["record"]);
    }
    let report = Report::new(records)?.json(&sources("a"));
    let gates = report["gates"].as_array().expect("a list").iter();
    let counts: Vec<_> = gates.map(|gate| json!([gate["level"], gate["passed"], gate["failed"]])).collect();
    assert_eq!(json!(counts), json!([["device", 1, 1], ["performance", 1, 0], ["host", 1, 0]]));
    assert_eq!(report["speed"][0]["speedup"], 2.0);
    Ok(())
}

#[test]
fn unlike_records_are_never_mixed() {
    type Change = fn(&mut Record);
    let changes: [(Change, &str); 4] = [
        (|record| record.contract = [("ulps".to_owned(), 3.0)].into(), "contract"),
        (|record| record.gpu.as_mut().unwrap().driver.push('x'), "driver"),
        (|record| record.tools = [("peer".to_owned(), "2".to_owned())].into(), "peers"),
        (
            |record| (record.subject, record.date) = ("decode".to_owned(), "2027".to_owned()),
            "20260102T030405Z.json is superseded",
        ),
    ];
    for (change, cause) in changes {
        let mut other = record("gemm");
        change(&mut other);
        let between = Record { tools: BTreeMap::new(), ..record("prefill") };
        assert_names(report_of(&[record("decode"), between, other.clone()]), cause);
        other.gpu.as_mut().unwrap().name.push('2');
        assert!(report_of(&[record("decode"), other]).is_ok(), "cards are shown apart");
    }
}

#[test]
fn a_suite_redone_after_a_rebuild_joins_the_others() -> Result<()> {
    let mut redone = Record { fixture: "more rows".to_owned(), method: "Anew.".to_owned(), ..record("prefill") };
    redone.build = Build { binary: "rebuilt".to_owned(), sources: sources("b"), ..Build::default() };
    redone.tools.insert("new peer".to_owned(), "7".to_owned());
    let mut records = [record("decode"), redone];
    for (record, digest) in records.iter_mut().zip(["a", "b"]) {
        record.tools.insert("extension".to_owned(), digest.repeat(64));
    }
    let report = report_of(&records)?;
    assert_eq!(report.json(&sources("b"))["gates"][0]["passed"], 4);
    let documents = report.documents(&sources("b"));
    let page = documents["docs/results.md"].clone() + &documents["docs/results/attention.md"];
    for line in [
        "| [decode](results/attention.md) | **1.26×** (0.80× to 2.00×), stale | 2.00× over 1 of 2 |",
        "| [prefill](results/attention.md) | **1.26×** (0.80× to 2.00×) | 2.00× over 1 of 2 |",
        "| NVIDIA Test Card | performance | 4 | 0 | 1 of 2 |",
        "These suites have no record: mixed, ",
        "### decode\n\nThis record is stale.",
        "### prefill\n\n| Row",
        "**Method of prefill.** Anew.\n\nVersions: new peer 7, peer 1.",
    ] {
        assert!(page.contains(line), "{page}");
    }
    Ok(())
}

#[test]
fn a_model_suite_shows_throughput_and_start() -> Result<()> {
    let backend = |us: f64, tokens_per_second, start_seconds| Backend {
        orders: [vec![us], vec![us]],
        engine: Some(EngineFigures { tokens_per_second, start_seconds, distinct_experts: None }),
        ..Backend::default()
    };
    let backends = [(OURS.to_owned(), backend(4e3, 240.0, 1.5)), ("vllm".to_owned(), backend(5e3, 200.0, 90.0))];
    let results =
        Results::Speed(vec![SpeedRow { name: "m-b1".to_owned(), backends: backends.into(), ..SpeedRow::default() }]);
    let report = report_of(&[record("decode"), Record { results, ..record("model-m") }])?;
    let documents = report.documents(&sources("a"));
    let page = &documents["docs/results/models.md"];
    assert!(page.contains("| m-b1 | 1.25× | vllm | 4.00 / 5.00 | 1.20× | 240 / 200 | 1.50 / 90.0 |"), "{page}");
    assert!(documents["docs/results/attention.md"].contains("ceilings: 4.00 TB/s"));
    assert!(documents["docs/speed.svg"].contains(">m-b1</text>"));
    assert_eq!(report.json(&sources("a"))["speed"][2]["throughput"], 1.2);
    Ok(())
}

#[test]
fn json_gives_speedups_ranks_and_staleness() -> Result<()> {
    let folding = CommandResult {
        checks: [("a".to_owned(), true), ("b".to_owned(), false)].into(),
        figures: json!({"captured": 35}).as_object().cloned().unwrap(),
        ..CommandResult::default()
    };
    let folding = Record { level: Level::Graph, results: Results::Command(folding), ..record("folding") };
    let report = report_of(&[record("decode"), folding])?;
    let mut now = sources("a");
    now.insert("engine".to_owned(), "changed, but not measured".to_owned());
    let (json, gpu) = (report.json(&now), "NVIDIA Test Card");
    let speed = |name, speedup, ranked| json!({"suite": "decode", "name": name, "gpu": gpu, "speedup": speedup, "ranked": ranked, "current": true});
    assert_eq!(json["speed"], json!([speed("win", 2.0, true), speed("loss", 0.8, false)]));
    assert_eq!(json["gates"][0], json!({"level": "graph", "gpu": gpu, "passed": 1, "failed": 1, "current": true}));
    assert_eq!(json["graphs"], json!({"captured": 35, "gpu": gpu, "current": true}));
    assert_eq!(report.json(&sources("b"))["speed"][0]["current"], false);
    assert!(report.summary(&sources("b")).contains("stale: changes in library"));
    Ok(())
}

#[test]
fn the_docs_show_losses() -> Result<()> {
    let documents = report_of(&[record("decode")])?.documents(&sources("a"));
    let (page, chart) = (&documents["docs/results/attention.md"], &documents["docs/speed.svg"]);
    assert!(page.contains("| loss | 0.80× (unranked) | fast | 10.0 / 8.00 | 50% |"), "{page}");
    assert!(chart.contains("fill=\"#cf222e\">least 0.80×"), "{chart}");
    Ok(())
}

#[test]
fn a_second_card_shares_each_suites_line() -> Result<()> {
    let gpu = Some(Gpu { name: "Another Card".to_owned(), ..Gpu::default() });
    let other = Record { gpu, results: Results::Speed(vec![row("gemm", "loss", [5.0; 2])]), ..record("gemm") };
    let documents = report_of(&[record("decode"), record("gemm"), other])?.documents(&sources("a"));
    let (page, chart) = (&documents["docs/results.md"], &documents["docs/speed.svg"]);
    for line in [
        "| Suite | NVIDIA Test Card | Its ranked rows alone | Another Card | Its ranked rows alone |\n",
        "| [decode](results/attention.md) | **1.26×** (0.80× to 2.00×) | 2.00× over 1 of 2 |  |  |\n",
        "| 2.00× over 1 of 2 | **0.50×** (0.50× to 0.50×) | 0.50× over 1 of 1 |\n",
    ] {
        assert!(page.contains(line), "{page}");
    }
    assert_eq!(page.matches("[gemm]").count(), 1);
    assert_eq!(chart.matches(">gemm</text>").count(), 1);
    assert!(chart.contains("<circle cx=\"660.0\""), "a ring at the axis's left end: {chart}");
    Ok(())
}

#[test]
fn the_docs_give_the_range_of_the_ceilings() -> Result<()> {
    let results = Results::Speed(vec![SpeedRow { read_tb_s: 4.5, ..row("gemm", "win", [20.0; 2]) }]);
    let documents = report_of(&[record("fp8"), Record { results, ..record("gemm") }])?.documents(&sources("a"));
    let page = &documents["docs/results/products.md"];
    assert!(page.contains("4.00 to 4.50 TB/s, summing 2 GiB, and 800 TFLOP/s"), "{page}");
    Ok(())
}

#[test]
fn every_suite_is_on_one_page() -> Result<()> {
    let suites = subjects::suites();
    let documents = report_of(&suites.iter().map(|suite| record(suite)).collect::<Vec<_>>())?.documents(&sources("a"));
    for suite in suites {
        let pages: Vec<_> = documents.iter().filter(|page| page.1.contains(&format!("### {suite}\n"))).collect();
        let [(path, _)] = pages[..] else { panic!("{suite} is on {} pages", pages.len()) };
        assert!(documents["docs/results.md"].contains(&format!("[{suite}]({})", &path["docs/".len()..])));
    }
    Ok(())
}
