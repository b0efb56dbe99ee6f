//! The outcome of a check that may not be known yet. Values carry the verdicts of all that led to them.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::Result;

#[derive(Clone)]
pub struct Verdict(Arc<Shared<BoxFuture<'static, Result<()>>>>);

impl Verdict {
    /// `None` if the check has already passed.
    pub fn of(check: impl Future<Output = Result<()>> + Send + 'static) -> Option<Self> {
        let verdict = Self(Arc::new(check.boxed().shared()));
        (!matches!(verdict.peek(), Some(Ok(())))).then_some(verdict)
    }

    pub fn peek(&self) -> Option<Result<()>> {
        self.wait().now_or_never()
    }

    pub fn wait(&self) -> impl Future<Output = Result<()>> + use<> {
        (*self.0).clone()
    }

    /// Adds to `list` the verdicts of `more` that it lacks.
    pub fn merge(list: &mut Vec<Self>, more: &[Self]) {
        for verdict in more {
            if !list.iter().any(|known| Arc::ptr_eq(&known.0, &verdict.0)) {
                list.push(verdict.clone());
            }
        }
    }

    /// The verdicts that still matter: the first that has failed, or else all the undecided ones.
    pub fn open(verdicts: &[Self]) -> Vec<Self> {
        let mut open = Vec::new();
        for verdict in verdicts {
            match verdict.peek() {
                Some(Ok(())) => {}
                Some(Err(_)) => return vec![verdict.clone()],
                None => open.push(verdict.clone()),
            }
        }
        open
    }
}
