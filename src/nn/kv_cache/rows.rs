//! A KV cache whose sequences each have their own length, and come and go.

use super::KvCache;
use crate::error::ensure;
use crate::layout::Layout;
use crate::tensor::call::named;
use crate::{AttentionOptions, Device, Error, Result, Tensor, eval};

#[derive(Debug)]
pub struct Rows {
    lengths: Vec<usize>,
    device: Device,
    /// `[2, rows]`: the lengths before the pass that is running, and after it.
    uploaded: Option<Tensor>,
}

impl Rows {
    pub fn begin_pass(&mut self, count: usize) -> Result<()> {
        if count != 1 {
            return Err(Error::invalid(
                "KvCache",
                format!("rows of different lengths take one token at a time, not {count}"),
            ));
        }
        let after = Vec::from_iter(self.lengths.iter().map(|length| length + 1));
        self.uploaded = Some(Tensor::new([self.lengths.clone(), after], &self.device)?);
        Ok(())
    }

    pub fn advance(&mut self) {
        self.lengths.iter_mut().for_each(|length| *length += 1);
    }

    pub fn truncate(&mut self, len: usize) {
        self.lengths.iter_mut().for_each(|length| *length = len.min(*length));
    }

    /// `options` for each row's own keys, of which the `longest` has so many, in a cache with this much `room`.
    pub fn masking(&self, mut options: AttentionOptions, longest: usize, room: usize) -> Result<AttentionOptions> {
        let Some(uploaded) = &self.uploaded else { return Ok(options) };
        let lengths = uploaded.select(0, 1)?;
        if let Some(window) = options.window.take().filter(|&window| window < longest) {
            let first = lengths.sub(window as i32)?.reshape([self.lengths.len(), 1, 1, 1])?;
            let is_near = Tensor::arange(0, room, 1, &self.device)?.ge(first)?;
            options.visible = Some(match &options.visible {
                Some(visible) => visible.logical_and(is_near)?,
                None => is_near,
            });
        }
        Ok(options.key_lengths(&lengths))
    }
}

impl KvCache {
    /// An empty cache for decoding so many `rows` at once, each of its own length up to `capacity`. A row is filled by
    /// [`set_row`](Self::set_row), and each pass then reads one token of every row.
    pub fn of_rows(rows: usize, capacity: usize, device: &Device) -> Self {
        let rows = Rows { lengths: vec![0; rows], device: device.clone(), uploaded: None };
        Self { rows: Some(rows), ..Self::new(capacity) }
    }

    /// During a pass over [such rows](Self::of_rows), the position of each one's token, as i32 `[rows]`.
    pub fn row_lengths(&self) -> Option<Tensor> {
        self.rows.as_ref()?.uploaded.as_ref()?.select(0, 0).ok()
    }

    /// Replaces a row with a copy of `source`, which has one sequence.
    #[track_caller]
    pub fn set_row(&mut self, row: usize, source: &Self) -> Result<()> {
        named("KvCache::set_row", &[], || {
            let count = self.lengths_with(row)?.len();
            ensure!(source.len <= self.capacity, "{} tokens are past the capacity, {}", source.len, self.capacity);
            for (layer, parts) in source.layers.iter().enumerate().filter(|_| source.len > 0) {
                for (part, cell) in parts.iter().enumerate() {
                    let Some(stored) = cell.as_ref().map(|cell| cell.value()) else { continue };
                    let [1, heads, room, width] = stored.dims()? else {
                        return Err(Error::invalid("", "the source must have one sequence"));
                    };
                    // A few lengths share their plans.
                    let len = source.len.next_power_of_two().min(room).min(self.capacity);
                    let own = self.cell(layer, part, &stored.broadcast_to([count, heads, room, width])?, len)?;
                    let region = Layout::contiguous(own.shape()).slice(0, row, 1, 1).slice(2, 0, len, 1);
                    own.set(&own.value().write_region(region, &stored.slice(2, ..len)?)?)?;
                }
            }
            for (&layer, state) in &source.states {
                let blank = |x: &Tensor| x.zeros_like().broadcast_to([&[count], &x.shape()[1..]].concat());
                let blanks = state.iter().map(blank).collect::<Result<_>>()?;
                self.states.entry(layer).or_insert(blanks);
            }
            for (layer, state) in &mut self.states {
                for (place, own) in state.iter_mut().enumerate() {
                    let given = source.states.get(layer).and_then(|state| state.get(place)).cloned();
                    *own = own.slice_update(0, row, &given.unwrap_or(own.slice(0, ..1)?.zeros_like()))?;
                }
            }
            eval(&self.tensors())?;
            self.set_length(row, source.len)
        })
    }

    /// Makes a row idle: it costs little, and its results mean nothing until it is [set](Self::set_row).
    #[track_caller]
    pub fn clear_row(&mut self, row: usize) -> Result<()> {
        named("KvCache::clear_row", &[], || self.set_length(row, 0))
    }

    /// Leaves only the `kept` rows, in that order.
    #[track_caller]
    pub fn keep_rows(&mut self, kept: &[usize]) -> Result<()> {
        named("KvCache::keep_rows", &[], || {
            let lengths = self.lengths_with(kept.iter().copied().max().unwrap_or(0))?;
            *lengths = kept.iter().map(|&row| lengths[row]).collect();
            self.len = lengths.iter().copied().max().unwrap_or(0);
            let mut indices = None;
            let mut rows_of = |x: &Tensor| match &indices {
                Some(indices) => x.take(0, indices),
                None => x.take(0, indices.insert(Tensor::new(kept, x.device())?)),
            };
            for cell in self.layers.iter_mut().flatten().flatten() {
                *cell = crate::Param::buffer(&rows_of(&cell.value())?);
            }
            for own in self.states.values_mut().flatten() {
                *own = rows_of(own)?;
            }
            eval(&self.tensors())
        })
    }

    fn set_length(&mut self, row: usize, len: usize) -> Result<()> {
        let lengths = self.lengths_with(row)?;
        lengths[row] = len;
        self.len = lengths.iter().copied().max().unwrap_or(0);
        Ok(())
    }

    /// The rows' lengths, if this is one of the rows.
    fn lengths_with(&mut self, row: usize) -> Result<&mut Vec<usize>> {
        let lengths = self.rows.as_mut().map(|rows| &mut rows.lengths).filter(|lengths| row < lengths.len());
        lengths.ok_or_else(|| Error::invalid("", format!("it has no row {row} of its own length; see `of_rows`")))
    }
}
