//! Chat templates and tokenizers' settings, against what `tests/pytorch/templates.py` has recorded of `transformers`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tilegrad::Result;
use tilegrad::models::{Chat, Example, Message, Tokenizer};

fn read(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn chat_of(case: &Value) -> Chat {
    let message = |given: &Value| {
        let mut message = Message::new(given["role"].as_str().unwrap(), given["content"].as_str().unwrap_or_default());
        message.parts = given["content"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|part| part["text"].as_str().unwrap().into())
            .collect();
        message.fields = given.as_object().unwrap().clone();
        message.fields.retain(|name, _| name != "role" && name != "content");
        message
    };
    let variables = case.get("tools").map(|tools| ("tools".to_owned(), tools.clone())).into_iter().collect();
    Chat { messages: case["messages"].as_array().unwrap().iter().map(message).collect(), variables }
}

fn text_of(tokenizer: &Tokenizer, examples: &[Example], only_answers: bool) -> Result<String> {
    let tokens = examples.iter().flat_map(|example| example.tokens.iter().zip(&example.is_answer));
    tokenizer
        .decode(&tokens.filter(|(_, counts)| **counts || !only_answers).map(|(&token, _)| token).collect::<Vec<_>>())
}

/// What is wrong, if anything. Where `transformers` loses some of the text, we must keep it all or say so.
fn fault(tokenizer: &Tokenizer, case: &Value) -> Result<Option<String>> {
    let chat = chat_of(case);
    let is_whole = case["is_whole"] == true;
    let examples = match tokenizer.chat_examples(&chat, usize::MAX) {
        Ok(examples) => examples,
        Err(error) => return Ok((is_whole || !error.to_string().contains("leaves out")).then(|| error.to_string())),
    };
    let all = text_of(tokenizer, &examples, false)?;
    let learnt = text_of(tokenizer, &examples, true)?;
    let texts = || {
        chat.messages
            .iter()
            .map(|message| message.content.clone() + &message.parts.concat())
            .filter(|text| !text.is_empty())
    };
    let mask: Vec<u8> = examples[0].is_answer.iter().map(|&counts| counts.into()).collect();
    Ok(if is_whole && json!(examples[0].tokens) != case["ids"] {
        Some(format!(
            "{all:?} is not {:?}",
            tokenizer.decode(&serde_json::from_value::<Vec<i32>>(case["ids"].clone()).unwrap())?
        ))
    } else if is_whole && !case["mask"].is_null() {
        (json!(mask) != case["mask"]).then(|| format!("the mask is on {learnt:?}"))
    } else {
        let is_right =
            |text: String| all.contains(&text) && learnt.matches(&text).count() == usize::from(text.starts_with('A'));
        let has_call = case.get("tools").is_none() || learnt.contains("Zürich");
        (!texts().all(is_right) || !has_call || learnt.contains("user\n"))
            .then(|| format!("it learns {learnt:?} of {all:?}"))
    })
}

/// What is wrong with the prompts of a model that is trained on a plain chat, if anything.
fn fault_after_training(tokenizer: &Tokenizer) -> Result<Option<String>> {
    let turns = [("user", "U1"), ("assistant", "A1"), ("user", "U2"), ("assistant", "A2")];
    let chat = Chat::from(&turns.map(|(role, text)| Message::new(role, text))[..]);
    let fitted = tokenizer.fitted_to(&[&chat]);
    let tokenizer = fitted.as_ref().unwrap_or(tokenizer);
    // Some templates take only text in parts.
    let Ok(examples) = tokenizer.chat_examples(&chat, usize::MAX) else { return Ok(None) };
    for count in [1, 3] {
        let prompt = tokenizer.chat_prompt(&chat.messages[..count])?;
        if !examples.iter().any(|example| example.tokens.starts_with(&prompt)) {
            let shown = text_of(tokenizer, &examples, false)?;
            return Ok(Some(format!("the prompt {:?} is not in {shown:?}", tokenizer.decode(&prompt)?)));
        }
    }
    Ok(None)
}

#[test]
#[ignore = "needs transformers and trl"]
fn ids_and_masks_are_those_of_transformers() -> Result<()> {
    let cases = std::env::var("TEMPLATE_CASES").expect("TEMPLATE_CASES names the folder that templates.py recorded");
    let mut count = 0;
    let mut faults = Vec::new();
    for folder in fs::read_dir(cases)?.map(|entry| entry.unwrap().path()) {
        let tokenizer = Tokenizer::load(&folder)?.on_date("2025-03-14")?;
        let name = folder.file_name().unwrap().display().to_string();
        for (number, case) in
            read(&folder.join("chats.json")).iter().flat_map(|chats| chats.as_array().unwrap()).enumerate()
        {
            faults.extend(fault(&tokenizer, case)?.map(|fault| format!("{name} {number}: {fault}")));
            count += 1;
        }
        faults.extend(fault_after_training(&tokenizer)?.map(|fault| format!("{name}: {fault}")));
        if let Some(expected) = read(&folder.join("texts.json")) {
            assert_eq!(json!(tokenizer.special_token("eos_token")), expected["end"], "{name}");
            for (text, ids) in expected["texts"].as_object().unwrap() {
                assert_eq!(json!(tokenizer.encode(text)?), *ids, "{name}: {text}");
            }
        }
    }
    println!("{count} chats");
    assert!(count > 100 && faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    Ok(())
}
