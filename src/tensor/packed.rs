//! A frozen matrix that is stored in a [`Format`], on its device or on the host. It is expanded where it is read, one
//! slab of rows at a time, and never kept expanded.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::fast::hardware;
use super::fast::packed::Rows;
use super::parked::Parked;
use super::products::{Factors, sum_of_products};
use super::tape::{Contribution, will_track};
use crate::backend::Upload;
use crate::cpu::threads;
use crate::error::{ensure, with_room};
use crate::format::runs::Regions;
use crate::layout::Layout;
use crate::{DType, Device, Format, Result};

/// The most weights in a slab, which bounds the scratch memory: 128 MiB of f16.
const SLAB_LEN: usize = 1 << 26;
/// About as many are read from a file at once.
const PIECE_LEN: usize = 1 << 20;

#[derive(Clone)]
pub struct Packed {
    pub format: Format,
    /// As it is stored.
    shape: [usize; 2],
    /// Whether it stands for the transpose of that.
    is_transposed: bool,
    /// If its columns are stored in another order: the place of each in the slabs, and the inverse of that.
    column_order: Option<[Tensor; 2]>,
    slabs: Arc<[(Range<usize>, Place)]>,
    device: Device,
}

enum Place {
    Device(Tensor),
    Host(Parked),
}

