//! The trainer, on a job of one's own.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::Instant;

use serde_json::json;
use tilegrad::data::{Dataset, Examples};
use tilegrad::models::{Example, LanguageModel};
use tilegrad::nn::{
    Dropout, Layer, Linear, Lora, LoraOptions, MemoryPlan, Module, Sequential, Workload, without_adapters,
};
use tilegrad::train::{
    BatchRequest, Event, Loss, LrSchedule, MemoryOptions, Metric, OptimizerKind, Precision, Setup, Split, Task,
    TaskInfo, Trainer,
};
use tilegrad::{DType, Device, DeviceOptions, Param, Result, Tensor, no_grad};

use crate::devices::open;
use crate::outcomes::assert_fails;

struct Digits {
    layers: Sequential,
    data: Dataset,
}

fn digits(setup: &mut Setup) -> Result<Digits> {
    let layers = Sequential::new().with(Dropout::new(0.1)?).with(Linear::new(64, 10, setup.device)?);
    Ok(Digits { layers, data: Dataset::digits() })
}

impl Digits {
    fn examples(&self, split: Split) -> &Examples {
        if split == Split::Training { &self.data.train } else { &self.data.test }
    }
}

impl Task for Digits {
    type Batch = (Tensor, Tensor);

    fn model(&self) -> &dyn Module {
        &self.layers
    }

    fn training_examples(&self) -> usize {
        self.data.train.len()
    }

    fn validation_examples(&self) -> usize {
        self.data.test.len()
    }

    fn batch(&self, request: &BatchRequest) -> Result<Self::Batch> {
        let (images, labels) = self.examples(request.split).batch(request.indices, request.device)?;
        Ok((images.flatten(1)?.cast(request.dtype)?, labels))
    }

    fn loss(&self, (images, labels): &Self::Batch) -> Result<Loss> {
        let logits = self.layers.forward(images)?;
        Ok(Loss::new(logits.cross_entropy(labels)?).with_metric("accuracy", logits.argmax(-1)?.eq(labels)?))
    }

    fn info(&self) -> TaskInfo {
        TaskInfo { metrics: vec![Metric::mean("accuracy").maximised()], ..TaskInfo::default() }
    }
}

#[test]
fn steps_are_replayed_and_read_back_only_for_events() -> Result<()> {
    let device = open(&DeviceOptions::new());
    let seen = RefCell::new(Vec::new());
    let watch = || {
        seen.borrow_mut().push((device.counters(), Instant::now()));
        false
    };
    let trainer = Trainer::new(&device).stop_when(watch);
    trainer
        .settings(|run| (run.batch, run.steps, run.clip, run.schedule) = (4, Some(200), 1.0, LrSchedule::Cosine))
        .run(digits)?;
    let (early, start) = seen.borrow()[10];
    let (late, end) = seen.borrow()[198];
    // An event reads the loss and the accuracy.
    let reads_for_events = 2 * (1 + (4.0 * (end - start).as_secs_f64()) as u64);
    assert!(late.readbacks - early.readbacks <= reads_for_events, "{early:?} {late:?}");
    assert_eq!((late.plans_built, late.live_bytes), (early.plans_built, early.live_bytes));
    Ok(())
}

#[test]
fn a_run_that_is_stopped_or_loses_its_device_resumes_to_the_same_bytes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trainer = |device: &Device, name: &str| Trainer::new(device).out(folder.path().join(name));
    let device = open(&DeviceOptions::new());
    let mut steps = 0;
    let mut epochs = Vec::new();
    let count = |event: Event| {
        match event {
            Event::Stepped { steps: more, .. } => steps += more,
            Event::EpochEnded { metrics, .. } => epochs.push(metrics.clone()),
            _ => {}
        }
        Ok(())
    };
    let whole = Trainer::new(&device).out(folder.path().join("whole")).on_event(count).run(digits)?;
    assert_eq!((whole.stopped, steps, epochs), (false, 36, whole.record.history));

    let asked = Cell::new(0);
    let is_turn = |turn: usize| asked.replace(asked.get() + 1) + 1 == turn;
    let stopped = trainer(&device, "parts").stop_when(|| is_turn(5)).run(digits)?;
    assert_eq!((stopped.stopped, stopped.record.step), (true, 5));
    let lose = || {
        is_turn(17).then(|| device.as_wgpu().unwrap().0.destroy());
        false
    };
    let lost = trainer(&device, "parts").resume(true).stop_when(lose).run(digits);
    assert_fails(lost.clone(), "the device was lost");
    assert_fails(lost, "at step 12; `resume`");

    trainer(&open(&DeviceOptions::new()), "parts").resume(true).run(digits)?;
    let saved = |run: &str| fs::read(folder.path().join(run).join("checkpoint.safetensors"));
    assert!(saved("whole")? == saved("parts")?);
    assert_fails(Trainer::new(&Device::cpu()).settings(|run| run.batch = 0).run(digits), "must be 1 or more");
    Ok(())
}

