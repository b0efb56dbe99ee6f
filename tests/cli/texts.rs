//! `train`, `predict` and `embed` with an encoder of texts. `.ci/encoders` holds their arithmetic to that of `transformers`.

use serde_json::json;
use tilegrad::models::{Encoder, Outputs, Tokenizer};
use tilegrad::nn::{Layer, Module, StateDict};
use tilegrad::{Device, Tensor, io};

use crate::program::Scratch;

const TRAIN: &str = "train --data reviews.csv --target label --model bert --device cpu --lr 0.01";

/// A random BERT of one block, and reviews whose first word tells their label.
fn workspace() -> Scratch {
    let folder = Scratch::new();
    let device = Device::cpu();
    let mut weights = StateDict::new();
    let config = json!({
        "model_type": "bert", "vocab_size": 9, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
        "num_attention_heads": 2, "max_position_embeddings": 12,
    });
    folder.write("bert/config.json", config.to_string());
    folder.write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nbad\nfilm\nand\n,\n");
    let mut add = |name: String, shape: &[usize], mean: f64| {
        weights.insert(name, Tensor::randn(shape, &device).unwrap().mul(0.2).unwrap().add(mean).unwrap());
    };
    for (table, rows) in [("word", 9), ("position", 12), ("token_type", 2)] {
        add(format!("embeddings.{table}_embeddings.weight"), &[rows, 16], 0.0);
    }
    let layers = "attention.self.query attention.self.key attention.self.value attention.output.dense intermediate.dense \
        output.dense attention.output.LayerNorm output.LayerNorm";
    let layers = layers.split_whitespace().map(|layer| format!("encoder.layer.0.{layer}"));
    for layer in layers.chain(["embeddings.LayerNorm".into()]) {
        let (shape, mean) = if layer.ends_with("Norm") { (&[16][..], 1.0) } else { (&[16, 16][..], 0.0) };
        add(format!("{layer}.weight"), shape, mean);
        add(format!("{layer}.bias"), &[16], 0.0);
    }
    io::save_safetensors(folder.path("bert/model.safetensors"), &weights).unwrap();
    let row = |at: usize| {
        format!("\"{} film, {}{at}\",{}\n", ["Good", "Bad"][at % 2], "and ".repeat(at % 11), ["up", "down"][at % 2])
    };
    folder.write("reviews.csv", format!("review,label\n{}", (0..80).map(row).collect::<String>()));
    folder
}

#[test]
fn a_classifier_learns_whole_or_by_adapters_and_predicts_rows_and_lines() {
    let folder = workspace();
    folder.write("new.txt", "bad film\r\ngood and good\r\n");
    for flags in ["", "--lora 2"] {
        let notes = folder.notes(&format!("{TRAIN} --epochs 10 --keep last --out run --overwrite {flags}"));
        assert!(notes.contains("truncated at the model's 12 tokens"), "{notes}");
        assert_eq!(folder.json("predict --checkpoint run --data reviews.csv --device cpu")[0]["accuracy"], 1.0);
        assert_eq!(folder.json("predict --checkpoint run --data new.txt")[0]["predictions"], json!(["down", "up"]));
    }
}

#[test]
fn a_resumed_run_ends_where_an_unbroken_one_does() {
    let folder = workspace();
    for flags in ["", "--lora 2", "--freeze"] {
        let job = format!("{TRAIN} --schedule constant --warmup 0 --keep last {flags}");
        folder.run(&format!("{job} --epochs 2 --out whole --overwrite"));
        folder.run(&format!("{job} --epochs 1 --out parts --overwrite"));
        folder.run(&format!("{job} --epochs 2 --out parts --resume"));
        assert!(folder.weights_differ_by("whole", "parts") < 1e-6, "{flags}");
    }
}

#[test]
fn a_run_is_never_joined_to_other_frozen_weights_nor_predicted_by_an_older_model() {
    let folder = workspace();
    folder.run(&format!("{TRAIN} --epochs 1 --out run --keep last"));
    let older = folder.bytes("run/model.safetensors");
    folder.fails("train --out run --resume", &["--data"]);
    folder.run("train --data reviews.csv --model ./bert --out run --resume --epochs 2 --device cpu");
    folder.write("run/model.safetensors", older);
    folder.fails("predict --checkpoint run --data reviews.csv --device cpu", &["--resume --steps 8"]);
    folder.run("train --data reviews.csv --out run --resume --steps 8 --device cpu");
    folder.run("predict --checkpoint run --data reviews.csv --device cpu");

    folder.run("train --data reviews.csv --target label --model run --lora 2 --out run --overwrite --device cpu");
    folder.fails("train --data reviews.csv --out run --resume --device cpu", &["frozen weights"]);
}

