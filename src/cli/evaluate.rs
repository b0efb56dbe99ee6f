//! `tilegrad evaluate`.

use anyhow::Result;

use super::terminal::Terminal;
use crate::commands::{EvaluateArgs, Scores};

pub fn run(args: &EvaluateArgs) -> Result<()> {
    let evaluated = args.run(None, &Terminal::default())?;
    if args.json {
        say!("{}", evaluated.describe());
    } else if let Some(before) = &evaluated.before {
        say!("before  {}", in_words(before));
        say!("after   {}", in_words(&evaluated.scores));
    } else {
        say!("{}", in_words(&evaluated.scores));
    }
    Ok(())
}

fn in_words(scores: &Scores) -> String {
    let mut parts = Vec::new();
    if let Some(judgement) = &scores.judgement {
        parts.extend(judgement.exact_match().map(|share| format!("exact match {share:.4}")));
        parts.extend(judgement.reward().map(|reward| format!("reward {reward:.4}")));
        parts.push(format!("on {} examples", judgement.answers.len()));
    }
    if let Some(evaluation) = &scores.evaluation {
        parts.push(format!(
            "loss {:.4}  perplexity {:.3}  on {} tokens",
            evaluation.loss,
            evaluation.perplexity(),
            evaluation.tokens
        ));
        parts.extend(evaluation.pair_accuracy.map(|share| format!("chosen is likelier in {share:.4} of the pairs")));
    }
    parts.join("  ")
}
