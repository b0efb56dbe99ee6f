//! Which tokens of a file are learnt, and what each is predicted from.

use serde_json::{Value, json};
use tilegrad::models::LanguageModel;
use tilegrad::nn::Layer;
use tilegrad::{DType, Device, Tensor};

use crate::language::chat_workspace;
use crate::program::{Scratch, number};

const BOS: u8 = b'^';
const EOS: u8 = b'$';

/// Has the tokenizer of bytes in the folder `model` put `^` before a text.
pub fn add_bos(folder: &Scratch, model: &str) {
    edit(folder, &format!("{model}/tokenizer.json"), |tokenizer| {
        let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": "^", "type_id": 0 } }, text],
            "pair": [text, { "Sequence": { "id": "B", "type_id": 1 } }],
            "special_tokens": { "^": { "id": "^", "ids": [BOS], "tokens": ["^"] } },
        });
    });
}

fn edit(folder: &Scratch, file: &str, change: impl FnOnce(&mut Value)) {
    let mut contents = serde_json::from_slice(&folder.bytes(file)).unwrap();
    change(&mut contents);
    folder.write(file, contents.to_string());
}

fn evaluate(folder: &Scratch, file: &str, contents: &str) -> Value {
    folder.write(file, contents);
    folder.json(&format!("evaluate --model llama --data {file} --context 24 --device cpu")).remove(0)
}

/// That all but the first byte of each piece were scored, as a plain forward pass of the piece alone scores them.
#[track_caller]
fn assert_scored(folder: &Scratch, evaluation: &Value, pieces: &[Vec<u8>]) {
    let cpu = Device::cpu();
    let model = LanguageModel::load(folder.path("llama"), DType::F32, &cpu).unwrap();
    let row = |bytes: &[u8]| Tensor::new([Vec::from_iter(bytes.iter().map(|&byte| i32::from(byte)))], &cpu).unwrap();
    let mut sum = 0.0;
    let mut count = 0.0;
    for piece in pieces {
        let labels = piece.len() - 1;
        let loss = model.forward(&row(&piece[..labels])).unwrap().cross_entropy(&row(&piece[1..])).unwrap();
        sum += f64::from(loss.item::<f32>().unwrap()) * labels as f64;
        count += labels as f64;
    }
    assert_eq!(number(evaluation, "tokens"), count);
    assert!((number(evaluation, "loss") - sum / count).abs() < 1e-4, "{evaluation} is not {}", sum / count);
}

fn after_bos(text: &[u8]) -> Vec<Vec<u8>> {
    text.chunks(24).map(|piece| [&[BOS], piece].concat()).collect()
}

const TEXT: &str = "Each piece of this text is scored once, and so is the short one at its end.";

#[test]
fn each_piece_of_a_text_starts_with_the_bos_token_that_the_tokenizer_adds() {
    let folder = chat_workspace();
    add_bos(&folder, "llama");
    for text in [TEXT.to_owned(), format!("^{TEXT}")] {
        assert_scored(&folder, &evaluate(&folder, "text.txt", &text), &after_bos(TEXT.as_bytes()));
    }
}

#[test]
fn a_long_document_is_learnt_whole_in_pieces() {
    let folder = chat_workspace();
    let documents = format!("{}\n{}", json!({ "text": TEXT }), json!({ "text": "short" }));
    let long = [TEXT.as_bytes(), &[EOS]].concat();
    let overlapping = [&long[..25], &long[24..49], &long[48..73], &long[72..], b"short$"].map(<[u8]>::to_vec);
    assert_scored(&folder, &evaluate(&folder, "texts.jsonl", &documents), &overlapping);

    add_bos(&folder, "llama");
    let pieces = [after_bos(&long), after_bos(b"short$")].concat();
    assert_scored(&folder, &evaluate(&folder, "texts.jsonl", &documents), &pieces);
    let notes = folder.notes("finetune --model llama --data texts.jsonl --context 24 --steps 1 --device cpu --out run");
    assert!(notes.contains("5 read, 4 used, 1 for validation, 0 truncated"), "{notes}");
}