#[test]
fn texts_are_read_alike_however_their_table_is_saved() {
    let folder = workspace();
    folder.run(&format!("{TRAIN} --epochs 1 --out run"));
    let texts = [
        "Average",
        "good; film",
        "bad, film\n\ngood, film",
        "good",
        "bad",
        "film",
        "and",
        "bad bad",
        "good good",
        "Total",
    ];
    let answers = |name: &str, header: &str, row: fn(usize, &str) -> String, flag: &str| {
        folder.write(
            name,
            texts.iter().enumerate().fold(format!("{header}\n"), |all, (at, text)| all + &row(at, text) + "\n"),
        );
        folder.json(&format!("predict {flag} --data {name} --device cpu")).remove(0)["probabilities"].clone()
    };
    ["config.json", "model.safetensors", "tokenizer.json"]
        .iter()
        .for_each(|file| folder.write(&format!("published/{file}"), folder.bytes(&format!("run/{file}"))));
    let expected = answers("a.csv", "id,review,n", |at, text| format!("{at},\"{text}\",1"), "--checkpoint run");
    assert_eq!(expected.as_array().unwrap().len(), texts.len());
    let rows = folder.bytes("a.csv").into_iter().skip("id,review,n\n".len()).map(char::from).collect::<String>();
    folder.write("sum.csv", format!("id,review,n\n{rows},Sum,10\n"));
    assert_eq!(folder.json("predict --checkpoint run --data sum.csv --device cpu")[0]["probabilities"], expected);
    assert_eq!(answers("b.txt", "review\tn", |_, text| format!("\"{text}\"\t1"), "--checkpoint run"), expected);
    assert_eq!(answers("c.csv", ",body", |at, text| format!("{at},\"{text}\""), "--model published"), expected);
    assert_eq!(answers("d.csv", "body", |_, text| text.replace('\n', " "), "--model published"), expected);
}

#[test]
fn leaving_the_padding_out_changes_no_gradient() -> tilegrad::Result<()> {
    let folder = workspace();
    for device in [Device::cpu(), Device::gpu()?] {
        let model = Encoder::load(folder.path("bert"), Outputs::New(&[]), &device)?;
        let known = Tensor::new(
            [1, 12, 2, 5].map(|len| Vec::from_iter((0..12).map(|at| if at < len { at % 9 } else { -1 }))),
            &device,
        )?;
        let gradients = |tokens: &Tensor| {
            let before = device.counters().flops;
            let gradients = model.forward(tokens)?.square()?.sum(..)?.backward()?;
            let each = model.parameters().into_iter().map(|param| gradients.get(&param).unwrap().to_vec::<f32>());
            Ok::<_, tilegrad::Error>((
                each.collect::<tilegrad::Result<Vec<_>>>()?.concat(),
                device.counters().flops - before,
            ))
        };
        let packed = gradients(&known)?;
        let padded = gradients(&known.mul(2)?.sub(&known)?)?;
        assert!(packed.1 < padded.1 && packed.0.iter().zip(padded.0).all(|(a, b)| (a - b).abs() < 1e-6), "{device}");
    }
    Ok(())
}

