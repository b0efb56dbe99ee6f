//! The rules by which data becomes tokens, where releases differ.

use serde::{Deserialize, Serialize};

/// The rules by which a run's examples were tokenised. The default is this release's, in which all of them hold.
///
/// A run records them and resumes by them, so that a later release gives it the tokens that it began with.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tokenization {
    /// A chat starts with the BOS token if a GGUF file says to add one, even where its template writes none.
    pub starts_gguf_chats_with_bos: bool,
    /// What a GGUF file leaves unsaid of its tokenizer, such as Qwen's NFC, follows from the rest of the file.
    pub completes_gguf_tokenizers: bool,
    /// Templates such as `tool_use` are read from a GGUF file and from `additional_chat_templates/`.
    pub reads_named_templates: bool,
    /// The chat template is [fitted](super::Tokenizer::fitted_to) to the chats.
    pub fits_template_to_chats: bool,
    /// The tokenizer files beside the adapters that a run continues replace the model's.
    pub uses_tokenizer_of_adapters: bool,
    /// Each piece of a plain text starts with the BOS token, if the tokenizer adds one.
    pub starts_pieces_with_bos: bool,
    /// A `text` example that is longer than the context is split into pieces, and not truncated.
    pub splits_documents: bool,
    /// A JSON number that stands for a text keeps its spelling: `1.50` is not `1.5`.
    pub keeps_number_spelling: bool,
    /// An example whose `label` marks its answer as bad is skipped.
    pub skips_bad_answers: bool,
    /// A chat that its template splits by answer is still one example, whose parts share their prefixes.
    pub joins_split_chats: bool,
    /// Past 64 MiB, examples are tokenised as they are used, and documents are cut by their bytes.
    pub reads_large_data_lazily: bool,
}

impl Default for Tokenization {
    fn default() -> Self {
        Self {
            starts_gguf_chats_with_bos: true,
            completes_gguf_tokenizers: true,
            reads_named_templates: true,
            fits_template_to_chats: true,
            uses_tokenizer_of_adapters: true,
            starts_pieces_with_bos: true,
            splits_documents: true,
            keeps_number_spelling: true,
            skips_bad_answers: true,
            joins_split_chats: true,
            reads_large_data_lazily: true,
        }
    }
}
