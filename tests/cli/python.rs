//! The Python package's signatures are those that the commands declare.

use std::fs;
use std::path::Path;

use minijinja::{Environment, context};
use tilegrad::commands::{
    EmbedArgs, EvaluateArgs, ExportArgs, FinetuneArgs, Keyword, Keywords, LoadArgs, PredictArgs, ReplyArgs, TrainArgs,
};

/// The keywords, with each flag in their help spelt as a keyword.
fn keywords<A: Keywords>() -> Vec<Keyword> {
    let respell = |word: &str| match word.strip_prefix("--") {
        Some(flag) => {
            let (name, punctuation) = flag.split_at(flag.trim_end_matches([',', '.', ';']).len());
            format!("`{}`{punctuation}", name.replace('-', "_"))
        }
        None => word.to_owned(),
    };
    let mut keywords = A::keywords();
    let trains = keywords.iter().any(|keyword| keyword.name == "epochs");
    for keyword in &mut keywords {
        assert!(!keyword.help.is_empty(), "{} has no help", keyword.name);
        keyword.help = match keyword.name {
            "json" if trains => "Show each epoch's progress as a line of JSON".into(),
            "json" | "csv" => "Has no effect: the result is a dict".into(),
            _ => Vec::from_iter(keyword.help.split_whitespace().map(respell)).join(" "),
        };
    }
    keywords
}

/// In lines that fit a docstring, of which the later ones are indented.
fn wrap(text: &str) -> String {
    let mut lines = vec![String::new()];
    for word in text.split(' ') {
        if lines.last().unwrap().len() + word.len() > 104 {
            lines.push("    ".into());
        }
        *lines.last_mut().unwrap() += &format!("{word} ");
    }
    Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
}

#[test]
fn the_committed_signatures_are_up_to_date() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("python");
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_keep_trailing_newline(true);
    templates.add_filter("wrap", wrap);
    let commands = context! {
        finetune => keywords::<FinetuneArgs>(),
        train => keywords::<TrainArgs>(),
        predict => keywords::<PredictArgs>(),
        evaluate => keywords::<EvaluateArgs>(),
        export => keywords::<ExportArgs>(),
        embed => keywords::<EmbedArgs>(),
        load => keywords::<LoadArgs>(),
        reply => keywords::<ReplyArgs>(),
    };
    let read = |path: &Path| tilegrad::io::read_text(path).unwrap();
    let wanted = templates.render_str(&read(&folder.join("api.py.jinja")), commands).unwrap().trim_start().to_owned();
    let path = folder.join("tilegrad/_api.py");
    if std::env::var_os("TILEGRAD_WRITE_PYTHON").is_some() {
        fs::write(&path, &wanted).unwrap();
    }
    assert!(read(&path) == wanted, "run: TILEGRAD_WRITE_PYTHON=1 cargo test --test cli python");
}

#[test]
fn keywords_are_checked_as_flags_are_and_none_is_dropped() {
    let read = |text: &str| FinetuneArgs::from_keywords(serde_json::from_str(text).unwrap());
    let args =
        read(r#"{"model": "m", "recompute": false, "offload": null, "lora": false, "lr": "1e-3", "quantize": "Q4_K"}"#)
            .unwrap();
    assert!(args.no_recompute && !args.no_offload && args.lora.quantize.is_some());
    assert_eq!(args.training.lr.map(|lr| lr.get()), Some(1e-3));
    for (keywords, cause) in [
        (r#"{"model": "m", "nonsense": false}"#, "there is no setting `nonsense`"),
        (r#"{"model": "m", "epochs": 0}"#, "invalid value 0 for `epochs`: expected a whole number, 1 or more"),
        (r#"{"model": "m", "validation": false}"#, "for `validation`: expected 0 for none, or None"),
        (r#"{"model": "m", "columns": {"question": "prompt"}}"#, "for `columns`: \"question\" is not a field"),
        (r#"{"model": "m", "merge": "no"}"#, "for `merge`: expected True or False"),
        (r#"{"model": "m", "keep": "first"}"#, "for `keep`: expected one of best, last"),
    ] {
        let message = read(keywords).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