#[test]
fn each_line_gets_the_vector_that_it_would_alone() {
    let folder = workspace();
    let embed = |lines: &str| {
        folder.write("lines.txt", lines);
        folder.run("embed --model bert --data lines.txt --out vectors.npy --device cpu");
        io::load_npy(folder.path("vectors.npy"), &Device::cpu()).unwrap().to_vec::<f32>().unwrap()
    };
    let together = embed("good\n\nbad film and bad\n");
    let alone = ["good", "\u{200b}", "bad film and bad"].map(embed).concat();
    assert!(together.len() == 48 && together.iter().zip(alone).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn no_line_is_taken_for_a_header_unless_it_is_one() {
    let folder = workspace();
    folder.run(&format!("{TRAIN} --epochs 1 --out run"));
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        folder.write(&format!("published/{file}"), folder.bytes(&format!("run/{file}")));
    }
    for (flag, name) in [("--checkpoint run", "a.txt"), ("--model published", "a.md"), ("--model published", "a")] {
        folder.write(name, "Good film, review, and good\nbad, and, bad\n");
        assert_eq!(folder.json(&format!("predict {flag} --data {name} --device cpu"))[0]["examples"], 2, "{name}");
    }
    folder.write("b.txt", "Review\ngood\n");
    assert!(folder.notes("predict --checkpoint run --data b.txt --device cpu").contains("under the header"));
    folder.write("c.jsonl", "{\"text\": \"good\"}\n");
    assert_eq!(folder.json("predict --model published --data c.jsonl --device cpu")[0]["examples"], 1);
}

#[test]
fn an_older_vocabulary_keeps_its_added_words_and_its_padding_token() -> tilegrad::Result<()> {
    let folder = workspace();
    folder.write("bert/added_tokens.json", r#"{"plot": 10, "cast": 9}"#);
    let tokenizer = Tokenizer::load(folder.path("bert"))?;
    assert_eq!(tokenizer.encode("Good plot and cast")?, [4, 10, 7, 9]);
    tokenizer.save(folder.path("saved"))?;
    assert_eq!(Tokenizer::load(folder.path("saved"))?.special_token("pad_token"), Some(0));
    folder.write("bert/tokenizer_config.json", r#"{"tokenizer_class": "BertJapaneseTokenizer"}"#);
    folder.fails(TRAIN, &["BertJapaneseTokenizer"]);
    Ok(())
}

#[test]
fn a_sentence_models_later_steps_are_followed() -> tilegrad::Result<()> {
    let folder = workspace();
    let cpu = Device::cpu();
    folder.write("lines.txt", "good film\n");
    let embed = || {
        folder.run("embed --model bert --data lines.txt --out vectors.npy --device cpu");
        io::load_npy(folder.path("vectors.npy"), &cpu)?.to_vec::<f32>()
    };
    let mean = embed()?;
    let weight = Tensor::randn([3, 16], &cpu)?.mul(0.2)?;
    let steps = [("", "Transformer"), ("1", "Pooling"), ("2", "Dense"), ("3", "Normalize")];
    let steps =
        steps.map(|(path, class)| json!({ "path": path, "type": format!("sentence_transformers.models.{class}") }));
    folder.write("bert/modules.json", json!(steps).to_string());
    folder.write("bert/config_sentence_transformers.json", r#"{"truncate_dim": 2}"#);
    folder.write("bert/1/config.json", r#"{"pooling_mode_mean_tokens": true, "include_prompt": false}"#);
    folder.write("bert/2/config.json", r#"{"in_features": 16, "out_features": 3, "bias": false}"#);
    io::save_safetensors(folder.path("bert/2/model.safetensors"), &[("linear.weight".into(), weight.clone())].into())?;
    let dense = |row: &[f32]| row.iter().zip(&mean).map(|(a, b)| f64::from(a * b)).sum::<f64>().tanh();
    let expected = Vec::from_iter(weight.to_vec::<f32>()?.chunks(16).map(dense));
    let length = expected.iter().map(|x| x * x).sum::<f64>().sqrt();
    let vector = embed()?;
    assert!(vector.len() == 2 && vector.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b / length).abs() < 1e-5));
    Ok(())
}

#[test]
fn a_cache_that_may_lack_a_sentence_models_files_is_not_guessed_at() {
    let folder = workspace();
    let repository = "cache/models--owner--model";
    let commit = "0".repeat(40);
    for file in ["config.json", "model.safetensors", "vocab.txt"] {
        folder.write(&format!("{repository}/snapshots/{commit}/{file}"), folder.bytes(&format!("bert/{file}")));
    }
    let mut embed = folder.command(
        env!("CARGO_BIN_EXE_tilegrad"),
        &format!("embed --model owner/model@{commit} --data reviews.csv --text review --out x.npy --device cpu"),
    );
    embed.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", folder.path("cache"));
    assert!(String::from_utf8_lossy(&embed.output().unwrap().stderr).contains("no modules.json"));
    folder.write(&format!("{repository}/.no_exist/{commit}/modules.json"), "");
    assert!(embed.output().unwrap().status.success());
}

#[test]
fn what_cannot_be_done_is_told_what_can() {
    let folder = workspace();
    folder.fails("train --data reviews.csv --target label --device cpu", &["--text review --model distilbert"]);
    let rows: String = (0..20).map(|at| format!("这部电影的第{at}段真的非常好看,{},{}\n", at % 3, at % 2)).collect();
    folder.write("chinese.csv", format!("review,year,label\n{rows}"));
    folder.fails("train --data chinese.csv --target label --device cpu", &["free text", "--model distilbert"]);
    folder.fails(&format!("{TRAIN} --text body"), &["body", "review"]);
    folder.fails("predict --model bert --data reviews.csv --text review --device cpu", &["classifier"]);
    folder.write("other/config.json", r#"{"model_type": "swin"}"#);
    folder.fails("train --data reviews.csv --target label --model other --device cpu", &["swin", "those that run"]);
    folder.fails(
        "embed --model other --data reviews.csv --text review --out x.npy --device cpu",
        &["swin", "those that run"],
    );
    // With no weights there, these are refused before any would be fetched.
    folder.write("other/config.json", r#"{"model_type": "bert", "problem_type": "regression", "num_labels": 3}"#);
    folder.fails("predict --model other --data reviews.csv --device cpu", &["3 quantities"]);
    folder.write("other/config.json", r#"{"model_type": "bert", "hidden_act": "relu"}"#);
    folder.fails("embed --model other --data reviews.csv --text review --out x.npy --device cpu", &["hidden_act"]);
}

const EMBED: &str = "embed --model bert --data lines.txt --out vectors.npy --device cpu";

#[test]
fn lowering_a_texts_case_leaves_its_special_tokens_whole() {
    let folder = workspace();
    folder.write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nbad\nfilm\nand\n[MASK]\n");
    folder.write("bert/tokenizer_config.json", r#"{"do_lower_case": false}"#);
    let embed = |line: &str| {
        folder.write("lines.txt", line);
        folder.run(EMBED);
        folder.bytes("vectors.npy")
    };
    let right = embed("good [MASK] film");
    assert!(embed("GOOD [MASK] Film") != right);
    folder.write("bert/sentence_bert_config.json", r#"{"do_lower_case": true}"#);
    assert!(embed("GOOD [MASK] Film") == right);
}

#[test]
fn a_token_with_no_embedding_and_a_weight_that_is_nan_are_named() -> tilegrad::Result<()> {
    let folder = workspace();
    folder.run(&format!("{TRAIN} --steps 1 --out run"));
    folder.write("lines.txt", "good\nbad film\n");
    folder.write("bert/added_tokens.json", r#"{"bad film": 9}"#);
    for command in [EMBED, TRAIN] {
        folder.fails(command, &["the tokenizer has 10 tokens, and the model's embedding only 9", "\"bad film\""]);
    }

    std::fs::remove_file(folder.path("run/checkpoint.safetensors"))?;
    let mut weights = io::load_safetensors(folder.path("run/model.safetensors"), &Device::cpu())?;
    let table = weights.get_mut("bert.embeddings.word_embeddings.weight").unwrap();
    let is_film = Tensor::arange(0, 9, 1, table.device())?.eq(6)?.unsqueeze(1)?;
    *table = is_film.where_cond(f64::NAN, &*table)?;
    io::save_safetensors(folder.path("run/model.safetensors"), &weights)?;
    folder.fails(&EMBED.replace("bert", "run"), &["text 2 is not finite", "word_embeddings.weight holds NaN"]);
    assert!(!folder.path("vectors.npy").exists());
    folder.fails("predict --model run --data lines.txt --device cpu", &["example 2 is NaN"]);
    Ok(())
}

#[test]
fn embed_reads_a_tables_column_as_it_does_lines() {
    let folder = workspace();
    folder.write("lines.txt", "good\nbad, good\n");
    folder.write("rows.jsonl", "{\"id\": 1, \"text\": \"good\"}\n{\"id\": 2, \"text\": \"bad, good\"}\n");
    folder.write("rows.csv", "id,body\n1,good\n2,\"bad, good\"\n");
    let [lines, others @ ..] = ["lines.txt", "rows.jsonl", "rows.csv --text body"].map(|data| {
        folder.run(&format!("embed --model bert --data {data} --out x.npy --device cpu"));
        folder.bytes("x.npy")
    });
    assert!(others.iter().all(|vectors| *vectors == lines));
}
