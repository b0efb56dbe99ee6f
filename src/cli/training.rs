//! `tilegrad train` and `tilegrad finetune`.

use anyhow::Result;
use indicatif::HumanBytes;

use super::terminal::Terminal;
use crate::commands::{DryRun, FinetuneArgs, Finished, Frontend, TrainArgs, TrainingArgs, describe_plan};
use crate::distributed::{self, World};
use crate::setting::MEMORY_BUDGET;
use crate::train::Precision;

pub fn train(args: &TrainArgs) -> Result<()> {
    on_each_rank(&args.training, |world, terminal| args.run(world, terminal))
}

pub fn finetune(args: &FinetuneArgs) -> Result<()> {
    match args.dry_run {
        Some(target) => dry_run(args, target),
        None => on_each_rank(&args.training, |world, terminal| args.run(None, world, terminal)),
    }
}

fn on_each_rank(args: &TrainingArgs, run: impl Fn(&World, &dyn Frontend) -> crate::Result<Finished>) -> Result<()> {
    let finished = distributed::run(|world| {
        // With nothing to save and no other rank to tell, a signal may simply end the process.
        run(world, &Terminal::for_training(args.out.is_some() || world.size() > 1))
    })?;
    if finished.stopped { Err(crate::Error::Interrupted.into()) } else { Ok(()) }
}

fn dry_run(args: &FinetuneArgs, target: DryRun) -> Result<()> {
    let (fitted, device) = args.plan(target, None, &Terminal::default())?;
    if args.training.json {
        say!("{}", describe_plan(&fitted, &device));
    } else {
        let limit = fitted.limit.map_or(format!("no {MEMORY_BUDGET}"), |limit| format!("{} free", HumanBytes(limit)));
        let precision = if fitted.precision == Precision::Mixed { "mixed precision" } else { "f32" };
        say!("device  {device}, with {limit}");
        say!("plan    {}, in {precision}", fitted.savings());
        if let Some(advice) = fitted.advice() {
            say!("        {advice}");
        }
        say!("{fitted}");
    }
    Ok(fitted.check_fits()?)
}
