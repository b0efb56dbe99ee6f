//! What a chat template is given, what it may do, and which of its tokens are learnt.

use serde_json::json;
use tilegrad::Result;
use tilegrad::models::{Chat, Message, Tokenizer};

use super::tokenizer::{answers, bytes_with};
use crate::outcomes::assert_fails;

fn with_template(template: &str) -> Tokenizer {
    bytes_with(json!({ "chat_template": template, "eos_token": "$" })).unwrap().0
}

/// From turns such as `u:hello`, between bars.
fn chat(turns: &str) -> Chat {
    let turn = |turn: &str| {
        let role = ["system", "user", "assistant", "human"].into_iter().find(|role| role.starts_with(&turn[..1]));
        Message::new(role.unwrap(), &turn[2..])
    };
    Chat { messages: turns.split('|').map(turn).collect(), ..Chat::default() }
}

/// Each example's text, and then what is learnt of it.
fn lessons(tokenizer: &Tokenizer, chat: &Chat) -> Result<Vec<String>> {
    let examples = tokenizer.chat_examples(chat, usize::MAX)?;
    examples.iter().map(|example| Ok(format!("{} {}", tokenizer.decode(&example.tokens)?, answers(example)))).collect()
}

const PLAIN: &str = "{% for m in messages if m.role != 'human' %}{{ m.role[0] }}:{{ m.content }}${% endfor %}\
    {% if add_generation_prompt %}a:{% endif %}";

#[test]
fn a_system_text_that_is_written_only_into_the_last_question_is_before_each_answer() -> Result<()> {
    let tokenizer = with_template(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }} {% endif %}\
         {{ m.content }}]{% else %}{{ m.content }}${% endif %}{% endfor %}",
    );
    let taught = lessons(&tokenizer, &chat("s:be|u:1|a:one|u:2|a:two"))?;
    assert_eq!(taught, ["[be 1]one$ ......one$", "[1]one$[be 2]two$ .............two$"]);
    Ok(())
}

#[test]
fn reasoning_is_in_loss_where_the_template_writes_it_and_is_never_dropped() -> Result<()> {
    let template = |keeps: &str| {
        with_template(
            &PLAIN.replace("m.content", &format!("m.content if {keeps} else m.content.split('</think>')[-1]")),
        )
    };
    let thinking = chat("u:1|a:x</think>y|u:2|a:v</think>w");
    let taught = lessons(&template("loop.last"), &thinking)?;
    assert_eq!(taught, ["u:1$a:x</think>y$ ......x</think>y$", "u:1$a:y$u:2$a:v</think>w$ ..............v</think>w$"]);
    assert_fails(lessons(&template("false"), &thinking), "leaves out the reasoning");

    let plain = with_template(PLAIN);
    let mut with_more = chat("u:1|a:y");
    assert_fails(lessons(&plain, &chat("h:1|a:y")), "leaves out the text of message 1, whose role is `human`");
    assert_fails(plain.chat_prompt(&chat("h:1|u:2").messages), "leaves out the text of message 1");
    with_more.variables.insert("tools".into(), json!([{ "name": "clock" }]));
    assert_fails(lessons(&plain, &with_more), "leaves out `tools`, such as clock");
    with_more.messages[1].fields.insert("reasoning_content".into(), json!("so"));
    assert_fails(lessons(&plain, &with_more), "reasoning_content");
    Ok(())
}

#[test]
fn generation_blocks_are_the_mask_but_for_turns_that_are_not_learnt() -> Result<()> {
    let tokenizer = with_template(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}\n  {%- generation %}\n<{{ m.content }}\
         {%- endgeneration -%} >{% endif %}{% endfor %}",
    );
    let mut turns = chat("u:1|a:x|u:2|a:y");
    assert_eq!(lessons(&tokenizer, &turns)?, ["1<x>2<y> .<x..<y."]);
    turns.messages[1].is_in_loss = false;
    assert_eq!(lessons(&tokenizer, &turns)?, ["1<x>2<y> .....<y."]);
    Ok(())
}

#[test]
fn a_template_writes_values_as_python_does() -> Result<()> {
    for (expression, right) in [
        (
            r#"{"z": "<é>'&", "a": [1, 2.0, none, true, 1e-7]} | tojson"#,
            r#"{"z": "<é>'&", "a": [1, 2.0, null, true, 1e-07]}"#,
        ),
        (r#"{"b": [1], "a": {}} | tojson(indent=1, sort_keys=true)"#, "{\n \"a\": {},\n \"b\": [\n  1\n ]\n}"),
        (r#"["é", 1] | tojson(ensure_ascii=true, separators=(",", ":"))"#, r#"["\u00e9",1]"#),
        (r#"[none is iterable, "a" is iterable, {"k": "it's"}, none]"#, r#"[False, True, {'k': "it's"}, None]"#),
        (
            "strftime_now('%a %A %-d %e %b %B %y %j %U %I:%M %p %f %z%%z')",
            "Sun Sunday 2  2 Mar March 25 061 09 12:00 AM 000000 %z",
        ),
        ("strftime_now('%c|%x|%X|%F')", "Sun Mar  2 00:00:00 2025|03/02/25|00:00:00|2025-03-02"),
    ] {
        let tokenizer = with_template(&format!("{{{{ {expression} }}}}")).on_date("2025-03-02")?;
        assert_eq!(tokenizer.decode(&tokenizer.chat_prompt(&[])?)?, right);
    }
    Ok(())
}

#[test]
fn a_template_that_loops_or_grows_without_end_is_refused() {
    let looping = |body: &str| {
        format!("{{% for i in range(99999) %}}{{% for j in range(9999) %}}{body}{{% endfor %}}{{% endfor %}}")
    };
    let start = "{% set ns = namespace(s='ab', l=[1]) %}";
    for (template, cause) in [
        (looping(""), "it runs too long"),
        (looping(&"x".repeat(999)), "it writes too much text"),
        (start.to_owned() + &looping("{% set ns.s = ns.s ~ ns.s %}"), "it builds too much text"),
        (start.to_owned() + &looping("{% set ns.s = ns.s.replace('a', 'aa') %}"), "it builds too much text"),
        (start.to_owned() + &looping("{% set ns.l = ns.l + ns.l %}"), "it builds too much text"),
        (start.to_owned() + &looping("{% set s %}{{ ns.s }}{{ ns.s }}{% endset %}{% set ns.s = s %}"), "too much text"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('ab') }}".into(), "it builds too much text"),
    ] {
        assert_fails(with_template(&template).chat_prompt(&[]), cause);
    }
}

#[test]
fn a_long_chat_has_every_answer_found() -> Result<()> {
    let example = with_template(PLAIN).chat_example(&chat(&["u:a|a:a"; 2000].join("|")).messages)?;
    assert!(answers(&example) == "......a$".repeat(2000));
    Ok(())
}

#[test]
fn a_switch_that_the_template_takes_out_of_the_system_text_is_no_lost_text() -> Result<()> {
    let tokenizer =
        with_template(&PLAIN.replace("m.content", "m.content.replace('/no_think', '').rstrip() or 'usual'"));
    assert_eq!(lessons(&tokenizer, &chat("s:be /no_think|u:1|a:y"))?, ["s:be$u:1$a:y$ ...........y$"]);
    assert_eq!(lessons(&tokenizer, &chat("s:/no_think|u:1|a:y"))?, ["s:usual$u:1$a:y$ ..............y$"]);
    Ok(())
}
