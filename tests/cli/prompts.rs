//! What a model is prompted with, where it stops, and what is shown of its answer.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use tilegrad::io::{Gguf, GgufTensor};
use tilegrad::models::{LanguageModel, Tokenizer};
use tilegrad::nn::{Module, Weights};
use tilegrad::{DType, Device, Format, Tensor};

use crate::program::{PROGRAM, Scratch, json_lines, number, succeeded};

/// The special tokens, which follow the 256 bytes.
#[rustfmt::skip]
const SPECIAL: [&str; 13] = [
    "<s>", "<end>", "<think>", "</think>", "<|channel>", "<channel|>", "<|endoftext|>", "[ARGS]", "<pad>", "<|start|>", "<|channel|>",
    "<|message|>", "<|end|>",
];

const PLAIN: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}\
    {% if add_generation_prompt %}a:{% endif %}";

/// As Qwen3.5's: the last answer has a thought, which may be empty, and the prompt opens one.
const OPENS_A_THOUGHT: &str = r"{% for m in messages %}{{ m.role[0] }}:
    {%- if loop.last and m.role == 'assistant' %}{{ '<think>\n' + (m.reasoning_content or '') + '\n</think>' }}{% endif %}
    {{- m.content }}<end>{% endfor %}{% if add_generation_prompt %}{{ 'a:<think>\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '\n</think>' }}{% endif %}{% endif %}";

/// As Gemma 4's: answers lose their thoughts, and the prompt has an empty one unless thinking is on.
const ADDS_AN_EMPTY_THOUGHT: &str = "{% if enable_thinking %}!{% endif %}{% for m in messages %}{{ m.role[0] }}:\
    {% for part in m.content.split('<channel|>') %}{{ part.split('<|channel>')[0] }}{% endfor %}<end>{% endfor %}\
    {% if add_generation_prompt %}a:{% if not enable_thinking %}<|channel>thought<channel|>{% endif %}{% endif %}\n";

/// As gpt-oss's: only the last answer has its reasoning, and a token that stops.
const HARMONY: &str = "{% for m in messages %}{% set last = loop.last and not add_generation_prompt %}\
    {% if m.role == 'user' %}<|start|>u<|message|>{{ m.content }}<|end|>{% else %}\
    {% if last and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<end>' if last else '<|end|>' }}{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

fn workspace(template: &str) -> Scratch {
    let folder = Scratch::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 256 + SPECIAL.len(), "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 96, "eos_token_id": id("<end>"),
    });
    let model = LanguageModel::new(&config.to_string(), DType::F32, &Device::cpu()).unwrap();
    // Adapters leave the output layer alone, so it has to be able to prefer a token.
    let head = model.parameters().pop().unwrap();
    head.set(&head.value().mul(20).unwrap()).unwrap();
    model.save(folder.path("base")).unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("base")).unwrap();
    let added = SPECIAL.map(|token| (id(token).to_string(), json!({ "content": token, "special": true })));
    let added = Value::from_iter(added);
    let config =
        json!({ "bos_token": "<s>", "eos_token": "<end>", "chat_template": template, "added_tokens_decoder": added });
    folder.write("base/tokenizer_config.json", config.to_string());
    folder
}

fn id(token: &str) -> usize {
    SPECIAL.iter().position(|&special| special == token).map_or(token.as_bytes()[0].into(), |place| 256 + place)
}

fn text_of(ids: &Value) -> String {
    let text = |id: usize| id.checked_sub(256).map_or(char::from(id as u8).into(), |place| SPECIAL[place].to_owned());
    ids.as_array().unwrap().iter().map(|id| text(id.as_u64().unwrap() as usize)).collect()
}

fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    json!({ "messages": Vec::from_iter(roles.zip(turns).map(|(role, text)| json!({ "role": role, "content": text }))) })
}

fn generate(folder: &Scratch, flags: &str) -> Value {
    folder.json(&format!("generate --device cpu --temperature 0 --tokens 12 --model {flags}")).remove(0)
}

fn prompt(folder: &Scratch, flags: &str) -> String {
    text_of(&generate(folder, &format!("{flags} --chat --prompt 1"))["prompt_ids"])
}