#[test]
fn a_task_of_ones_own_learns_in_mixed_precision_and_reports_its_metrics() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trainer = Trainer::new(&Device::cpu()).out(&folder);
    let outcome = trainer.settings(|run| (run.lr, run.precision) = (0.05, Precision::Mixed)).run(digits)?;
    let metrics = outcome.metrics.unwrap();
    assert!(metrics.named["accuracy"] > 0.8 && metrics.named["validation_accuracy"] > 0.85, "{metrics:?}");
    let table = fs::read_to_string(folder.path().join("metrics.csv"))?;
    assert_eq!(table.lines().next(), Some("epoch,step,loss,accuracy,validation_loss,validation_accuracy"));
    assert!(table.ends_with(&format!(",{}\n", metrics.named["validation_accuracy"])), "{table}");
    Ok(())
}

/// Fits one number to lists of values. A list's weight is its length, and its batch is no pair of tensors.
struct Centre {
    centre: Param,
    metrics: Vec<Metric>,
}

const LISTS: [&[f64]; 5] = [&[1.0], &[2.0, 4.0, 6.0], &[-3.0, 0.5], &[8.0], &[1.5, 2.5, 3.5, 4.5]];

impl Task for Centre {
    type Batch = Tensor;

    fn model(&self) -> &dyn Module {
        &self.centre
    }

    fn training_examples(&self) -> usize {
        LISTS.len()
    }

    fn validation_examples(&self) -> usize {
        LISTS.len()
    }

    fn weight(&self, _: Split, index: usize) -> f64 {
        LISTS[index].len() as f64
    }

    fn batch(&self, request: &BatchRequest) -> Result<Tensor> {
        Tensor::new(Vec::from_iter(request.indices.iter().flat_map(|&index| LISTS[index]).copied()), request.device)
    }

    fn loss(&self, values: &Tensor) -> Result<Loss> {
        let errors = values.sub(self.centre.value())?;
        Ok(Loss::new(errors.square()?.mean(..)?).with_metric("error", errors.abs()?.mean(..)?))
    }

    fn info(&self) -> TaskInfo {
        TaskInfo { metrics: self.metrics.clone(), ..TaskInfo::default() }
    }
}

fn centre(metrics: Vec<Metric>) -> impl FnOnce(&mut Setup) -> Result<Centre> {
    |setup: &mut Setup| Ok(Centre { centre: Param::new(&Tensor::new(0.0, setup.device)?), metrics })
}

#[test]
fn losses_gradients_and_metrics_are_weighted_means_however_a_step_is_split() -> Result<()> {
    let values = LISTS.concat();
    let mean_of = |term: &dyn Fn(f64) -> f64| values.iter().map(|&x| term(x)).sum::<f64>() / values.len() as f64;
    let after = 0.1 * mean_of(&|x| 2.0 * x);
    for micro_batch in [None, Some(1), Some(2)] {
        let trainer = Trainer::new(&Device::cpu()).memory(MemoryOptions { micro_batch, ..MemoryOptions::default() });
        let trainer = trainer.settings(|run| (run.epochs, run.optimizer, run.lr) = (Some(1), OptimizerKind::Sgd, 0.1));
        let metrics = trainer.run(centre(vec![Metric::mean("error")]))?.metrics.unwrap();
        for (found, expected) in [
            (metrics.loss, mean_of(&|x| x * x)),
            (metrics.named["error"], mean_of(&f64::abs)),
            (metrics.validation_loss.unwrap(), mean_of(&|x| (x - after).powi(2))),
            (metrics.named["validation_error"], mean_of(&|x| (x - after).abs())),
        ] {
            assert!((found - expected).abs() < 1e-5, "{micro_batch:?}: {found} and {expected}");
        }
    }
    Ok(())
}