impl Packed {
    /// `blocks` gives some rows as a file has them. A dry run asks for none.
    pub fn new(
        format: Format,
        shape: [usize; 2],
        device: &Device,
        on_host: bool,
        mut blocks: impl FnMut(Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let [rows, columns] = shape;
        ensure!(format.suits(columns) && rows > 0, "{format} cannot hold {rows} rows of {columns}");
        let window = hardware(device).map_or(usize::MAX, |hardware| hardware.can.window_bytes() as usize);
        let most = (SLAB_LEN.min(window / 4) / columns).max(1);
        // Equal slabs share their scratch memory, and whole tiles of rows are quicker.
        let even = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(128).min(most);
        let mut slab = |own: Range<usize>| {
            let len = own.len() * columns;
            let size = Regions::of(format.spec(), own.len() * columns).words;
            let parked = Parked::new(&[size], DType::I32, device, || {
                let mut words = with_room(size)?;
                words.resize(size, 0);
                for piece in pieces(own.clone(), (PIECE_LEN / columns).max(1)) {
                    let first = (piece.start - own.start) * columns;
                    let bytes = blocks(piece.clone())?;
                    ensure!(bytes.len() == format.bytes(piece.len() * columns), "these are not {format} of {shape:?}");
                    format.repack(&bytes, first, len, &mut words);
                }
                Ok(words)
            })?;
            Ok((own, if on_host { Place::Host(parked) } else { Place::Device(parked.fetch(Upload::Lasting)?) }))
        };
        let slabs = pieces(0..rows, even).map(&mut slab).collect::<Result<_>>()?;
        Ok(Self { format, shape, is_transposed: false, column_order: None, slabs, device: device.clone() })
    }

    pub fn shape(&self) -> [usize; 2] {
        if self.is_transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }

    pub fn transposed(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    /// The matrix whose column `i` is this one's `order[i]`. A block is never split, so it stays as it is stored.
    pub fn with_columns(self, order: &[usize]) -> Result<Self> {
        let mut inverse = vec![0; order.len()];
        order.iter().enumerate().for_each(|(column, &place)| inverse[place] = column);
        Ok(Self {
            column_order: Some([Tensor::new(order, &self.device)?, Tensor::new(inverse, &self.device)?]),
            ..self
        })
    }

    /// Stored rows with their columns in order, or with `to_stored`, the other way.
    fn reordered(&self, rows: Tensor, to_stored: bool) -> Result<Tensor> {
        self.column_order.as_ref().map_or(Ok(rows.clone()), |orders| rows.take(1, &orders[usize::from(to_stored)]))
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.slabs[0].1, Place::Host(_))
    }

    /// The same matrix on the host.
    pub fn parked(&self) -> Result<Self> {
        if self.is_on_host() { Ok(self.clone()) } else { self.moved(|words| Parked::of(&words).map(Place::Host)) }
    }

    /// The same matrix on its device, for as long as this lasts.
    pub fn fetched(&self) -> Result<Self> {
        if self.is_on_host() { self.moved(|words| Ok(Place::Device(words))) } else { Ok(self.clone()) }
    }

    fn moved(&self, place: impl Fn(Tensor) -> Result<Place>) -> Result<Self> {
        let slabs = self.slabs.iter().map(|(rows, own)| Ok((rows.clone(), place(own.words()?)?)));
        Ok(Self { slabs: slabs.collect::<Result<_>>()?, ..self.clone() })
    }

    fn with_slab<R>(&self, index: usize, body: impl FnOnce(&Range<usize>, Rows) -> Result<R>) -> Result<R> {
        let (rows, place) = &self.slabs[index];
        body(rows, Rows { format: self.format, shape: [rows.len(), self.shape[1]], words: &place.words()? })
    }

    pub fn expanded(&self, dtype: DType) -> Result<Tensor> {
        let slabs = (0..self.slabs.len()).map(|index| self.with_slab(index, |_, slab| slab.expanded(dtype)));
        let whole = self.reordered(Tensor::concat(&slabs.collect::<Result<Vec<_>>>()?, 0)?, false)?;
        Ok(if self.is_transposed { whole.permuted(&[1, 0]) } else { whole })
    }

    /// The rows at `indices`, `[count]`, which must be in range.
    pub fn rows(&self, indices: &Tensor, dtype: DType) -> Result<Tensor> {
        let window = hardware(&self.device).map_or(usize::MAX, |hardware| hardware.can.window_bytes() as usize);
        let count = indices.len();
        let columns = self.shape()[1];
        if self.is_transposed || count == 0 {
            return self.expanded(dtype)?.take(0, indices);
        }
        let part = |part: Range<usize>| {
            let blank = Tensor::constant(0.0, dtype, &[part.len(), columns], &self.device);
            let own = indices.narrow(0, part.start, part.len());
            (0..self.slabs.len()).try_fold(blank, |table, index| {
                self.with_slab(index, |rows, slab| slab.copied_into(&table, &own, rows.start))
            })
        };
        self.reordered(
            Tensor::concat(&pieces(0..count, (window / 4 / columns).max(1)).map(part).collect::<Result<Vec<_>>>()?, 0)?,
            false,
        )
    }

    /// A range of its rows, from the slabs that hold them.
    pub fn range(&self, range: Range<usize>, dtype: DType) -> Result<Tensor> {
        if self.is_transposed || range.is_empty() {
            return self.expanded(dtype)?.slice(0, range);
        }
        let is_needed =
            |index: &usize| self.slabs[*index].0.start < range.end && range.start < self.slabs[*index].0.end;
        let part = |index| {
            self.with_slab(index, |rows, slab| {
                let indices = Tensor::arange(range.start.max(rows.start), range.end.min(rows.end), 1, &self.device)?;
                let blank = Tensor::constant(0.0, dtype, &[indices.len(), self.shape[1]], &self.device);
                slab.copied_into(&blank, &indices, rows.start)
            })
        };
        self.reordered(
            Tensor::concat(&(0..self.slabs.len()).filter(is_needed).map(part).collect::<Result<Vec<_>>>()?, 0)?,
            false,
        )
    }

    /// `x · selfᵀ`, and the product of `more`, as `dtype`. `x` is `[rows, terms]`.
    pub fn times(&self, x: &Tensor, more: Option<Factors>, dtype: DType) -> Result<Tensor> {
        let shape = [x.shape()[0], self.shape()[0]];
        if self.is_transposed {
            // Each slab has some of the terms.
            let mut sum = more.map(|more| sum_of_products(&[more], DType::F32)).transpose()?;
            for index in 0..self.slabs.len() {
                let product = sum_of_products(&[self.factors(index, x)?], DType::F32)?;
                sum = Some(sum.map_or(Ok(product.clone()), |sum| sum.add(product))?);
            }
            return sum.map_or_else(|| Ok(x.clone()), |sum| sum.cast(dtype));
        }
        let mut result = Tensor::uninitialised(dtype, &shape, &self.device)?;
        for (index, (rows, _)) in self.slabs.iter().enumerate() {
            let more = more.clone().map(|[left, right]| [left, right.narrow(0, rows.start, rows.len())]);
            let direct = if will_track(&[x]) {
                None
            } else {
                self.with_slab(index, |_, slab| slab.times_few(&self.reordered(x.clone(), true)?))?
            };
            let product = match (direct, more) {
                (Some(product), Some(more)) => product.add(sum_of_products(&[more], DType::F32)?)?.cast(dtype),
                (Some(product), None) => product.cast(dtype),
                (None, more) => {
                    sum_of_products(&Vec::from_iter([self.factors(index, x)?].into_iter().chain(more)), dtype)
                }
            };
            result = result.update(Layout::contiguous(&shape).slice(1, rows.start, rows.len(), 1), &product?, false)?;
        }
        Ok(result)
    }

    /// What the gradient `dy` of [`times`](Self::times) gives its input, which has `shape`, with the product of `more`.
    pub fn gradient(&self, dy: &Tensor, more: Option<Factors>, shape: &[usize]) -> Result<Contribution> {
        match self.slabs.len() {
            1 => Ok(Contribution::Products([self.transposed().factors(0, dy)?].into_iter().chain(more).collect())),
            _ => self.transposed().times(dy, more, dy.dtype())?.reshaped(shape).map(Contribution::Whole),
        }
    }

    /// One slab's part in `x · selfᵀ`.
    fn factors(&self, index: usize, x: &Tensor) -> Result<Factors> {
        self.with_slab(index, |rows, slab| {
            let weights = self.reordered(slab.expanded(x.dtype())?, false)?;
            Ok(if self.is_transposed {
                [x.slice(1, rows.clone())?, weights.permuted(&[1, 0])]
            } else {
                [x.clone(), weights]
            })
        })
    }
}

impl Place {
    fn words(&self) -> Result<Tensor> {
        match self {
            Self::Device(words) => Ok(words.clone()),
            Self::Host(parked) => parked.fetch(Upload::Streamed),
        }
    }
}

pub fn pieces(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |start| start..all.end.min(start.saturating_add(len)))
}

/// [`Format::encode`] on every core.
pub fn encode(format: Format, weights: &[f32]) -> Result<Vec<u8>> {
    let parts = threads::map(weights.chunks(1 << 14).collect(), |part| format.encode(part));
    Ok(parts.into_iter().collect::<Result<Vec<_>>>()?.concat())
}