fn converse(folder: &Scratch, flags: &str, lines: &str) -> Vec<Value> {
    let mut chat = folder.command(PROGRAM, &format!("chat --device cpu --temperature 0 --json --model {flags}"));
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    json_lines(&succeeded(chat.wait_with_output().unwrap()))
}

fn loss(folder: &Scratch, flags: &str, example: Value) -> f64 {
    folder.write("one.jsonl", example.to_string());
    number(&folder.json(&format!("evaluate --device cpu --data one.jsonl --model {flags}"))[0], "loss")
}

/// Has the base model follow each of `tokens` with the next.
fn script(folder: &Scratch, tokens: &[&str]) {
    let biases = Vec::from_iter(tokens.windows(2).map(|pair| json!([[id(pair[0]), id(pair[1])], 1000.0])));
    folder.write("base/generation_config.json", json!({ "sequence_bias": biases }).to_string());
}

/// Writes the base model as `base.gguf`, with `changes` to its metadata.
fn write_gguf(folder: &Scratch, changes: Value) {
    folder.run("export --model base --out plain.gguf --dtype f32 --overwrite");
    let file = Gguf::open(folder.path("plain.gguf")).unwrap();
    let weights = Weights::open(folder.path("plain.gguf")).unwrap();
    let tensor = |(name, shape): (&str, &[usize])| {
        let pieces = Box::new([Tensor::new(file.values(name).unwrap(), &Device::cpu())].into_iter());
        GgufTensor { name: name.into(), shape: shape.into(), format: Format::F32, pieces }
    };
    let mut metadata = file.metadata.entries.clone();
    metadata.extend(changes.as_object().unwrap().clone());
    Gguf::write(folder.path("base.gguf"), &metadata, weights.shapes().map(tensor).collect()).unwrap();
}

fn metadata(folder: &Scratch, file: &str) -> Value {
    Gguf::open(folder.path(file)).unwrap().metadata.entries.into()
}

const TUNE: &str = "finetune --data chats.jsonl --device cpu --validation 0";
const THINKING: &str = r#"--chat-template-kwargs {"enable_thinking":true}"#;

#[test]
fn a_model_that_was_trained_on_plain_chats_gets_the_prompts_that_training_showed() {
    for (template, [untrained, trained, thinking]) in [
        (OPENS_A_THOUGHT, ["u:1<end>a:<think>\n", "u:1<end>a:<think>\n\n</think>", "u:1<end>a:<think>\n"]),
        (ADDS_AN_EMPTY_THOUGHT, ["u:1<end>a:<|channel>thought<channel|>", "u:1<end>a:", "!u:1<end>a:"]),
    ] {
        let folder = workspace(template);
        folder.write("chats.jsonl", chat(&["1", "x", "2", "y"]).to_string());
        folder.run(&format!("{TUNE} --model base --lora 8 --lr 0.01 --steps 80 --out a"));
        folder.run(&format!("{TUNE} --model base --adapter a --lr 1e-5 --steps 1 --merge --out merged"));
        folder.run("export --model base --adapter a --out a.gguf");
        assert_eq!(prompt(&folder, "base"), untrained);
        for model in ["base --adapter a", "merged", "a.gguf"] {
            assert_eq!(prompt(&folder, model), trained);
            assert_eq!(prompt(&folder, &format!("{model} {THINKING}")), thinking);
            let answers = converse(&folder, model, "1\n2\n");
            assert_eq!([&answers[0]["text"], &answers[1]["text"]], ["x", "y"]);
        }
    }
}

#[test]
fn each_answer_is_scored_after_the_prompt_that_it_has_in_a_chat() {
    let folder = workspace(OPENS_A_THOUGHT);
    let completed =
        |prompt: &str, answer: &str| loss(&folder, "base", json!({ "prompt": prompt, "completion": answer }));
    let first = completed("u:1<end>a:<think>\n\n</think>", "x");
    let second = completed("u:1<end>a:x<end>u:2<end>a:<think>\n\n</think>", "y");
    assert!((loss(&folder, "base", chat(&["1", "x", "2", "y"])) - (first + second) / 2.0).abs() < 1e-4);
}

