"""Records what transformers makes of some chats in every template that trl ships, and of some tokenizers' settings.

Usage: templates.py CASES
"""

import importlib.util
import json
import re
import sys
from datetime import date
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells <b>today's</b> weather & wind, in °C",
        "parameters": {
            "type": "object",
            "properties": {"town": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "How long"}},
            "required": ["town"],
        },
    },
}
CALL = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": {"town": "Zürich", "days": 2}}}
ROLES = {"S": "system", "U": "user", "A": "assistant", "T": "tool"}
# The Rust test gives the templates the same day, so that midnight cannot come between the two.
CLOCK = {"strftime_now": date(2025, 3, 14).strftime}


def turns(letters: str) -> list[dict[str, Any]]:
    """Each text says who has written it, so that a mask can be judged by the text that it covers."""
    return [{"role": ROLES[letter], "content": f"{letter}{letter}{letter}{at}é."} for at, letter in enumerate(letters)]


def chats() -> list[dict[str, Any]]:
    thinking, calling, in_parts = turns("UA"), turns("UATA"), turns("UA")
    thinking[1]["reasoning_content"] = "AAAthought"
    calling[1] = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    calling[2] |= {"tool_call_id": CALL["id"], "name": "weather"}
    for message in in_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    plain = [{"messages": messages} for messages in [turns("UA"), turns("SUA"), turns("SUAUAUA"), thinking, in_parts]]
    return [*plain, {"messages": calling, "tools": [TOOL]}]


def save(folder: Path, tokenizer: Tokenizer, config: dict[str, Any]) -> Any:
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return AutoTokenizer.from_pretrained(folder)


def added(tokens: list[str], first: int) -> dict[str, Any]:
    return {str(first + at): {"content": token, "special": True, "normalized": False} for at, token in enumerate(tokens)}


def record_template(path: Path, folder: Path) -> None:
    source = path.read_text()
    tags = sorted({"<s>", "</s>", *re.findall(r"<[|｜][^\s<>'\"{}]+[|｜]>|</?[a-z_]+>|\[/?[A-Z_]+\]", source)})
    inner = Tokenizer(models.BPE({letter: at for at, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source, "added_tokens_decoder": added(tags, 256)}
    tokenizer, cases = save(folder, inner, config | {"tokenizer_class": "PreTrainedTokenizerFast"}), []
    has_blocks = re.search(r"\{%-?\s*generation\s*-?%\}", source) is not None
    for chat in chats():
        messages, tools = chat["messages"], chat.get("tools")
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **CLOCK)
            found = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=has_blocks, **CLOCK)
        except Exception:  # noqa: BLE001, S112 - a template may refuse a chat in any way
            continue
        said = re.findall(r"[SUAT]{3}\w+", json.dumps(messages, ensure_ascii=False)) + ["Zürich"] * bool(tools)
        is_whole = all(word in text for word in said) and not re.search(r"type.: .text", text)
        cases.append(chat | {"ids": found["input_ids"], "mask": found.get("assistant_masks"), "is_whole": is_whole})
    (folder / "chats.json").write_text(json.dumps(cases))


def record_settings(cases: Path) -> None:
    """Llama 2's tokenizer.json under each of its settings, beside a map of special tokens that has gone stale."""
    vocabulary = {token: at for at, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.add_special_tokens(["<unk>", "<s>", "</s>"])
    listed = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<end>", "added_tokens_decoder": added(["<unk>", "<s>", "</s>"], 0) | added(["<end>"], 8)}
    for at, more in enumerate([{"legacy": False}, {"legacy": True}, {"legacy": False, "add_prefix_space": False}]):
        folder = cases / f"settings{at}"
        save(folder, inner, listed | more)
        (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        texts = {text: tokenizer.encode(text, add_special_tokens=False) for text in ["a b", "<s>a</s>b<end> a", " a"]}
        (folder / "texts.json").write_text(json.dumps({"texts": texts, "end": tokenizer.eos_token_id}))


if __name__ == "__main__":
    trl: Any = importlib.util.find_spec("trl")
    for template in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        record_template(template, Path(sys.argv[1], template.stem))
    record_settings(Path(sys.argv[1]))
