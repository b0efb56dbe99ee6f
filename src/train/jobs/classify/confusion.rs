//! The confusion matrix.

use std::collections::BTreeMap;
use std::fmt;

use super::Prediction;
use crate::data::Answer;

/// With more classes, the matrix is too wide to read, and its largest mistakes are shown in its place.
const MAX_SHOWN_CLASSES: usize = 40;
const SHOWN_MISTAKES: usize = 20;

/// How many examples of each class were given each class. It prints as a matrix, or as its commonest mistakes.
#[derive(Clone, Debug)]
pub struct Confusion {
    classes: Vec<String>,
    /// By the places of the right class and of the given one.
    counts: BTreeMap<(usize, usize), usize>,
}

impl Confusion {
    /// Counts the predictions whose truth is one of `classes`, such as those of [`Trained`](super::Trained).
    pub fn new(predictions: &[Prediction], classes: &[String]) -> Self {
        let places = BTreeMap::from_iter(classes.iter().zip(0..));
        let mut counts = BTreeMap::new();
        let place = |answer: &Answer| if let Answer::Class(name) = answer { places.get(name).copied() } else { None };
        for pair in predictions.iter().filter_map(|x| place(x.truth.as_ref()?).zip(place(&x.answer))) {
            *counts.entry(pair).or_default() += 1;
        }
        Self { classes: classes.to_vec(), counts }
    }

    /// How many were given their own class.
    pub fn right(&self) -> usize {
        self.counts.iter().filter(|((truth, given), _)| truth == given).map(|(_, count)| count).sum()
    }

    /// A row for each right class, and a column for each given one.
    pub fn matrix(&self) -> Vec<Vec<usize>> {
        let mut matrix = vec![vec![0; self.classes.len()]; self.classes.len()];
        for (&(truth, given), &count) in &self.counts {
            matrix[truth][given] = count;
        }
        matrix
    }
}

impl fmt::Display for Confusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let classes = &self.classes;
        if classes.len() > MAX_SHOWN_CLASSES {
            let mut mistakes = Vec::from_iter(self.counts.iter().filter(|((truth, given), _)| truth != given));
            mistakes.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            write!(f, "the commonest mistakes")?;
            for (&(truth, given), count) in mistakes.into_iter().take(SHOWN_MISTAKES) {
                write!(f, "\n{count:>7} of class {} taken for {}", classes[truth], classes[given])?;
            }
            return Ok(());
        }
        let width = self.counts.values().fold(classes.len(), |most, &count| most.max(count)).to_string().len() + 1;
        write!(f, "confusion matrix: a row for each label, a column for each prediction\n    ")?;
        classes.iter().try_for_each(|class| write!(f, " {class:>width$}"))?;
        for (class, row) in classes.iter().zip(self.matrix()) {
            write!(f, "\n{class:>2} │")?;
            row.iter().try_for_each(|count| write!(f, " {count:>width$}"))?;
        }
        Ok(())
    }
}