#[test]
fn the_switches_of_training_are_the_defaults_of_its_result() {
    let folder = workspace(OPENS_A_THOUGHT);
    folder.write("chats.jsonl", chat(&["1", "x"]).to_string());
    folder.run(&format!("{TUNE} --model base --steps 1 --out plain"));
    let mut reasoned = chat(&["1", "x"]);
    reasoned["messages"][1]["reasoning_content"] = json!("so");
    folder.write("chats.jsonl", reasoned.to_string());
    folder.run(&format!("{TUNE} --model plain --lora 1 --steps 1 --out reasoned"));
    assert_eq!(prompt(&folder, "plain --adapter reasoned"), "u:1<end>a:<think>\n");
    folder.run(&format!("{TUNE} --model base --lora 1 --steps 1 --out off {}", THINKING.replace("true", "false")));
    folder.run(&format!("{TUNE} --adapter off --steps 1 --out on"));
    assert_eq!(prompt(&folder, "base --adapter off"), "u:1<end>a:<think>\n\n</think>");
    assert_eq!(prompt(&folder, "base --adapter on"), "u:1<end>a:<think>\n");

    let folder = workspace(&format!("{{{{ style.tone if style }}}}{PLAIN}"));
    let style = r#"--chat-template-kwargs {"style":{"tone":"\"dry\"\n","more":[null]}}"#;
    folder.write("chats.jsonl", chat(&["1", "x"]).to_string());
    folder.run(&format!("{TUNE} --model base --lora 1 --steps 1 --out flag {style}"));
    folder.run(&format!("{TUNE} --model base --steps 2 --out flag --resume"));
    assert_eq!(prompt(&folder, "base --adapter flag"), "\"dry\"\nu:1<end>a:");
    let written_out = loss(&folder, "base", json!({ "prompt": "\"dry\"\nu:1<end>a:", "completion": "x" }));
    assert_eq!(loss(&folder, &format!("base {style}"), chat(&["1", "x"])), written_out);

    let mut styled = chat(&["1", "x"]);
    styled["chat_template_kwargs"] = json!({ "style": { "tone": "warm" } });
    folder.write("chats.jsonl", styled.to_string());
    folder.run(&format!("{TUNE} --model base --adapter flag --steps 1 --out data"));
    assert_eq!(prompt(&folder, "base --adapter data"), "warmu:1<end>a:");

    let ask = "generate --model base --device cpu --tokens 1 --prompt 1 --chat-template-kwargs";
    assert!(folder.notes(&format!(r#"{ask} {{"stile":1}} --chat"#)).contains(r#"no variable "stile""#));
    folder.fails(&format!("{ask} [] --chat"), &["a JSON object"]);
    folder.fails(&format!("{ask} {{}}"), &["--chat"]);
}

#[test]
fn tags_of_reasoning_and_tools_are_shown_and_the_template_keeps_thoughts_out_of_the_next_prompt() {
    let folder = workspace(&format!("{ADDS_AN_EMPTY_THOUGHT}{{% if tools %}}[ARGS]{{% endif %}}").replace('\n', ""));
    script(&folder, &[":", "<|channel>", "t", "<channel|>", "<pad>", "x", "[ARGS]", "<end>"]);
    write_gguf(&folder, json!({}));
    for model in ["base", "base.gguf"] {
        let answers = converse(&folder, &format!("{model} {THINKING}"), "1\n2\n");
        assert_eq!(answers[0]["text"], "<|channel>t<channel|>x[ARGS]");
        // !u:1<end>a:x[ARGS]<end>u:2<end>a:
        assert_eq!(answers[1]["prompt_tokens"], 16);
    }
    // A thought that was cut short leaves nothing of its answer.
    assert_eq!(converse(&folder, &format!("base {THINKING} --tokens 2"), "1\n2\n")[1]["prompt_tokens"], 14);
    let kinds = &metadata(&folder, "base.gguf")["tokenizer.ggml.token_type"];
    assert_eq!(kinds.as_array().unwrap()[256..], [3, 3, 3, 3, 4, 4, 3, 3, 3, 3, 3, 3, 3]);

    // This template knows reasoning only as a field.
    let folder = workspace(OPENS_A_THOUGHT);
    script(&folder, &["\n", "t", "</think>", "x", "<end>"]);
    let answers = converse(&folder, "base", "1\n2\n");
    assert_eq!(answers[0]["text"], "t</think>x");
    // u:1<end>a:x<end>u:2<end>a:<think>\n
    assert_eq!(answers[1]["prompt_tokens"], 16);
    assert_eq!(converse(&folder, "base --tokens 1", "1\n2\n")[1]["prompt_tokens"], 15);
}

#[test]
fn a_thought_that_the_template_would_cut_from_an_answers_text_is_learnt() {
    let thought =
        "{% if m.reasoning_content %}<|channel>thought{{ m.reasoning_content }}<channel|>{% endif %}{% for part";
    let folder = workspace(&ADDS_AN_EMPTY_THOUGHT.replace("{% for part", thought));
    let in_text = chat(&["1", "<|channel>thought\nso<channel|>x"]);
    let mut in_field = chat(&["1", "x"]);
    in_field["messages"][1]["reasoning_content"] = json!("so");
    assert_eq!(loss(&folder, "base", in_text.clone()), loss(&folder, "base", in_field));

    let folder = workspace(ADDS_AN_EMPTY_THOUGHT);
    folder.write("chats.jsonl", in_text.to_string());
    folder.fails(&format!("{TUNE} --model base --out a"), &["leaves out the reasoning"]);
}

#[test]
fn a_fine_tune_has_the_bos_token_of_its_training_in_every_kind_of_file() {
    let folder = workspace(PLAIN);
    write_gguf(&folder, json!({ "tokenizer.ggml.add_bos_token": true }));
    folder.run("export --model base.gguf --out texts");
    folder.write("texts/chat_template.jinja", PLAIN);
    folder.write("chats.jsonl", chat(&["1", "x"]).to_string());
    for (base, trained) in [("texts", "u:1<end>a:"), ("base.gguf", "<s>u:1<end>a:")] {
        folder.run(&format!("{TUNE} --model {base} --lora 1 --steps 1 --out a --overwrite"));
        folder.run("export --adapter a --out a.gguf --overwrite");
        for model in ["texts --adapter a", "base.gguf --adapter a", "a.gguf"] {
            assert_eq!(prompt(&folder, model), trained, "{base}, {model}");
        }
    }
}

#[test]
fn a_token_that_every_chat_needs_and_the_embedding_lacks_is_refused_at_once() {
    let folder = workspace(&format!("<new>{PLAIN}"));
    let mut config: Value = serde_json::from_slice(&folder.bytes("base/tokenizer_config.json")).unwrap();
    config["added_tokens_decoder"]["269"] = json!({ "content": "<new>", "special": true });
    folder.write("base/tokenizer_config.json", config.to_string());
    for command in ["export --out a.gguf", "export --out a", "chat --device cpu"] {
        folder.fails(&format!("{command} --model base"), &["lacks token 269", "<new>"]);
    }
}

#[test]
fn the_generation_settings_of_an_older_config_are_followed_and_exported() {
    let folder = workspace(PLAIN);
    let mut config: Value = serde_json::from_slice(&folder.bytes("base/config.json")).unwrap();
    config["sequence_bias"] = json!([[[id("a")], 2000.0], [[id("b")], 1000.0]]);
    config["suppress_tokens"] = json!([id("a")]);
    config["num_beams"] = json!(2);
    config["max_length"] = json!(20);
    folder.write("base/config.json", config.to_string());
    write_gguf(&folder, json!({}));
    for model in ["base", "base.gguf"] {
        assert_eq!(text_of(&generate(&folder, &format!("{model} --prompt 1"))["new_ids"]), "b".repeat(12));
        let notes = folder.notes(&format!("generate --device cpu --prompt 1 --model {model}"));
        assert!(notes.contains("num_beams") && !notes.contains("max_length"), "{notes}");
    }
}

#[test]
fn a_gguf_file_that_adds_a_bos_token_starts_each_chat_with_one() {
    let in_some_chats = format!("{{% if messages[0].role == 'system' %}}<s>{{% endif %}}{PLAIN}");
    for template in [PLAIN, &format!("{{{{ bos_token }}}}{PLAIN}"), &in_some_chats] {
        let folder = workspace(template);
        write_gguf(&folder, json!({ "tokenizer.ggml.add_bos_token": true }));
        folder.run("export --model base.gguf --out back");
        folder.run("export --model back --out again.gguf");
        assert_eq!(metadata(&folder, "again.gguf")["tokenizer.chat_template"], template);
        for model in ["base.gguf", "back", "again.gguf"] {
            assert_eq!(prompt(&folder, model), "<s>u:1<end>a:");
            assert_eq!(prompt(&folder, &format!("{model} --system b")), "<s>s:b<end>u:1<end>a:");
        }
        let written_out = loss(&folder, "base", json!({ "prompt": "<s>u:1<end>a:", "completion": "x" }));
        assert!((loss(&folder, "base.gguf", chat(&["1", "x"])) - written_out).abs() < 1e-4);
    }
    let folder = workspace(PLAIN);
    write_gguf(&folder, json!({}));
    assert_eq!(prompt(&folder, "base.gguf"), "u:1<end>a:");
}

#[test]
fn a_gguf_file_stops_at_the_tokens_that_llama_cpp_knows_by_their_text() {
    let folder = workspace(PLAIN);
    script(&folder, &["1", "x", "<|endoftext|>", "y", "z", "<end>"]);
    let new = |model: &str| text_of(&generate(&folder, &format!("{model} --prompt 1"))["new_ids"]);
    write_gguf(&folder, json!({}));
    assert_eq!([new("base"), new("base.gguf")], ["x<|endoftext|>yz<end>", "x<|endoftext|>"]);
    write_gguf(&folder, json!({ "tokenizer.ggml.eos_token_ids": [id("x")] }));
    assert_eq!(new("base.gguf"), "x");
    folder.run("export --model base.gguf --out again.gguf");
    assert_eq!(metadata(&folder, "again.gguf")["tokenizer.ggml.eot_token_id"], id("x"));
}

#[test]
fn named_templates_are_read_chosen_and_exported() {
    let folder = workspace(PLAIN);
    let for_tools = format!("{{% for tool in tools %}}[{{{{ tool.name }}}}]{{% endfor %}}{PLAIN}");
    folder.write("base/additional_chat_templates/tool_use.jinja", &for_tools);
    folder.write("base/additional_chat_templates/rag.jinja", format!("R{PLAIN}"));
    write_gguf(&folder, json!({ "tokenizer.chat_template.../odd": PLAIN }));
    let written = metadata(&folder, "base.gguf");
    assert_eq!(written["tokenizer.chat_templates"], json!(["rag", "tool_use"]));
    assert_eq!(written["tokenizer.chat_template.tool_use"], for_tools);
    folder.run("export --model base.gguf --out back");
    assert_eq!(folder.bytes("back/additional_chat_templates/tool_use.jinja"), for_tools.as_bytes());
    assert!(folder.path("back/additional_chat_templates/___odd.jinja").exists());

    let mut with_tools = chat(&["1", "x"]);
    with_tools["tools"] = json!([{ "name": "sum" }]);
    let written_out = loss(&folder, "base", json!({ "prompt": "[sum]u:1<end>a:", "completion": "x" }));
    for model in ["base", "base.gguf", "back"] {
        assert!((loss(&folder, model, with_tools.clone()) - written_out).abs() < 1e-4);
        assert_eq!(prompt(&folder, model), "u:1<end>a:");
        let named = format!(r#"{model} --chat-template-kwargs {{"chat_template":"rag"}}"#);
        assert_eq!(prompt(&folder, &named), "Ru:1<end>a:");
    }
    std::fs::remove_file(folder.path("base/additional_chat_templates/rag.jinja")).unwrap();
    folder.run("export --model base --out back --overwrite");
    assert!(!folder.path("back/additional_chat_templates/rag.jinja").exists());
    let unknown = r#"chat --model base.gguf --device cpu --chat-template-kwargs {"chat_template":"other"}"#;
    folder.fails(unknown, &["chat_template", "rag", "tool_use"]);
}

#[test]
fn banned_tokens_are_never_chosen_and_other_settings_get_a_warning() {
    let folder = workspace(PLAIN);
    let [a, b, c, end] = ["a", "b", "c", "<end>"].map(id);
    let set = |mut settings: Value| {
        // The model prefers a to b, and b to c. After aaa it would rather end.
        settings["sequence_bias"] = json!([[[a], 3000.0], [[b], 2000.0], [[c], 1000.0], [[a, a, a, end], 9000.0]]);
        folder.write("base/generation_config.json", settings.to_string());
    };
    for (settings, expected) in [
        (json!({}), "aaa<end>"),
        (json!({ "suppress_tokens": [a, 9999] }), "bbbbb"),
        (json!({ "begin_suppress_tokens": [a, b] }), "caaa<end>"),
        (json!({ "bad_words_ids": [[a], [b, b]] }), "bcbcb"),
        (json!({ "bad_words_ids": [[id("1"), a], [end]] }), "baaa<end>"),
        (json!({ "no_repeat_ngram_size": 2 }), "aabac"),
        (json!({ "min_new_tokens": 4 }), "aaaa<end>"),
        (json!({ "min_length": 5 }), "aaaa<end>"),
    ] {
        set(settings);
        write_gguf(&folder, json!({}));
        for flags in ["base --temperature 0", "base --temperature 1", "base.gguf"] {
            let reply = folder.json(&format!("generate --device cpu --prompt 1 --tokens 5 --model {flags}"));
            assert_eq!(text_of(&reply[0]["new_ids"]), expected, "{flags}");
        }
    }
    set(json!({ "suppress_tokens": [a], "bad_words_ids": [[b], [c, c]] }));
    assert!(folder.notes("export --model base --out a.gguf").contains("will not follow the model's bad_words_ids"));
    assert_eq!(metadata(&folder, "a.gguf")["tokenizer.ggml.suppress_tokens"], json!([a, b]));

    let ask = |model: &str| format!("generate --device cpu --prompt 1 --tokens 3 --temperature 0 --model {model}");
    set(json!({ "num_beams": 1, "max_length": 4096, "use_cache": true, "typical_p": 1.0, "stop_strings": null }));
    assert!(!folder.notes(&ask("base")).contains("not followed"));
    let unfollowed = json!({ "num_beams": 2, "max_new_tokens": 2, "stop_strings": ["b"], "presence_penalty": 1.0 });
    set(unfollowed.clone());
    let notes = folder.notes(&ask("base"));
    assert!(unfollowed.as_object().unwrap().keys().all(|key| notes.contains(key)), "{notes}");
    write_gguf(&folder, json!({ "general.sampling.mirostat": 2 }));
    assert!(folder.notes(&ask("base.gguf")).contains("mirostat is not followed"));
    for (settings, cause) in [
        (json!({ "bad_words_ids": [[9999]] }), "generation_config.json: bad_words_ids has the token 9999"),
        (json!({ "bad_words_ids": [[]] }), "a sequence of no tokens"),
        (json!({ "suppress_tokens": Vec::from_iter(0..999) }), "ban every token"),
    ] {
        set(settings);
        folder.fails(&ask("base"), &[cause]);
    }
}

#[test]
fn in_harmony_every_answer_stops_and_its_final_channel_is_the_answer() {
    let folder = workspace(HARMONY);
    let mut two_turns = chat(&["1", "x", "2", "y"]);
    two_turns["messages"][3]["thinking"] = json!("t");
    folder.write("chats.jsonl", two_turns.to_string());
    folder.run(&format!("{TUNE} --model base --lr 0.01 --steps 150 --out tuned"));
    let turns = converse(&folder, "tuned", "1\n2\n");
    assert_eq!(turns[0]["text"], "<|channel|>final<|message|>x");
    let with_thought = "<|channel|>analysis<|message|>t<|end|><|start|>assistant<|channel|>final<|message|>y";
    assert_eq!(turns[1]["text"], with_thought);
    let judged = folder.json("evaluate --model tuned --data chats.jsonl --generate --device cpu").remove(0);
    assert_eq!(number(&judged, "exact_match"), 1.0);
}
