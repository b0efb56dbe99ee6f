//! Waiting for the device. A browser calls back by itself; elsewhere someone has to poll.

use std::cell::Cell;
use std::pin::pin;
use std::sync::OnceLock;

use futures_intrusive::channel::shared::oneshot_channel;
use futures_util::FutureExt;
use web_time::Instant;

use super::Gpu;
use crate::{Error, Result};

const IN_BROWSER: bool = cfg!(target_family = "wasm");

thread_local! {
    /// This thread is inside [`block_on`], so it may as well do the polling.
    static BLOCKING: Cell<bool> = const { Cell::new(false) };
}

pub fn block_on<R>(op: &'static str, future: impl Future<Output = Result<R>>) -> Result<R> {
    if IN_BROWSER {
        return Err(Error::invalid(op, "this would wait for the GPU, which a browser forbids; use an async call"));
    }
    let outer = BLOCKING.replace(true);
    let result = pollster::block_on(future);
    BLOCKING.set(outer);
    result
}

/// Waits for one submit, or with `None` for all.
fn wait(device: &wgpu::Device, submit: Option<wgpu::SubmissionIndex>, lost: &OnceLock<String>) -> Result<()> {
    let poll = || device.poll(wgpu::PollType::Wait { submission_index: submit, timeout: None });
    // wgpu panics when a driver reports a lost device here.
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(poll)) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) => Err(Error::Device { message: error.to_string() }),
        Err(_) => Err(Error::DeviceLost { message: lost.get_or_init(|| "waiting for it failed".into()).clone() }),
    }
}

impl Gpu {
    /// Awaits a future that a callback of already submitted work completes, polling the device if need be.
    pub async fn drive<R>(&self, future: impl Future<Output = Result<R>>) -> Result<R> {
        let mut future = pin!(future);
        let result = match future.as_mut().now_or_never() {
            Some(result) => result,
            None => {
                self.poll().await?;
                // Another thread's poll may be the one that runs the callback, so wait for that itself.
                future.await
            }
        };
        self.check_alive().and(result)
    }

    async fn poll(&self) -> Result<()> {
        if IN_BROWSER {
            return Ok(());
        }
        let run = self.stream.lock().pace.take_run();
        let started = Instant::now();
        self.wait_for_all().await?;
        if let Some(work) = run
            && !self.is_dry_run()
        {
            self.stream.lock().pace.learn(work.cost, work.began.elapsed(), started.elapsed());
        }
        Ok(())
    }

    async fn wait_for_all(&self) -> Result<()> {
        if BLOCKING.get() {
            return wait(&self.device, None, &self.lost);
        }
        let device = self.device.clone();
        let lost = self.lost.clone();
        let (sender, receiver) = oneshot_channel();
        let waiter = std::thread::Builder::new().spawn(move || sender.send(wait(&device, None, &lost)).is_ok());
        waiter.map_err(|error| Error::Device {
            message: format!("no thread could be started to wait for it: {error}"),
        })?;
        receiver.receive().await.unwrap_or(Ok(()))
    }

    pub async fn synchronize(&self) -> Result<()> {
        self.watch(|| self.submit_held(&mut self.stream.lock()));
        if IN_BROWSER {
            let (sender, receiver) = oneshot_channel();
            self.queue.on_submitted_work_done(move || drop(sender.send(())));
            receiver.receive().await;
        }
        self.poll().await?;
        self.check_alive()
    }

    /// Blocks until a submit has finished, except in a browser, which cannot block.
    pub(super) fn wait_for(&self, submit: wgpu::SubmissionIndex) {
        if !IN_BROWSER {
            // A lost device is recorded for the next read to report.
            drop(wait(&self.device, Some(submit), &self.lost));
        }
    }
}
