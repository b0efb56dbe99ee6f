//! Buffers, and moving values between them and the host.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use futures_intrusive::channel::shared::oneshot_channel;
use half::f16;
use parking_lot::Mutex;
use wgpu::BufferUsages;

use super::dry_run::STAND_IN_BYTES;
use super::submit::Stream;
use super::{Buffer, Gpu};
use crate::dtype::Word;
use crate::error::ensure;
use crate::memory::Upload;
use crate::verdict::Verdict;
use crate::{DType, Error, Result};

/// Transfers go in pieces of this size, and uploads are submitted once this much is waiting.
const PIECE_BYTES: usize = 4 << 20;
/// A streamed upload is staged this far ahead, while the device runs the plan before it. It must leave room in a staging
/// heap of 256 MiB, which is all that a card without resizable BAR has.
const STREAMED_PIECES: usize = 32;

/// The staging buffers of one transfer that are ready for its next piece. A new one costs more than the copy does.
pub type Spares = Arc<Mutex<Vec<wgpu::Buffer>>>;

impl Gpu {
    pub fn allocate(&self, bytes: u64, purpose: Upload) -> Result<Buffer> {
        self.check_alive()?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let create = |size| self.create_buffer(if self.is_dry_run() { STAND_IN_BYTES } else { size }, usage).ok();
        let buffer = self.pool.take(bytes, purpose, create)?;
        if self.poisons_buffers {
            // All ones is a NaN in both float types.
            let (written, _) = self.watch(|| self.write(&buffer, 0, &vec![0xff; buffer.bytes as usize], None));
            written?;
        }
        Ok(buffer)
    }