#[test]
fn metrics_that_do_not_match_their_declaration_are_errors() {
    let run =
        |names: &[&str]| Trainer::new(&Device::cpu()).run(centre(names.iter().copied().map(Metric::mean).collect()));
    assert_fails(run(&[]), "the metric \"error\", which is not among");
    assert_fails(run(&["error", "other"]), "lacks the task's metric \"other\"");
    assert_fails(run(&["error", "loss"]), "is taken");
    assert_fails(run(&["=1,2"]), "must be letters, digits and underscores");
    let memory = MemoryOptions { recompute: Some(true), ..MemoryOptions::default() };
    assert_fails(Trainer::new(&Device::cpu()).memory(memory).run(digits), "`recompute` is for a task that has blocks");
}

struct Dpo {
    model: LanguageModel,
    lora: Lora,
    pairs: Vec<[Example; 2]>,
}

impl Dpo {
    fn new(device: &Device) -> Result<Self> {
        let config = json!({
            "model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 1024,
            "num_hidden_layers": 4, "num_attention_heads": 2,
        });
        let model = LanguageModel::new(&config.to_string(), DType::F32, device)?;
        let answer = |prompt: i32, token: i32| Example::new([vec![prompt; 24], vec![token; 8]].concat(), 24);
        let pairs = (0..4).map(|prompt| [answer(prompt, 10), answer(prompt, 11)]).collect();
        Ok(Self { lora: Lora::attach(&model, LoraOptions::new(2))?, model, pairs })
    }
}

impl Task for Dpo {
    type Batch = (Tensor, Tensor);

    fn model(&self) -> &dyn Module {
        &self.lora
    }

    fn training_examples(&self) -> usize {
        self.pairs.len()
    }

    fn batch(&self, request: &BatchRequest) -> Result<Self::Batch> {
        Example::batch(request.indices.iter().flat_map(|&index| &self.pairs[index]), 32, request.device)
    }

    fn loss(&self, (tokens, labels): &Self::Batch) -> Result<Loss> {
        let log_probability = || self.model.log_probabilities(tokens, labels)?.sum(-1);
        let reference = no_grad(|| without_adapters(log_probability))?;
        let [chosen, rejected] = log_probability()?.sub(reference)?.reshape([-1, 2])?.chunk(1)?;
        Ok(Loss::new(rejected.sub(chosen)?.mul(0.1)?.softplus()?.mean(..)?))
    }

    fn workload(&self) -> Workload {
        self.model.workload()
    }

    fn set_memory_plan(&mut self, plan: &MemoryPlan) -> Result<()> {
        self.model.set_memory_plan(plan)
    }
}

#[test]
fn dpo_starts_at_ln_2_and_plans_memory_to_a_small_budget_with_the_same_losses() -> Result<()> {
    let run = |budget: u64| {
        let device = Device::cpu_with(&DeviceOptions::new().memory_budget(budget));
        let mut plans = Vec::new();
        let note_plans = |event: Event| {
            assert!(!matches!(event, Event::Replanned(_)), "the plan holds");
            if let Event::Planned(fitted) = event {
                plans.push(fitted.plan);
            }
            Ok(())
        };
        let trainer = Trainer::new(&device).settings(|run| (run.epochs, run.lr) = (Some(4), 0.01)).on_event(note_plans);
        let history = trainer.run(|setup: &mut Setup| setup.fit(|device, _| Dpo::new(device)))?.record.history;
        Ok::<_, tilegrad::Error>((plans[0], Vec::from_iter(history.iter().map(|epoch| epoch.loss))))
    };
    let (roomy_plan, roomy) = run(1 << 30)?;
    assert!((roomy[0] - 2_f64.ln()).abs() < 1e-5 && roomy[3] < roomy[0] - 0.02, "{roomy:?}");
    let (cramped_plan, cramped) = run(4 << 20)?;
    assert!(!roomy_plan.recompute && cramped_plan.recompute && cramped_plan.micro_batch == 1, "{cramped_plan:?}");
    assert!(roomy.iter().zip(&cramped).all(|(a, b)| (a - b).abs() < 1e-3), "{roomy:?} and {cramped:?}");
    assert_fails(run(1 << 20), "It would fit with `memory_budget=");
    Ok(())
}
