//! Data in several files, in folders and on the hub. Files that `pyarrow` and `datasets` write are in `tests/pytorch/data_forms.py`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use flate2::write::GzEncoder;
use parquet::arrow::ArrowWriter;
use serde_json::{Value, json};

use crate::language::chat_workspace;
use crate::methods::lines;
use crate::program::{PROGRAM, Scratch, assert_failed, json_lines, number, succeeded};

const JOB: &str = "finetune --model llama --device cpu --lora 1 --steps 2 --validation 1 --out run --overwrite --json";

fn rows(range: std::ops::Range<usize>) -> Vec<Value> {
    range
        .map(|number| json!({ "prompt": format!("{number}é"), "completion": format!("{}", number * number) }))
        .collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

fn parquet(rows: &[Value], names: [&str; 2]) -> Vec<u8> {
    let column = |field: &str| Arc::new(StringArray::from_iter(rows.iter().map(|row| row[field].as_str()))) as ArrayRef;
    let batch = RecordBatch::try_from_iter(names.into_iter().zip(["prompt", "completion"].map(column))).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn losses(printed: &str) -> [f64; 2] {
    ["loss", "validation_loss"].map(|key| number(&json_lines(printed)[0], key))
}

fn losses_on(folder: &Scratch, data: &str) -> [f64; 2] {
    losses(&folder.run(&format!("{JOB} --data {data}")))
}

#[test]
fn each_form_gives_the_loss_of_its_twin() {
    let folder = chat_workspace();
    folder.write("twin.jsonl", lines(rows(0..9)));
    let right = losses_on(&folder, "twin.jsonl");
    folder.write("all.json.gz", gzip(&format!("{:#}", json!(rows(0..9)))));
    folder.write("shards/a.jsonl.gz", [gzip(&lines(rows(0..1))), gzip(&lines(rows(1..3)))].concat());
    folder.write("shards/b.PARQUET", parquet(&rows(3..7), ["prompt", "completion"]));
    folder.write("shards/c.csv.gz", gzip("Completion;Prompt\r\n49;7é\r\n64;8é\r\n"));
    for (name, text) in [("README.md", "# Squares"), ("d.jsonl", "\n"), (".a.jsonl", "?"), ("test.jsonl", "?")] {
        folder.write(&format!("shards/{name}"), text);
    }
    folder.write("named.parquet", parquet(&rows(0..9), ["The Question", "Answer"]));
    folder.write("shards/run/checkpoint.safetensors", "");
    folder.write("shards/run/metrics.csv", "epoch\n1\n");
    folder.write("joined.jsonl", format!("{}{{\"prompt\": null}}\n\u{feff}{}", lines(rows(0..4)), lines(rows(4..9))));
    for data in
        ["joined.jsonl", "all.json.gz", "shards", "shards:train", "shards/a.jsonl.gz shards/b.* --data shards/c.csv.gz"]
    {
        assert_eq!(losses_on(&folder, data), right, "{data}");
    }
    let columns = "prompt=The Question,completion=Answer";
    folder.fails(&format!("{JOB} --data named.parquet"), &["named.parquet: row 1", &format!("--columns '{columns}'")]);
    let mut renamed = folder.command(PROGRAM, &format!("{JOB} --data named.parquet"));
    assert_eq!(losses(&succeeded(renamed.args(["--columns", columns]).output().unwrap())), right);
    let apart = format!("{} --data named.parquet", JOB.replace("--validation 1", "--validation twin.jsonl"));
    succeeded(folder.command(PROGRAM, &apart).args(["--columns", columns]).output().unwrap());
    folder.fails(&format!("{JOB} --data twin.jsonl --columns system=rules"), &["names \"rules\"", "only \"prompt\""]);

    let texts = [
        "one\ntwo",
        "a longer text, which has to be split into more than one example of its own",
        "{\"a\": 1}\nis JSON",
    ];
    folder.write("texts.jsonl", lines(texts.map(|text| json!({ "text": text }))));
    for (name, text) in ["a.md", "b/test.txt", "c.txt"].iter().zip(texts) {
        folder.write(&format!("documents/{name}"), text.replace('\n', "\r\n"));
    }
    assert_eq!(losses_on(&folder, "documents --context 16"), losses_on(&folder, "texts.jsonl --context 16"));
}

#[test]
fn a_table_trains_alike_from_any_of_them() {
    let folder = Scratch::new();
    let row = |number: usize| json!({ "size": number as f64 / 8.0, "kind": (["a", "b", "c"][number % 3]), "big": number % 7 > 3 });
    let csv = |range: std::ops::Range<usize>| {
        let line = |row: Value| format!("{},{},{}\n", row["size"], row["kind"].as_str().unwrap(), row["big"]);
        format!("size,kind,big\n{}", range.map(|number| line(row(number * 37 % 61))).collect::<String>())
    };
    folder.write("all.csv", csv(0..60));
    folder.write("all.jsonl", lines((0..60).map(|number| row(number * 37 % 61))));
    folder.write("parts/1.csv.gz", gzip(&csv(0..25)));
    folder.write("parts/2.csv", csv(25..60).replace(',', "\t"));
    let train = |data: &str| format!("train --device cpu --target big --epochs 1 --data {data} --out run --overwrite");
    let loss = |data: &str| number(&folder.json(&train(data))[0], "loss");
    assert_eq!([loss("all.jsonl"), loss("parts"), loss("parts/1.csv.gz parts/2.csv")], [loss("all.csv"); 3]);
    let predict = |data: &str| {
        folder.json(&format!("predict --device cpu --checkpoint run {data}")).remove(0)["probabilities"].clone()
    };
    assert_eq!([predict("all.jsonl"), predict("parts")], [predict("all.csv"), predict("all.csv")]);
    folder.write("parts/3.csv", "size,big\n1,true\n");
    folder.fails(&train("parts"), &["3.csv: its columns are"]);
    folder.write("parts/3.csv", "size;kind;big\n1,125;a;true\n");
    folder.fails(&train("parts"), &["3.csv", "another decimal mark"]);
}

#[test]
fn a_split_is_fetched_from_the_hub_and_then_cached() {
    let folder = chat_workspace();
    folder.write("twin.jsonl", lines(rows(0..9)));
    let names = ["prompt", "completion"];
    let files = [
        ("README.md", b"# Squares".to_vec()),
        ("main/test-00000-of-00001.parquet", parquet(&rows(9..11), names)),
        ("main/train-00000-of-00002.parquet", parquet(&rows(0..4), names)),
        ("main/train-00001-of-00002.parquet", parquet(&rows(4..9), names)),
        ("other/train-00000-of-00001.parquet", Vec::new()),
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let commit = "c".repeat(40);
        let listing = json!({ "sha": commit, "siblings": Vec::from_iter(files.iter().map(|(name, _)| json!({ "rfilename": name }))) });
        for mut stream in listener.incoming().flatten() {
            let request = Vec::from_iter(
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let path = request[0].split(' ').nth(1).unwrap();
            let file =
                files.iter().find(|(name, _)| path == format!("/datasets/owner/squares/resolve/{commit}/{name}"));
            let (status, body) = match file {
                Some((_, bytes)) => (200, bytes.clone()),
                None if path == "/api/datasets/owner/squares/revision/main" => (200, listing.to_string().into_bytes()),
                None => (404, Vec::new()),
            };
            let head = format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        }
    });
    let run = |data: &str, offline: &str| {
        let mut command = folder.command(PROGRAM, &format!("{JOB} --data {data}"));
        command.env("HF_ENDPOINT", &address).env("NO_PROXY", "127.0.0.1").env("HF_HUB_CACHE", folder.path("cache"));
        command.env("HF_HUB_OFFLINE", offline).output().unwrap()
    };
    for offline in ["0", "1"] {
        assert_eq!(losses(&succeeded(run("owner/squares:main", offline))), losses_on(&folder, "twin.jsonl"));
    }
    let snapshot = folder.path(format!("cache/datasets--owner--squares/snapshots/{}/main", "c".repeat(40)));
    assert_eq!(std::fs::read_dir(snapshot).unwrap().count(), 2);
    succeeded(run("owner/squares:main/test", "0"));
    assert_failed(&run("owner/squares", "0"), &["as in :main/train"]);
    assert_failed(&run("owner/squares:main/dev", "0"), &["no split \"dev\", only \"test\", \"train\""]);
    assert_failed(&run("owner/cubes", "0"), &["owner/cubes: there is no such folder", "404"]);
    assert_failed(&run("owner/cubes.jsonl", "0"), &["owner/cubes.jsonl", "os error"]);
}

#[test]
fn a_large_set_is_tokenised_as_it_is_used() {
    let folder = chat_workspace();
    let padded = |mut row: Value| {
        row["notes"] = json!("x".repeat(1 << 16));
        row
    };
    folder.write("small.jsonl", lines(rows(0..1100)));
    folder.write("large.jsonl", lines(rows(0..1100).into_iter().map(padded)));
    assert!(folder.notes(&format!("{JOB} --data large.jsonl")).contains("tokenised as they are used"));
    for (large, small) in losses_on(&folder, "large.jsonl").into_iter().zip(losses_on(&folder, "small.jsonl")) {
        assert!((large - small).abs() < 1e-5);
    }
    folder.write("large.txt", "some words é ".repeat(5 << 20));
    let job =
        "finetune --model llama --device cpu --lora 1 --data large.txt --context 32 --validation 2 --schedule constant";
    folder.run(&format!("{job} --steps 2 --out whole"));
    folder.run(&format!("{job} --steps 1 --out parts"));
    folder.run(&format!("{job} --steps 2 --out parts --resume"));
    assert!(folder.bytes("whole/checkpoint.safetensors") == folder.bytes("parts/checkpoint.safetensors"));
}

#[test]
fn a_damaged_file_is_an_error_that_names_it() {
    let folder = chat_workspace();
    let whole = parquet(&rows(0..9), ["prompt", "completion"]);
    let packed = gzip(&lines(rows(0..900)));
    for (name, bytes, cause) in [
        ("a.parquet", &whole[..whole.len() - 9], "damaged"),
        ("b.parquet", &whole[2..], "does not start as a Parquet file does"),
        ("c.jsonl.gz", &packed[..packed.len() / 2], "cut short"),
        ("d.jsonl.gz", &gzip(&format!("{{\"text\": \"{}", "a".repeat(129 << 20))), "past the limit of 128 MiB"),
        (
            "e.json",
            b"[{\"text\": \"a\"},\n{\"text\": \"b\"}\n{}]",
            "line 1, item 3 is not JSON: expected `,` or `]` at line 3",
        ),
        ("f.json", b"[{\"text\": \"a\"},", "ends in the middle"),
    ] {
        folder.write(name, bytes);
        folder.fails(&format!("{JOB} --data {name}"), &[name, cause]);
    }
    for place in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[place] ^= 0xff >> (place % 8);
        folder.write("flipped.parquet", bytes);
        let error = tilegrad::data::Corpus::read(folder.path("flipped.parquet")).err();
        assert!(error.is_none_or(|error| error.to_string().contains("flipped.parquet")));
    }
}
