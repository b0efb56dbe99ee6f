//! The GPU's measured throughput, which sizes submits to stay clear of its watchdog. It is timed whenever the host
//! waits for it.

use std::time::Duration;

use web_time::Instant;

use super::hardware::SUBMIT_SECONDS;

/// Less work than this says more about latency and compiling than about speed, and is a safe submit on any GPU.
const LEAST_COST: f64 = 1e10;

pub(super) struct Pace {
    /// Floating-point operations a second.
    rate: f64,
    run: Option<Work>,
}

/// The work that has been submitted since the last wait.
pub(super) struct Work {
    pub began: Instant,
    pub cost: f64,
}

impl Pace {
    pub fn new(rate: f64) -> Self {
        Self { rate, run: None }
    }

    pub fn submit_cost(&self) -> f64 {
        self.rate * SUBMIT_SECONDS
    }

    pub fn add(&mut self, cost: f64) {
        let work = self.run.get_or_insert_with(|| Work { began: Instant::now(), cost: 0.0 });
        work.cost += cost;
    }

    /// Takes the work so far, for a wait that is about to cover it.
    pub fn take_run(&mut self) -> Option<Work> {
        self.run.take()
    }

    /// Notes that `cost` was done within `elapsed`, of which the host spent `waited` waiting.
    pub fn learn(&mut self, cost: f64, elapsed: Duration, waited: Duration) {
        if cost < LEAST_COST || elapsed.is_zero() {
            return;
        }
        let seen = (cost / elapsed.as_secs_f64()).max(LEAST_COST / SUBMIT_SECONDS);
        // After a short wait the device may have idled for the host, so it is only known to be no slower.
        self.rate = if 2 * waited >= elapsed { seen } else { self.rate.max(seen) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submits_follow_the_gpu_but_not_an_idle_host() {
        let mut pace = Pace::new(1e12);
        let second = Duration::from_secs(1);
        pace.learn(1e6, second, second);
        pace.learn(1e11, second, second / 100);
        assert_eq!(pace.submit_cost(), 1e12 * SUBMIT_SECONDS);
        pace.learn(1e11, second, second);
        assert_eq!(pace.submit_cost(), 1e11 * SUBMIT_SECONDS);
        pace.learn(4e13, second, Duration::ZERO);
        assert_eq!(pace.submit_cost(), 4e13 * SUBMIT_SECONDS);
    }
}
