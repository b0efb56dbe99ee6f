//! A language model that stays loaded, and its replies.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tilegrad::commands::{Frontend, LoadArgs, ReplyArgs, note_dropped, note_dropped_from};
use tilegrad::data::{DataSource, Records, chat_to_answer, read_prompts};
use tilegrad::models::{self, ReplyOptions};
use tilegrad::train::Work;

use crate::{settings, worker};

#[pyclass(frozen)]
pub struct Session {
    session: models::Session,
    console: Py<PyAny>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(keywords: String, console: &Bound<PyAny>) -> PyResult<Self> {
        let session = worker::run(console, move |frontend| {
            let args: LoadArgs = settings(&keywords)?;
            if args.device.profile.is_some() {
                frontend.note("`profile` has no effect on a LanguageModel; profile `tilegrad generate`");
            }
            args.load(Work::Chat, frontend)
        })?;
        Ok(Self { session, console: console.clone().unbind() })
    }

    fn generate(&self, py: Python, prompt: String, keywords: String) -> PyResult<Reply> {
        self.start(py, keywords, move |session, options| session.generate(&prompt, options))
    }

    /// `chat` is JSON, as [`chat_to_answer`] reads it.
    fn chat(&self, py: Python, chat: String, keywords: String) -> PyResult<Reply> {
        self.start(py, keywords, move |session, options| {
            let chat = serde_json::from_str(&chat).map_err(tilegrad::Error::job)?;
            session.chat(&chat_to_answer(&chat)?, options)
        })
    }

    /// `examples` is a list in JSON, as [`read_prompts`] reads them.
    fn answer_all(&self, py: Python, examples: String, keywords: String) -> PyResult<Vec<String>> {
        let session = self.session.clone();
        worker::run(self.console.bind(py), move |frontend| {
            let examples: Vec<_> = serde_json::from_str(&examples).map_err(tilegrad::Error::job)?;
            if examples.is_empty() {
                return Ok(Vec::new());
            }
            let prompts = read_prompts(DataSource::Records(&Records::new("<prompts>", examples)))?;
            let options = settings::<ReplyArgs>(&keywords)?.over(ReplyOptions::default());
            let text_of = |answer: models::Answer| {
                note_dropped_from(&answer, frontend);
                answer.text
            };
            session.answer_all(&prompts, &options)?.map(|answer| answer.map(text_of)).collect()
        })
    }
}

impl Session {
    fn start(
        &self,
        py: Python,
        keywords: String,
        start: impl FnOnce(&models::Session, &ReplyOptions) -> tilegrad::Result<models::Reply> + Send + 'static,
    ) -> PyResult<Reply> {
        let session = self.session.clone();
        let reply = worker::run(self.console.bind(py), move |_| {
            start(&session, &settings::<ReplyArgs>(&keywords)?.over(ReplyOptions::default()))
        })?;
        Ok(Reply {
            prompt_tokens: reply.prompt.len(),
            cached_tokens: reply.cached_tokens,
            unfinished: Mutex::new(Some(reply)),
            console: self.console.clone_ref(py),
        })
    }
}

/// New text, in pieces. Each is generated when it is asked for.
#[pyclass(frozen, module = "tilegrad")]
pub struct Reply {
    /// The tokens in the prompt.
    #[pyo3(get)]
    prompt_tokens: usize,
    /// How many of those were in the KV cache already.
    #[pyo3(get)]
    cached_tokens: usize,
    /// As with a generator, it ends at an exception.
    unfinished: Mutex<Option<models::Reply>>,
    console: Py<PyAny>,
}

#[pymethods]
impl Reply {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&self, py: Python) -> PyResult<Option<String>> {
        let Some(mut reply) = self.unfinished.lock().take() else { return Ok(None) };
        let (piece, reply) =
            worker::run(self.console.bind(py), move |frontend| Ok((next_text(&mut reply, frontend)?, reply)))?;
        if piece.is_some() {
            *self.unfinished.lock() = Some(reply);
        }
        Ok(piece)
    }
}

/// The next piece that is not empty.
fn next_text(reply: &mut models::Reply, frontend: &dyn Frontend) -> tilegrad::Result<Option<String>> {
    for piece in reply.by_ref() {
        let piece = piece?;
        if !piece.is_empty() {
            return Ok(Some(piece));
        }
        tilegrad::Interrupt::check()?;
    }
    note_dropped(reply, frontend);
    Ok(None)
}
