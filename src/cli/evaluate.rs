//! `tilegrad evaluate`.

use anyhow::Result;

use super::terminal::Terminal;
use crate::commands::{EvaluateArgs, describe_evaluation};

pub fn run(args: &EvaluateArgs) -> Result<()> {
    let evaluation = args.run(&Terminal::default())?;
    if args.json {
        say!("{}", describe_evaluation(&evaluation));
    } else {
        say!("loss {:.4}  perplexity {:.3}  on {} tokens", evaluation.loss, evaluation.perplexity(), evaluation.tokens);
    }
    Ok(())
}