    /// A buffer that is not for a tensor, and so is not from the pool.
    pub(super) fn new_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.create_buffer(size, usage).map_err(|error| match error {
            Error::OutOfMemory { .. } => self.no_room_for(size),
            other => other,
        })
    }

    pub(super) fn create_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        self.create(|| {
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation })
        })
    }

    fn no_room_for(&self, requested: u64) -> Error {
        Error::OutOfMemory { requested, live: self.pool.counters(|counters| counters.live_bytes), budget: None }
    }

    pub fn fill(&self, buffer: &Buffer, words: &[u32], dtype: DType, purpose: Upload) -> Result<Option<Verdict>> {
        let half_pair = |pair: &[u32]| {
            pair.iter().rev().fold(0, |bits, &word| bits << 16 | u32::from(f16::from_word(word).to_bits()))
        };
        let spares = if purpose == Upload::Streamed { self.stream_spares.clone() } else { Spares::default() };
        let write_pieces = || {
            for (index, piece) in words.chunks(PIECE_BYTES / dtype.bytes() as usize).enumerate() {
                let packed: Cow<[u32]> =
                    if dtype == DType::F16 { piece.chunks(2).map(half_pair).collect() } else { piece.into() };
                let spares = (4 * packed.len() == PIECE_BYTES).then_some(&spares);
                self.write(buffer, index * PIECE_BYTES, bytemuck::cast_slice(&packed), spares)?;
                match purpose {
                    Upload::Streamed => self.wait_until_in_flight(STREAMED_PIECES),
                    _ => self.throttle(),
                }
            }
            Ok(())
        };
        let (outcome, verdict) = self.watch(write_pieces);
        outcome.map(|()| verdict)
    }

    /// Every plan is submitted first, so a write never overtakes a reader of the buffer's last values.
    fn write(&self, buffer: &Buffer, start: usize, bytes: &[u8], spares: Option<&Spares>) -> Result<()> {
        let stream = &mut *self.stream.lock();
        self.submit_held(stream);
        if !self.is_dry_run() {
            self.stage(stream, &buffer.buffer, start as u64, bytes, spares)?;
        }
        // Each write takes a little memory even when it is small.
        stream.staged_bytes += bytes.len().max(PIECE_BYTES / 1024);
        if stream.staged_bytes >= PIECE_BYTES {
            self.submit(stream, None);
        }
        Ok(())
    }

    /// Writes to a buffer at the start of the next submit. The queue's own write would lose the device if there were no
    /// room for its staging buffer.
    pub(super) fn stage(
        &self,
        stream: &mut Stream,
        target: &wgpu::Buffer,
        start: u64,
        bytes: &[u8],
        spares: Option<&Spares>,
    ) -> Result<()> {
        let len = bytes.len() as u64;
        let staging = self.staging(len, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC, spares)?;
        let lost = |_| Error::DeviceLost { message: "a buffer could not be written".into() };
        staging.get_mapped_range_mut(..).map_err(lost)?.copy_from_slice(bytes);
        staging.unmap();
        let uploads = stream.uploads.get_or_insert_with(|| self.device.create_command_encoder(&Default::default()));
        uploads.copy_buffer_to_buffer(&staging, 0, target, start, len);
        if let Some(spares) = spares.cloned() {
            let returning = staging.clone();
            let keep = move |outcome: Result<(), _>| {
                let mut spares = spares.lock();
                if outcome.is_ok() {
                    spares.push(returning);
                }
            };
            uploads.map_buffer_on_submit(&staging, wgpu::MapMode::Write, .., keep);
        }
        Ok(())
    }

    fn staging(&self, size: u64, usage: BufferUsages, spares: Option<&Spares>) -> Result<wgpu::Buffer> {
        let spare = spares.and_then(|spares| spares.lock().pop_if(|spare| spare.size() == size));
        spare.map_or_else(|| self.new_buffer(size, usage), Ok)
    }

    pub async fn read(&self, buffer: &Buffer, dtype: DType, range: Range<usize>) -> Result<Vec<u32>> {
        self.check_alive()?;
        let mut words = Vec::new();
        let piece = PIECE_BYTES / 4;
        let spares = Spares::default();
        words.try_reserve_exact(range.len()).map_err(|_| self.no_room_for(4 * range.len() as u64))?;
        for start in range.clone().step_by(piece) {
            let read =
                || self.drive(self.start_read(buffer, dtype, start..range.end.min(start + piece), Some(&spares)));
            words.extend(match read().await {
                Err(Error::OutOfMemory { .. }) => {
                    self.trim();
                    read().await?
                }
                outcome => outcome?,
            });
        }
        Ok(words)
    }

    /// Submits a copy to the host now. The future is ready once the device has been polled past it.
    pub fn start_read(
        &self,
        buffer: &Buffer,
        dtype: DType,
        range: Range<usize>,
        spares: Option<&Spares>,
    ) -> impl Future<Output = Result<Vec<u32>>> + use<> {
        let size = dtype.bytes();
        let bytes = range.start as u64 * size / 4 * 4..(range.end as u64 * size).next_multiple_of(4);
        let words = self.start_copy(&buffer.buffer, bytes, spares);
        async move {
            let words = words.await?;
            if dtype != DType::F16 {
                return Ok(words);
            }
            let halves: &[f16] = bytemuck::cast_slice(&words);
            Ok(halves[range.start % 2..][..range.len()].iter().map(|half| half.to_word()).collect())
        }
    }

    pub(super) fn start_copy(
        &self,
        source: &wgpu::Buffer,
        bytes: Range<u64>,
        spares: Option<&Spares>,
    ) -> impl Future<Output = Result<Vec<u32>>> + use<> {
        self.pool.counters(|counters| counters.readbacks += 1);
        let (sender, receiver) = oneshot_channel();
        let len = bytes.end - bytes.start;
        let is_dry_run = self.is_dry_run();
        let bytes = if is_dry_run { 0..4 } else { bytes };
        // The last word is for a receipt.
        let staging =
            self.staging(bytes.end - bytes.start + 4, BufferUsages::MAP_READ | BufferUsages::COPY_DST, spares);
        let spares = spares.filter(|_| len >= PIECE_BYTES as u64 / 2).cloned();
        let (receipt, verdict) = self.watch(|| {
            let stream = &mut *self.stream.lock();
            let staging = staging.as_ref().ok()?;
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(source, bytes.start, staging, 0, bytes.end - bytes.start);
            // If there is no room for them, whatever needs them reads them itself.
            let _ = self.add_flags_to_read(stream, &mut encoder);
            let receipt = stream.receipts.as_ref().map(|receipts| receipts.copy(&mut encoder, staging));
            self.submit(stream, Some(encoder.finish()));
            staging.map_async(wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome.is_ok())));
            receipt
        });
        async move {
            let staging = staging?;
            if let Some(verdict) = verdict {
                verdict.wait().await?;
            }
            let mapped =
                receiver.receive().await.filter(|&mapped| mapped).and_then(|_| staging.get_mapped_range(..).ok());
            let view = mapped.ok_or_else(|| Error::DeviceLost { message: "a buffer could not be read".into() })?;
            if is_dry_run {
                return Ok(vec![0; len as usize / 4]);
            }
            let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(&view);
            drop(view);
            if let Some(spares) = spares {
                staging.unmap();
                spares.lock().push(staging);
            }
            let counted = words.pop();
            if receipt.is_some() && counted != receipt {
                let message = "some work did not run to its end; the GPU may have run out of memory or time".into();
                return Err(Error::DeviceLost { message });
            }
            Ok(words)
        }
    }

    pub fn adopt(&self, buffer: wgpu::Buffer, len: usize, dtype: DType) -> Result<Buffer> {
        let size = buffer.size();
        let needed = (len as u64 * dtype.bytes()).next_multiple_of(4);
        let usable = buffer.usage().contains(BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        ensure!(usable, "the buffer needs the STORAGE and COPY_SRC usages, but has {:?}", buffer.usage());
        ensure!(size >= needed, "{len} elements of {dtype} take {needed} bytes, but the buffer has {size}");
        Ok(self.pool.adopt(buffer, size))
    }

    /// Hands a buffer to the user, after submitting any upload into it.
    pub fn export(&self, buffer: &Buffer) -> wgpu::Buffer {
        self.watch(|| self.submit(&mut self.stream.lock(), None));
        buffer.share();
        buffer.buffer.clone()
    }
}
