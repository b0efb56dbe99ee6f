//! The loss of every step, in bounded space.

use serde::{Deserialize, Serialize};

const MAX_POINTS: usize = 240;

/// The training loss over a run, as up to 240 points.
#[derive(Serialize, Deserialize, Clone, Debug, Default)]
pub struct Curve {
    /// The sum of the losses of each `1 << halvings` steps.
    sums: Vec<f64>,
    halvings: u32,
    steps: usize,
}

impl Curve {
    pub(super) fn push(&mut self, loss: f64) {
        if self.steps >> self.halvings == MAX_POINTS {
            self.sums = self.sums.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.halvings += 1;
        }
        self.sums.resize((self.steps >> self.halvings) + 1, 0.0);
        self.sums[self.steps >> self.halvings] += loss;
        self.steps += 1;
    }

    /// The mean loss of each span of steps. The spans are equal, but for the last.
    pub fn means(&self) -> Vec<f64> {
        let span = 1 << self.halvings;
        self.sums.iter().enumerate().map(|(point, sum)| sum / (self.steps - point * span).min(span) as f64).collect()
    }

    /// A plot in a dozen lines of text, if there are enough steps for one.
    pub fn plot(&self) -> Option<String> {
        super::plot::draw(&self.means(), self.steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_keeps_the_mean_of_each_span() {
        let mut curve = Curve::default();
        for step in 0..1003 {
            curve.push(f64::from(step));
        }
        let means = curve.means();
        assert_eq!(means.len(), 126);
        assert_eq!([means[0], means[1], means[125]], [3.5, 11.5, 1001.0]);
    }
}
