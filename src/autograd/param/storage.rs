//! Frozen matrices that are quantised, or offloaded to host RAM.

use std::ops::Range;

use super::Param;
use crate::error::ensure;
use crate::tensor::call::{named, op};
use crate::tensor::packed::{Packed, encode};
use crate::{DType, Format, Result, Tensor};

impl Param {
    /// Quantises this matrix, or this stack of matrices, to `format`. It is not trained from then on, until it is [`set`](Self::set).
    ///
    /// A [`Linear`](crate::nn::Linear) or an [`Embedding`](crate::nn::Embedding) dequantises it only as it reads it.
    /// Gradients flow to the layer's input, and to a LoRA adapter, as in QLoRA.
    ///
    /// ```
    /// # use tilegrad::{Device, Format, Tensor, nn::{Layer, Linear}};
    /// # let device = Device::cpu();
    /// let layer = Linear::new(256, 8, &device)?;
    /// layer.weight.pack(Format::Q4_K)?;
    /// assert_eq!(layer.forward(&Tensor::ones([3, 256], &device)?)?.shape(), [3, 8]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn pack(&self, format: Format) -> Result<()> {
        named("Param::pack", &[], || self.pack_on(format, self.is_on_host()))
    }

    /// Replaces this matrix with `blocks` of `format`, row after row, as a GGUF file has them.
    #[track_caller]
    pub fn set_blocks(&self, format: Format, blocks: &[u8]) -> Result<()> {
        named("Param::set_blocks", &[], || {
            let [rows, columns] = self.rows_and_columns()?;
            let row = format.bytes(columns);
            let given = blocks.len();
            ensure!(given == rows * row, "{given} bytes are not {format} of [{rows}, {columns}]");
            let read = |rows: Range<usize>| Ok(blocks[rows.start * row..rows.end * row].to_vec());
            let on_host = false;
            self.set_packed(Packed::new(format, self.shape(), self.device(), on_host, read)?);
            Ok(())
        })
    }

    /// Offloads this matrix to host RAM, from where it is streamed to the device for each use: of an
    /// [`Embedding`](crate::nn::Embedding), only the rows that are looked up. It is not trained from then on. Its
    /// rows must be a multiple of 32 long.
    #[track_caller]
    pub fn keep_on_host(&self) -> Result<()> {
        named("Param::keep_on_host", &[], || match self.packed() {
            Some(packed) => packed.offloaded().map(|offloaded| self.set_packed(offloaded)),
            None => self.pack_on(Format::of(self.dtype()), true),
        })
    }

    /// Its storage format, or `None` if it is an ordinary tensor.
    pub fn format(&self) -> Option<Format> {
        self.packed().map(|packed| packed.format)
    }

    /// Whether it is [kept on the host](Self::keep_on_host).
    pub fn is_on_host(&self) -> bool {
        self.packed().is_some_and(|packed| packed.is_on_host())
    }

    /// A range of the value along its first axis. Only those rows are dequantised.
    #[track_caller]
    pub fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        op("Param::rows", &[], || match self.packed() {
            Some(packed) => {
                ensure!(
                    range.start <= range.end && range.end <= self.shape()[0],
                    "{:?} has no rows {range:?}",
                    self.shape()
                );
                packed.range(range, self.dtype())
            }
            None => self.value().slice(0, range),
        })
    }

    /// The rows of a stack are those of all its matrices.
    fn rows_and_columns(&self) -> Result<[usize; 2]> {
        let shape = self.shape();
        let dtype = self.dtype();
        ensure!(
            (2..=3).contains(&shape.len()) && dtype.is_float(),
            "this needs a matrix of floats or a stack of them, not {dtype} {shape:?}"
        );
        Ok([shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]])
    }

    fn pack_on(&self, format: Format, on_host: bool) -> Result<()> {
        let [all, columns] = self.rows_and_columns()?;
        let each = all / self.shape()[0].max(1);
        let read = |rows: Range<usize>| {
            let around = self.rows(rows.start / each..rows.end.div_ceil(each))?;
            encode(
                format,
                &around
                    .reshaped(&[around.len() / columns, columns])?
                    .narrow(0, rows.start % each, rows.len())
                    .to_vec()?,
            )
        };
        self.set_packed(Packed::new(format, self.shape(), self.device(), on_host, read)?);
        Ok(())
    }

    pub(crate) fn packed(&self) -> Option<Packed> {
        self.0.packed.lock().clone()
    }

    /// Replaces the value with `packed`, which must have this parameter's shape and device.
    pub(crate) fn set_packed(&self, packed: Packed) {
        let blank = Tensor::constant(0.0, self.dtype(), self.shape(), self.device());
        drop(self.replace(&mut self.contents(), &blank));
        *self.0.packed.lock() = Some(packed);
    }
}

impl Format {
    /// The format that holds a float dtype exactly.
    pub fn of(dtype: DType) -> Self {
        if dtype == DType::F16 { Self::F16 } else { Self::F32 }
    }
}
