//! Harmony, gpt-oss's chat format. An answer is a series of messages, each on a channel: its reasoning is on `analysis`, its tool calls
//! on `commentary`, and what it says on `final`.

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub const FINAL: &str = "<|channel|>final<|message|>";
const MESSAGE_END: &str = "<|end|>";

/// They frame a plain chat, and also divide one answer.
pub const TAGS: [&str; 5] = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", MESSAGE_END];

pub fn is_used_by(template: &str) -> bool {
    template.contains(FINAL)
}

/// The reasoning of a reply in this format, and the rest: its final message, or else any tool call. It may have been cut off.
pub fn split(reply: &str) -> Option<(&str, &str)> {
    let analysis = reply.split_once(ANALYSIS).map(|(_, after)| after.split_once(MESSAGE_END).unwrap_or((after, "")));
    match (analysis, reply.rsplit_once(FINAL)) {
        (Some((thought, _)), Some((_, answer))) => Some((thought, answer)),
        (None, Some((_, answer))) => Some(("", answer)),
        (Some((thought, _)), None) => Some((thought, tool_call(reply))),
        (None, None) => None,
    }
}

/// The last message of a reply, unless that is reasoning.
fn tool_call(reply: &str) -> &str {
    let last = reply.rsplit_once("<|start|>assistant").map_or(reply, |(_, last)| last);
    if last.contains(ANALYSIS) { "" } else { last }
}
