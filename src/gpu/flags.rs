//! The flags of checks on the device, such as of an index's range. They wait in one table, and go to the host with the
//! next read, so a check costs no readback or submit of its own.

use futures_intrusive::channel::shared::{OneshotSender, oneshot_channel};
use wgpu::BufferUsages;

use super::submit::Stream;
use super::{Buffer, Gpu};
use crate::{Error, Result};

/// So many are read even if nothing else is, since a value carries every undecided check that it depends on.
const MAX_WAITING: usize = 128;

impl Gpu {
    /// The first word of `flag`, as the work so far leaves it. It is ready once the device has been polled past a read.
    pub fn watch_flag(&self, flag: &Buffer) -> impl Future<Output = Result<u32>> + use<> {
        let (sender, receiver) = oneshot_channel();
        let is_full = self.stream.lock().waiting_flags.len() >= MAX_WAITING;
        let room = if is_full { self.read_flags() } else { Ok(()) };
        let (copied, _) = self.watch(|| room.and_then(|()| self.copy_flag(&mut self.stream.lock(), flag, sender)));
        async move {
            copied?;
            receiver.receive().await.ok_or_else(|| Error::DeviceLost { message: "a check could not be read".into() })
        }
    }

    fn copy_flag(&self, stream: &mut Stream, flag: &Buffer, sender: OneshotSender<u32>) -> Result<()> {
        let table = match &stream.flag_table {
            Some(table) => table.clone(),
            None => self.new_buffer(4 * MAX_WAITING as u64, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?,
        };
        let place = 4 * stream.waiting_flags.len() as u64;
        let copies = if stream.held.is_some() { &mut stream.after_held } else { &mut stream.uploads };
        let copies = copies.get_or_insert_with(|| self.device.create_command_encoder(&Default::default()));
        copies.copy_buffer_to_buffer(&flag.buffer, 0, &table, place, 4);
        stream.flag_table = Some(table);
        stream.waiting_flags.push(sender);
        Ok(())
    }

    /// Reads the flags that wait, for when no read of a value will bring them.
    pub fn read_flags(&self) -> Result<()> {
        let (outcome, _) = self.watch(|| {
            let stream = &mut *self.stream.lock();
            if !stream.waiting_flags.is_empty() {
                self.pool.counters(|counters| counters.readbacks += 1);
                let mut encoder = self.device.create_command_encoder(&Default::default());
                self.add_flags_to_read(stream, &mut encoder)?;
                self.submit(stream, Some(encoder.finish()));
            }
            Ok(())
        });
        outcome
    }

    /// After an error they are still waiting.
    pub(super) fn add_flags_to_read(&self, stream: &mut Stream, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        let bytes = 4 * stream.waiting_flags.len() as u64;
        let Some(table) = stream.flag_table.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        let staging = self.new_buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let waiting = std::mem::take(&mut stream.waiting_flags);
        encoder.copy_buffer_to_buffer(table, 0, &staging, 0, bytes);
        let mapped = staging.clone();
        let is_dry_run = self.is_dry_run();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |outcome| {
            let Some(view) = outcome.ok().and_then(|()| mapped.get_mapped_range(..).ok()) else { return };
            for (sender, word) in waiting.into_iter().zip(bytemuck::pod_collect_to_vec::<_, u32>(&view)) {
                // Nothing may be left that depends on it.
                let _ = sender.send(if is_dry_run { 0 } else { word });
            }
        });
        Ok(())
    }
}
