//! Rewards: how good a model's answer is, as a number.

mod built_in;
mod command;

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use command::RewardCommand;
#[cfg(feature = "cli")]
pub(crate) use command::kill_reward_commands;

use crate::data::Question;
use crate::error::require;
use crate::setting::{COLUMNS, REWARD, REWARD_TIMEOUT};
use crate::{Error, Interrupt, Result};

const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A model's answer to a question.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The example, with its expected answer and its other fields.
    pub question: Arc<Question>,
    /// The text that the model wrote.
    pub completion: String,
    /// Its tokens, with any stop token.
    pub tokens: Vec<i32>,
}

type RewardFunction = dyn Fn(&[Sample]) -> Result<Vec<f64>> + Send + Sync;

/// A score for each [`Sample`]. The three that are built in give 1 or 0, against the example's [answer](Question::answer), and pass
/// over any reasoning.
///
/// ```
/// let is_short = tilegrad::train::Reward::each(|sample| f64::from(sample.completion.len() < 80));
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub enum Reward {
    /// The texts are the same, but for white space at their ends.
    Exact,
    /// The last number in each is the same.
    Number,
    /// The completion is the answer's JSON, in any layout and with or without a code fence.
    Json,
    /// A program and its arguments, which are split into words as a shell would. It is started once. For each sample it reads a line of
    /// JSON, with the example's fields and `completion`, and writes a number on a line.
    Command(String),
    /// It is given many samples at once, on a thread of its own.
    Function(Arc<RewardFunction>),
}

impl Reward {
    /// A [`Function`](Self::Function) that scores one sample at a time.
    pub fn each(score: impl Fn(&Sample) -> f64 + Send + Sync + 'static) -> Self {
        Self::Function(Arc::new(move |samples| Ok(samples.iter().map(&score).collect())))
    }

    /// One that is built in, by its [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        [Self::Exact, Self::Number, Self::Json].into_iter().find(|reward| reward.name().eq_ignore_ascii_case(name))
    }

    /// Such as `exact` or `command`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Number => "number",
            Self::Json => "json",
            Self::Command(_) => "command",
            Self::Function(_) => "function",
        }
    }
}

impl fmt::Debug for Reward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reward({})", self.name())
    }
}

/// The sum of some rewards, whose commands are running. They end when it is dropped.
pub struct Rewards {
    scorers: Vec<Scorer>,
    timeout: Duration,
}

enum Scorer {
    BuiltIn(built_in::Check),
    Command(RewardCommand),
    Function(Arc<RewardFunction>),
}

impl Rewards {
    /// `timeout` is the longest wait for a command's line or for a function's result: by default a minute.
    pub fn start(rewards: &[Reward], timeout: Option<Duration>) -> Result<Self> {
        let start = |reward: &Reward| {
            Ok(match reward {
                Reward::Exact => Scorer::BuiltIn(built_in::exact),
                Reward::Number => Scorer::BuiltIn(built_in::number),
                Reward::Json => Scorer::BuiltIn(built_in::json),
                Reward::Command(line) => Scorer::Command(RewardCommand::start(line)?),
                Reward::Function(function) => Scorer::Function(function.clone()),
            })
        };
        Ok(Self {
            scorers: rewards.iter().map(start).collect::<Result<_>>()?,
            timeout: timeout.unwrap_or(USUAL_TIMEOUT),
        })
    }

    /// Whether there is no reward.
    pub fn is_empty(&self) -> bool {
        self.scorers.is_empty()
    }

    /// Fails if a built-in reward cannot use the answer that `question` has.
    pub fn check(&self, question: &Question) -> Result<()> {
        for scorer in &self.scorers {
            if let Scorer::BuiltIn(check) = scorer {
                is_right(*check, question, "")?;
            }
        }
        Ok(())
    }

    /// A finite number for each of the `samples`.
    pub fn score(&mut self, samples: &[Sample]) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; samples.len()];
        for scorer in self.scorers.iter_mut().filter(|_| !samples.is_empty()) {
            let scores = match scorer {
                Scorer::BuiltIn(check) => {
                    let score = |sample: &Sample| is_right(*check, &sample.question, &sample.completion).map(f64::from);
                    samples.iter().map(score).collect::<Result<_>>()?
                }
                Scorer::Command(command) => command.score(samples, self.timeout)?,
                Scorer::Function(function) => call(function.clone(), samples.to_vec(), self.timeout)?,
            };
            let count = samples.len();
            require!(scores.len() == count, "the reward function gave {} numbers for {count} samples", scores.len());
            for ((sum, score), sample) in sums.iter_mut().zip(scores).zip(samples) {
                *sum += score;
                // Its figures are kept in f32.
                let place = &sample.question.location;
                require!(
                    sum.abs() < 1e30,
                    "the reward is {sum:e} for a sample of {place}, and must be a finite number"
                );
            }
        }
        Ok(sums)
    }
}

fn is_right(check: built_in::Check, question: &Question, completion: &str) -> Result<bool> {
    let lacking = || {
        format!(
            "it has no `answer` for the {REWARD}, and no good completion; name its column, as in {}",
            COLUMNS.set_to("answer=solution")
        )
    };
    let outcome = question.answer.as_ref().ok_or_else(lacking).and_then(|answer| check(completion, answer));
    outcome.map_err(|cause| Error::job(format_args!("{}: {cause}", question.location)))
}

/// A function that hangs cannot be ended, so its thread is left behind.
fn call(function: Arc<RewardFunction>, samples: Vec<Sample>, timeout: Duration) -> Result<Vec<f64>> {
    let (sender, receiver) = channel();
    std::thread::Builder::new()
        .stack_size(8 << 20)
        .spawn(move || drop(sender.send(function(&samples))))
        .map_err(Error::job)?;
    match receive(&receiver, timeout)? {
        Ok(scores) => scores.map_err(|error| Error::job(format_args!("the reward function failed: {error}"))),
        Err(RecvTimeoutError::Disconnected) => Err(Error::job("the reward function panicked")),
        Err(RecvTimeoutError::Timeout) => {
            Err(Error::job(format_args!("the reward function {}", took_too_long(timeout))))
        }
    }
}

fn took_too_long(timeout: Duration) -> String {
    format!("gave no answer in {} seconds; if it needs more, raise {REWARD_TIMEOUT}", timeout.as_secs_f64())
}

/// Waits for a message. The outer error is an interrupt.
fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<Result<T, RecvTimeoutError>> {
    let start = Instant::now();
    loop {
        Interrupt::check()?;
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Err(RecvTimeoutError::Timeout) if start.elapsed() < timeout => {}
            outcome => return Ok(outcome),
        }
    }
}
