//! For gradient checkpointing: records the mutable state that a function reads, so that its recomputation sees the
//! same.

use std::cell::RefCell;
use std::sync::Arc;

use crate::error::ensure;
use crate::tensor::tape::Step;
use crate::{Result, Tensor};

#[derive(Clone)]
pub enum Seen {
    /// A parameter's id, and its value.
    Value(u64, Tensor),
    /// Whether a module was training.
    Mode(bool),
    /// An activation that is not to be recomputed.
    Kept(Tensor),
    /// A choice that rounding could change, such as a token's experts.
    Decision(Tensor),
}

/// One run of a checkpointed function.
struct Run {
    /// Parameters with later ids were made by the function itself, anew in each run.
    start: u64,
    kind: Kind,
}

enum Kind {
    First { seen: Vec<Seen>, is_selective: bool },
    Second { seen: Arc<[Seen]>, next: usize, diverged: bool },
}

thread_local! {
    /// The outermost first.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body`, and returns what it read. If it `is_selective`, that includes the activations that are [`kept`].
pub fn recording<R>(is_selective: bool, body: impl FnOnce() -> R) -> (R, Arc<[Seen]>) {
    match run(Kind::First { seen: Vec::new(), is_selective }, body) {
        (result, Some(Kind::First { seen, .. })) => (result, seen.into()),
        (result, _) => (result, Arc::default()),
    }
}

/// Runs `body` so that its reads return what was `seen`. It is an error if it reads anything else.
pub fn replaying<R>(seen: &Arc<[Seen]>, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let (result, kind) = run(Kind::Second { seen: seen.clone(), next: 0, diverged: false }, body);
    let result = result?;
    let same = matches!(kind, Some(Kind::Second { next, diverged: false, .. }) if next == seen.len());
    ensure!(same, "a checkpointed function used other parameters or modules when it ran again");
    Ok(result)
}

fn run<R>(kind: Kind, body: impl FnOnce() -> R) -> (R, Option<Kind>) {
    /// Ends the run even after a panic.
    struct TruncateOnDrop(usize);
    impl Drop for TruncateOnDrop {
        fn drop(&mut self) {
            RUNS.with_borrow_mut(|runs| runs.truncate(self.0));
        }
    }
    let _guard = TruncateOnDrop(RUNS.with_borrow(Vec::len));
    RUNS.with_borrow_mut(|runs| runs.push(Run { start: Step::next_id(), kind }));
    let result = body();
    let finished = RUNS.with_borrow_mut(Vec::pop);
    (result, finished.map(|run| run.kind))
}

pub fn is_checkpointing() -> bool {
    RUNS.with_borrow(|runs| !runs.is_empty())
}

/// Whether the parameter `id` has already been set by the first run of the function that is running.
pub fn is_replaying_for(id: u64) -> bool {
    RUNS.with_borrow(|runs| runs.iter().any(|run| id < run.start && matches!(run.kind, Kind::Second { .. })))
}

/// The value of the parameter `id`: the `present` one, or in a second run what the first saw.
pub fn value(id: u64, present: Tensor) -> Tensor {
    if !is_checkpointing() {
        return present;
    }
    match read(Seen::Value(id, present.clone())) {
        Seen::Value(_, value) => value,
        _ => present,
    }
}

/// Whether a module is training: the `present` mode, or in a second run what the first saw.
pub fn mode(present: bool) -> bool {
    matches!(read(Seen::Mode(present)), Seen::Mode(true))
}

/// The `present` decision, or in a second run the one that the first made.
pub fn decision(present: Tensor) -> Tensor {
    match read(Seen::Decision(present.clone())) {
        Seen::Decision(decision) => decision,
        _ => present,
    }
}

/// The `present` activation, or in a second run the values that a selective first run had for it.
pub fn kept(present: Tensor) -> Tensor {
    RUNS.with_borrow_mut(|runs| match runs.last_mut().map(|run| &mut run.kind) {
        Some(Kind::First { seen, is_selective: true }) => {
            seen.push(Seen::Kept(present.detach()));
            present
        }
        Some(Kind::Second { seen, next, .. }) => match seen.get(*next) {
            Some(Seen::Kept(before)) if before.shape() == present.shape() => {
                *next += 1;
                before.with_step(present.step().cloned())
            }
            _ => present,
        },
        _ => present,
    })
}

fn read(mut answer: Seen) -> Seen {
    RUNS.with_borrow_mut(|runs| {
        // The innermost second run answers, and the first runs inside it record the answer.
        let from = runs.iter().rposition(|run| matches!(run.kind, Kind::Second { .. })).unwrap_or(0);
        for run in &mut runs[from..] {
            if matches!(answer, Seen::Value(id, _) if id > run.start) {
                continue;
            }
            match &mut run.kind {
                Kind::First { seen, .. } => seen.push(answer.clone()),
                Kind::Second { seen, next, diverged } => {
                    match seen.get(*next).filter(|before| before.answers_as(&answer)) {
                        Some(before) => answer = before.clone(),
                        None => *diverged = true,
                    }
                    *next += 1;
                }
            }
        }
        answer
    })
}

impl Seen {
    fn answers_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Value(own, _), Self::Value(other, _)) => own == other,
            (Self::Mode(_), Self::Mode(_)) => true,
            (Self::Decision(own), Self::Decision(other)) => own.shape() == other.shape(),
            _ => false,
        }
    }
}
