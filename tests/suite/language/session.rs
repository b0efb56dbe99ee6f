//! A session's KV cache, seed and tools.

use serde_json::json;
use tilegrad::models::{Chat, Message, Reply, ReplyOptions, Session};
use tilegrad::nn::Layer;
use tilegrad::{Device, Result, Tensor};

use super::model;
use super::tokenizer::bytes_with;
use crate::outcomes::assert_fails;

const TEMPLATE: &str = "{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}\
    {% for m in messages %}{{ m.role[0] }}{{ m.content }}.{% endfor %}{% if add_generation_prompt %}a{% endif %}";

fn session(template: &str) -> Result<Session> {
    let model = model(json!({ "vocab_size": 256, "max_position_embeddings": 40 }), &Device::cpu())?;
    let (tokenizer, _) = bytes_with(json!({ "chat_template": template }))?;
    Ok(Session::new(model, tokenizer))
}

fn finished(mut reply: Reply) -> Result<Reply> {
    reply.by_ref().collect::<Result<String>>()?;
    Ok(reply)
}

fn prompt_text(reply: &Reply) -> String {
    reply.prompt.iter().map(|&byte| char::from(byte as u8)).collect()
}

#[test]
fn a_repetition_penalty_and_a_cached_prefix_choose_as_whole_passes_do() -> Result<()> {
    let session = session(TEMPLATE)?;
    let penalty = 1.8_f32;
    let options = ReplyOptions {
        tokens: 8,
        temperature: Some(0.0),
        repetition_penalty: Some(penalty.into()),
        ..ReplyOptions::default()
    };
    for (prompt, cached) in [("cad", 0), ("cadae", 3), ("ca", 1)] {
        let reply = finished(session.generate(prompt, &options)?)?;
        assert!((cached..prompt.len()).contains(&reply.cached_tokens), "{reply:?}");
        assert_eq!(reply.new_tokens.len(), 8);
        let mut text = reply.prompt.clone();
        for &token in &reply.new_tokens {
            let logits = session.model().forward(&Tensor::new([&text], session.model().device())?)?;
            let logits = logits.select(1, -1)?.to_vec::<f32>()?;
            let worth = |token: i32| match logits[token as usize] {
                logit if text.contains(&token) => (logit / penalty).min(logit * penalty),
                logit => logit,
            };
            assert_eq!(Some(token), (0..256).max_by(|&a, &b| worth(a).total_cmp(&worth(b))));
            text.push(token);
        }
    }
    Ok(())
}

#[test]
fn draws_continue_from_reply_to_reply_unless_a_seed_is_given() -> Result<()> {
    let session = session(TEMPLATE)?;
    let draw = |seed| {
        let options = ReplyOptions { tokens: 12, temperature: Some(5.0), seed, ..ReplyOptions::default() };
        Ok::<_, tilegrad::Error>(finished(session.generate("a", &options)?)?.new_tokens.clone())
    };
    let first = draw(Some(1))?;
    assert_ne!(draw(None)?, first);
    assert_eq!(draw(Some(1))?, first);
    Ok(())
}

#[test]
fn two_replies_at_once_do_not_disturb_each_other() -> Result<()> {
    let session = session(TEMPLATE)?;
    let options = ReplyOptions { tokens: 6, temperature: Some(0.0), ..ReplyOptions::default() };
    let alone = |prompt| Ok::<_, tilegrad::Error>(finished(session.generate(prompt, &options)?)?.new_tokens.clone());
    let expected = [alone("one")?, alone("other")?];
    let mut first = session.generate("one", &options)?;
    let mut second = session.generate("other", &options)?;
    while first.next().and(second.next()).transpose()?.is_some() {}
    assert_eq!([first.new_tokens.clone(), second.new_tokens.clone()], expected);
    Ok(())
}

#[test]
fn tools_reach_the_template_and_a_full_context_drops_whole_exchanges() -> Result<()> {
    let turns =
        [("system", "S"), ("user", "first question"), ("assistant", "call"), ("tool", "42"), ("assistant", "so")];
    let mut chat = Chat::from(&turns.map(|(role, text)| Message::new(role, text))[..]);
    chat.messages.push(Message::new("user", "next"));
    chat.variables.insert("tools".into(), json!([{ "name": "sum" }]));
    let options = ReplyOptions { tokens: 2, ..ReplyOptions::default() };
    let reply = session(TEMPLATE)?.chat(&chat, &options)?;
    assert_eq!((&*prompt_text(&reply), reply.dropped_messages), ("[sum]sS.unext.a", 4));

    let without_tools = "{% for m in messages %}{{ m.content }}{% endfor %}";
    assert_fails(session(without_tools)?.chat(&chat, &options), "leaves out `tools`, such as sum");
    Ok(())
}

#[test]
fn keys_that_longrope_rotated_for_a_long_text_do_not_serve_a_short_one() -> Result<()> {
    let longrope = json!({ "type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [9, 7, 5, 3] });
    let changes = json!({
        "model_type": "phi3", "vocab_size": 256, "pad_token_id": null, "rope_scaling": longrope,
        "max_position_embeddings": 64, "original_max_position_embeddings": 16,
    });
    let session = Session::new(model(changes, &Device::cpu())?, bytes_with(json!({}))?.0);
    let reply = |tokens| {
        let options = ReplyOptions { tokens, temperature: Some(0.0), ..ReplyOptions::default() };
        finished(session.generate("Once upon", &options)?)
    };
    let short = reply(6)?;
    assert_eq!(reply(20)?.cached_tokens, 8);
    let again = reply(6)?;
    assert_eq!((again.cached_tokens, &again.new_tokens), (0, &short.new_tokens));
    session.clear_cache();
    assert_eq!(reply(6)?.cached_tokens, 0);
    Ok(())
}

#[test]
fn a_long_chat_keeps_all_the_exchanges_that_fit_and_never_renders_the_old_ones() -> Result<()> {
    let session =
        session(&format!("{{% if messages | length > 40 %}}{{{{ raise_exception('long') }}}}{{% endif %}}{TEMPLATE}"))?;
    let options = ReplyOptions { tokens: 2, ..ReplyOptions::default() };
    for exchanges in (0..12).chain([5000]) {
        let mut chat = Chat::default();
        for turn in 0..exchanges {
            chat.messages.extend([Message::new("user", (turn % 10).to_string()), Message::new("assistant", "")]);
        }
        chat.messages.push(Message::new("user", "?"));
        // Of the 38 tokens, the question takes 4 and each exchange 5.
        let dropped = exchanges - exchanges.min(6);
        let kept: String = (dropped..exchanges).map(|turn| format!("u{}.a.", turn % 10)).collect();
        let reply = session.chat(&chat, &options)?;
        assert_eq!((prompt_text(&reply), reply.dropped_messages), (kept + "u?.a", 2 * dropped));
    }
    Ok(())
}
