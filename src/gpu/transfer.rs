//! Buffers, and moving values between them and the host.

use std::borrow::Cow;
use std::ops::Range;

use futures_intrusive::channel::shared::oneshot_channel;
use half::f16;
use wgpu::BufferUsages;

use super::{Buffer, Gpu, element_bytes};
use crate::dtype::Word;
use crate::error::ensure;
use crate::verdict::Verdict;
use crate::{DType, Error, Result};

/// Transfers go in pieces of this size. Running out of staging memory would lose the device.
const PIECE_BYTES: usize = 16 << 20;

impl Gpu {
    pub fn allocate(&self, bytes: u64) -> Result<Buffer> {
        self.check_alive()?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let create = |size| self.new_buffer(size, usage).ok();
        // The pool has already let its free buffers go, but bind groups and running work may still hold them.
        let buffer = self.pool.take(bytes, create).or_else(|_| {
            self.release_dropped_buffers();
            self.pool.take(bytes, create)
        })?;
        if self.poisons_buffers {
            // All ones is a NaN in both float types.
            self.write(&buffer, &vec![0xff; buffer.bytes as usize]);
        }
        Ok(buffer)
    }

    pub(super) fn new_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.create(|| {
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
        })
    }

    pub fn upload(&self, words: &[u32], dtype: DType) -> Result<(Buffer, Option<Verdict>)> {
        let half_pair = |pair: &[u32]| {
            pair.iter().rev().fold(0, |bits, &word| bits << 16 | u32::from(f16::from_word(word).to_bits()))
        };
        let packed: Cow<[u32]> =
            if dtype == DType::F16 { words.chunks(2).map(half_pair).collect() } else { words.into() };
        let buffer = self.allocate(size_of_val(&*packed) as u64)?;
        let verdict = self.write(&buffer, bytemuck::cast_slice(&packed));
        Ok((buffer, verdict))
    }

    /// Every plan is submitted before its buffers are released, so a write never overtakes a reader.
    fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Option<Verdict> {
        let mut stream = self.stream.lock();
        let write_pieces = || {
            for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                self.queue.write_buffer(&buffer.buffer, (index * PIECE_BYTES) as u64, piece);
                // Each write takes a little memory even when it is small.
                stream.staged_bytes += piece.len().max(PIECE_BYTES / 1024);
                if stream.staged_bytes >= PIECE_BYTES {
                    self.submit(&mut stream, None);
                }
            }
        };
        self.watch(write_pieces).1
    }

    pub async fn read(&self, buffer: &Buffer, dtype: DType, range: Range<usize>) -> Result<Vec<u32>> {
        self.check_alive()?;
        let (mut words, piece) = (Vec::new(), PIECE_BYTES / 4);
        let live = || self.pool.counters(|counters| counters.live_bytes);
        let no_room = |_| Error::OutOfMemory { requested: 4 * range.len() as u64, live: live(), budget: None };
        words.try_reserve_exact(range.len()).map_err(no_room)?;
        for start in range.clone().step_by(piece) {
            words.extend(self.drive(self.start_read(buffer, dtype, start..range.end.min(start + piece))).await?);
        }
        Ok(words)
    }

    /// Submits a copy to the host now. The future is ready once the device has been polled past it.
    pub fn start_read(
        &self,
        buffer: &Buffer,
        dtype: DType,
        range: Range<usize>,
    ) -> impl Future<Output = Result<Vec<u32>>> + use<> {
        let size = element_bytes(dtype);
        let bytes = range.start as u64 * size / 4 * 4..(range.end as u64 * size).next_multiple_of(4);
        let words = self.start_copy(&buffer.buffer, bytes);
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
    ) -> impl Future<Output = Result<Vec<u32>>> + use<> {
        self.pool.counters(|counters| counters.readbacks += 1);
        let (sender, receiver) = oneshot_channel();
        let staging = self.new_buffer(bytes.end - bytes.start, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let ((), verdict) = self.watch(|| {
            let Ok(staging) = &staging else { return };
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(source, bytes.start, staging, 0, staging.size());
            self.submit(&mut self.stream.lock(), Some(encoder.finish()));
            staging.map_async(wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome.is_ok())));
        });
        async move {
            let staging = staging?;
            if let Some(verdict) = verdict {
                verdict.wait().await?;
            }
            let mapped =
                receiver.receive().await.filter(|&mapped| mapped).and_then(|_| staging.get_mapped_range(..).ok());
            let view = mapped.ok_or_else(|| Error::DeviceLost { message: "a buffer could not be read".into() })?;
            Ok(bytemuck::pod_collect_to_vec(&view))
        }
    }

    pub fn adopt(&self, buffer: wgpu::Buffer, len: usize, dtype: DType) -> Result<Buffer> {
        let (size, needed) = (buffer.size(), (len as u64 * element_bytes(dtype)).next_multiple_of(4));
        let usable = buffer.usage().contains(BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        ensure!(usable, "the buffer needs the STORAGE and COPY_SRC usages, but has {:?}", buffer.usage());
        ensure!(size >= needed, "{len} elements of {dtype} take {needed} bytes, but the buffer has {size}");
        Ok(self.pool.adopt(buffer, size))
    }

    /// Hands a buffer to the user, with any upload into it on its way.
    pub fn export(&self, buffer: &Buffer) -> wgpu::Buffer {
        self.watch(|| self.submit(&mut self.stream.lock(), None));
        buffer.share();
        buffer.buffer.clone()
    }
}