#[test]
fn a_number_is_learnt_as_it_is_written() {
    let folder = chat_workspace();
    let forms = [
        r#"{"prompt": "\\\"2.0\\", "completion": N, "id": -1.0}"#,
        r#"[{"instruction": N, "Output": N}]"#,
        r#"{"messages": [{"role": "user", "content": [{"text": N}]}, {"role": "assistant", "content": N, "weight": 1.0}]}"#,
        r#"{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": N}]}"#,
    ];
    let examples = ["1.50", "-0", "1E+3", "0.10"].iter().flat_map(|number| forms.map(|form| (number, form)));
    let file = |quote: &str| {
        examples.clone().map(|(number, form)| form.replace('N', &format!("{quote}{number}{quote}"))).collect::<String>()
    };
    assert_eq!(evaluate(&folder, "bare.jsonl", &file("")), evaluate(&folder, "quoted.jsonl", &file("\"")));

    let table = "messages\n\"[{\"\"role\"\": \"\"assistant\"\", \"\"content\"\": 123456789012345678901}]\"\n";
    assert_eq!(number(&evaluate(&folder, "chats.csv", table), "tokens"), 22.0);
}

#[test]
fn an_answer_that_is_labelled_bad_is_never_learnt() {
    let folder = chat_workspace();
    let pair = |completion: &str, label: Value| json!({ "prompt": "a", "completion": completion, "label": label });
    let good = evaluate(&folder, "good.jsonl", &pair("yes", Value::Null).to_string());
    let chat = json!({ "messages": [{ "role": "assistant", "content": "never" }], "kto_tag": false });
    let mixed = json!([pair("no", json!(false)), pair("yes", json!(true)), chat]).to_string();
    assert_eq!(evaluate(&folder, "mixed.json", &mixed), good);
    assert_eq!(evaluate(&folder, "mixed.csv", "prompt,completion,Label\na,no,False\na,yes,True\n"), good);
    let of_a_turn = json!({ "messages": [{ "role": "assistant", "content": "never", "label": false }], "label": "x" });
    assert_eq!(evaluate(&folder, "turn.json", &json!([pair("yes", json!(true)), of_a_turn]).to_string()), good);
    let evaluation = "evaluate --model llama --device cpu --data";
    assert!(folder.notes(&format!("{evaluation} mixed.json")).contains("2 skipped; 2 whose `label` is false"));

    folder.write("numbers.json", json!([pair("yes", json!(1)), pair("no", json!(0))]).to_string());
    folder.fails(&format!("{evaluation} numbers.json"), &["numbers.json: line 1, item 2", "`label`"]);
    // These are classes.
    let classes = json!([pair("no", json!(0)), pair("yes", json!(2)), { "text": "ab", "label": false }]);
    assert_eq!(number(&evaluate(&folder, "classes.json", &classes.to_string()), "tokens"), 3.0 + 4.0 + 2.0);
}

#[test]
fn a_token_that_the_embedding_lacks_is_an_error_that_names_it() {
    let folder = chat_workspace();
    edit(&folder, "llama/tokenizer_config.json", |config| config["extra_special_tokens"] = json!(["<tool>"]));
    folder.write("chat.jsonl", r#"{"text": "ab"} {"text": "cd"}"#);
    folder.run("evaluate --model llama --data chat.jsonl --device cpu");

    folder.write("chat.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"c<tool>\"}");
    folder.write("text.txt", "<tool>".repeat(400));
    let cause = "the tokenizer has 257 tokens, and the model's embedding only 256";
    for (command, place) in [
        ("finetune --data chat.jsonl --out run", "chat.jsonl: line 2"),
        ("evaluate --data text.txt", "text.txt"),
        ("generate --prompt <tool>", "resized"),
    ] {
        folder.fails(&format!("{command} --model llama --device cpu"), &[cause, place, "\"<tool>\""]);
    }
    edit(&folder, "small/tokenizer.json", |tokenizer| tokenizer["model"]["vocab"]["ab"] = json!(256));
    folder.fails("generate --model small --prompt a --device cpu", &[cause, "another model's"]);
}
