//! Running a job on a thread of its own, while the calling thread shows its progress and watches for Ctrl-C.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use serde_json::{Value, json};
use tilegrad::Interrupt;
use tilegrad::commands::{Bar, Frontend, printable};

use crate::errors::exception;

/// How long Ctrl-C may go unseen, and the least time between two drawings of a bar.
const TICK: Duration = Duration::from_millis(50);
/// How long an interrupted job is waited for. One that is stuck, as on a silent network, ends alone.
const PATIENCE: Duration = Duration::from_secs(1);
/// As large as a main thread's, since templates and shader compilers recurse.
const STACK_BYTES: usize = 8 << 20;

/// What a job sends to Python's `Console`. Each is the method of that name.
enum Message {
    Note(String),
    Print(String),
    Progress(Option<Bar>),
    /// The job waits until `handled` is dropped, so that an exception from `on_step` stops it at this step.
    Stepped {
        news: Value,
        handled: Sender<()>,
    },
}

#[derive(Default)]
struct Shared {
    interrupt: Interrupt,
    /// Whether a run is to save and end after its step.
    wants_to_stop: AtomicBool,
    is_training: AtomicBool,
}

/// The job's end of the channel. Nobody listens to a job that has been given up on, so sending may fail.
struct Relay {
    sender: Sender<Message>,
    shared: Arc<Shared>,
    last_bar: Cell<Option<Instant>>,
}

impl Frontend for Relay {
    fn note(&self, text: &str) {
        let _ = self.sender.send(Message::Note(text.into()));
    }

    fn print(&self, line: &str) -> io::Result<()> {
        let _ = self.sender.send(Message::Print(line.into()));
        Ok(())
    }

    fn progress(&self, bar: Option<Bar>) {
        if bar.is_none() || self.last_bar.get().is_none_or(|drawn| drawn.elapsed() >= TICK) {
            self.last_bar.set(bar.is_some().then(Instant::now));
            let _ = self.sender.send(Message::Progress(bar));
        }
    }

    fn training_begins(&self) {
        self.shared.is_training.store(true, SeqCst);
    }

    fn stepped(&self, news: Value) {
        let (handled, wait) = channel();
        let _ = self.sender.send(Message::Stepped { news, handled });
        let _ = wait.recv();
    }

    fn wants_to_stop(&self) -> bool {
        self.shared.wants_to_stop.load(SeqCst)
    }
}

/// Runs `job`, and shows what it tells on `console`. After an exception in Python it is stopped, and that is raised once
/// a run has saved.
pub fn run<T: Send + 'static>(
    console: &Bound<PyAny>,
    job: impl FnOnce(&dyn Frontend) -> tilegrad::Result<T> + Send + 'static,
) -> PyResult<T> {
    send_warnings_to_consoles();
    let py = console.py();
    let (sender, receiver) = channel();
    let shared = Arc::new(Shared::default());
    let relay = Relay { sender, shared: shared.clone(), last_bar: Cell::new(None) };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        WARNINGS.set(Some(relay.sender.clone()));
        let result = relay.shared.interrupt.watch(|| job(&relay));
        WARNINGS.set(None);
        result
    })?;

    let raised = attend(console, receiver, &shared);
    let cleared = console.call_method1("progress", (None::<String>,));
    let raised = raised?;
    let result = py.detach(|| thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let Some(raised) = raised.or(cleared.err()) else { return result.map_err(|error| exception(&error)) };
    // A run's failure to save matters, but not an error that is only the effect of the interrupt.
    if let Err(error) = &result
        && !shared.interrupt.is_raised()
    {
        raised.set_cause(py, Some(exception(error)));
    }
    Err(raised)
}

/// Shows the job's messages until it ends, and gives the first exception. It is an error if the job is given up on.
fn attend(console: &Bound<PyAny>, mut receiver: Receiver<Message>, shared: &Shared) -> PyResult<Option<PyErr>> {
    let py = console.py();
    let mut raised = None;
    let mut interrupted_at: Option<Instant> = None;
    loop {
        let receiver = &mut receiver;
        let message = match py.detach(move || receiver.recv_timeout(TICK)) {
            Ok(message) => Some(message),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return Ok(raised),
        };
        let shown = match &message {
            Some(Message::Stepped { .. }) if raised.is_some() => Ok(()),
            Some(message) => show(console, message),
            None => Ok(()),
        };
        if let Err(error) = shown.and_then(|()| py.check_signals()) {
            shared.wants_to_stop.store(true, SeqCst);
            // A run finishes its step and saves, unless it is asked twice.
            if raised.is_some() || !shared.is_training.load(SeqCst) {
                shared.interrupt.raise();
                interrupted_at.get_or_insert_with(Instant::now);
            }
            raised.get_or_insert(error);
        }
        if let Some(error) = raised.take_if(|_| interrupted_at.is_some_and(|at| at.elapsed() > PATIENCE)) {
            return Err(error);
        }
    }
}

fn show(console: &Bound<PyAny>, message: &Message) -> PyResult<()> {
    match message {
        Message::Note(text) => console.call_method1("note", (printable(text),)),
        Message::Print(line) => console.call_method1("print", (printable(line),)),
        Message::Progress(bar) => console.call_method1("progress", (bar.as_ref().map(|bar| json!(bar).to_string()),)),
        Message::Stepped { news, handled: _handled } => console.call_method1("stepped", (news.to_string(),)),
    }
    .map(drop)
}

thread_local! {
    /// Where the log of this thread's job goes.
    static WARNINGS: RefCell<Option<Sender<Message>>> = const { RefCell::new(None) };
}

/// The log, as notes. A notebook does not show the process's own standard error.
struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        let note = Message::Note(text.trim_end().into());
        let is_sent = WARNINGS.with_borrow(|sender| sender.as_ref().is_some_and(|sender| sender.send(note).is_ok()));
        if !is_sent {
            io::stderr().write_all(printable(&text).as_bytes())?;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn send_warnings_to_consoles() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let mut logger = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("tilegrad=warn"));
        // The command may have run in this process, and installed its own.
        let _ = logger.target(env_logger::Target::Pipe(Box::new(Log))).try_init();
    });
}
