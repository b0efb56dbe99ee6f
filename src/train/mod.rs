//! Whole jobs: training a classifier or fine-tuning a language model, with checkpoints, and using the result.
//!
//! A [`Trainer`] runs a [`Job`]: [`Classify`], `Finetune`, or one of your own. It reports [`Event`]s, and prints nothing.
//!
//! ```
//! use tilegrad::train::{Classify, Trained, Trainer};
//! # let (folder, device) = (tempfile::tempdir().unwrap(), tilegrad::Device::cpu());
//! let outcome = Trainer::new(&device).out(&folder).settings(|run| run.epochs = Some(2)).run(&Classify::default())?;
//! assert_eq!(outcome.record.history.len(), 2);
//! assert_eq!(Trained::load(&folder, &device)?.predict(&[""; 0])?.len(), 359);
//! # Ok::<(), tilegrad::Error>(())
//! ```

mod checkpoint;
mod classifier;
mod classify;
mod confusion;
mod curve;
#[cfg(feature = "hub")]
mod encoder;
#[cfg(feature = "hub")]
mod evaluate;
#[cfg(feature = "hub")]
mod export;
#[cfg(feature = "hub")]
mod finetune;
mod fit;
mod folder;
mod format1;
#[cfg(feature = "hub")]
mod inference;
mod job;
mod learner;
mod objective;
mod plot;
mod record;
mod run;
mod settings;
mod trained;
mod trainer;

pub use classifier::{Classifier, Network};
pub use classify::Classify;
pub use confusion::Confusion;
pub use curve::Curve;
#[cfg(feature = "hub")]
pub use evaluate::Evaluation;
#[cfg(feature = "hub")]
pub use export::Export;
#[cfg(feature = "hub")]
pub use finetune::Finetune;
pub use fit::{Fit, FitChoices, Plan};
#[cfg(feature = "hub")]
pub use inference::{Inference, Work};
pub use job::{Cost, Event, Job, Setup, Task};
pub use record::{Adapters, Metrics, Record, Subject};
pub use run::{Outcome, Run};
pub use settings::{Decay, Keep, Method, Precision, Settings};
pub use trained::{Prediction, Trained};
pub use trainer::Trainer;
