//! A frozen matrix, or a stack of them, stored in a [`Format`], usually a quantised one, on its device, in host RAM or still in its file. It is dequantised
//! where it is read, one slab of rows at a time, and never kept dequantised.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::fast::hardware;
use super::fast::packed::Rows;
use super::offloaded::Offloaded;
use super::products::{Factors, sum_of_matmuls};
use super::tape::{Contribution, will_track};
use crate::backend::Upload;
use crate::cpu::threads;
use crate::error::{ensure, with_room};
use crate::format::runs::{self, Regions, Row, gathered};
use crate::layout::{Layout, count};
use crate::{DType, Device, Error, Format, Result};

/// The most weights in a slab, which bounds the scratch memory: 128 MiB of f16.
const SLAB_LEN: usize = 1 << 26;
/// About how many weights are read from a file at once.
const PIECE_LEN: usize = 1 << 20;

#[derive(Clone)]
pub struct Packed {
    pub format: Format,
    /// The stored shape, before any transposition.
    shape: [usize; 2],
    /// Set if it is a stack of matrices, each of so many of those rows. A slab holds whole ones.
    matrix_rows: Option<usize>,
    /// Whether this stands for the transpose of what is stored.
    is_transposed: bool,
    /// Set if the columns are stored in another order.
    column_order: Option<ColumnOrder>,
    slabs: Arc<[Slab]>,
    device: Device,
}

#[derive(Clone)]
struct ColumnOrder {
    /// For each logical column, the stored one.
    to_logical: Tensor,
    /// For each stored column, the logical one.
    to_stored: Tensor,
}

/// A range of the stored rows, in one buffer.
struct Slab {
    rows: Range<usize>,
    storage: Storage,
}

enum Storage {
    Device(Tensor),
    Host(Offloaded),
    /// A table that is only looked up.
    File(ReadRows),
}

/// Reads the values of a range of rows.
type ReadRows = Box<dyn Fn(Range<usize>) -> Result<Vec<f32>> + Send + Sync>;

impl Packed {
    /// A matrix, or with three axes a stack of them. `blocks` reads a range of all their rows, encoded as in a GGUF file. A dry
    /// run never calls it.
    pub fn new(
        format: Format,
        shape: &[usize],
        device: &Device,
        on_host: bool,
        mut blocks: impl FnMut(Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let matrix_rows = (shape.len() == 3).then(|| shape[1]);
        let columns = shape[shape.len() - 1];
        let rows = count(&shape[..shape.len() - 1]);
        let shape = [rows, columns];
        ensure!(format.suits(columns) && rows > 0, "{format} cannot hold {rows} rows of {columns}");
        let max_rows = max_slab_rows(columns, device);
        // Equal slabs share their scratch memory, and whole tiles of rows are quicker.
        let slab_rows = match matrix_rows {
            Some(each) => each * matrices_in_a_slab(format, [rows / each, each * columns], device),
            None => rows.div_ceil(rows.div_ceil(max_rows)).next_multiple_of(128).min(max_rows),
        };
        let mut slab = |own: Range<usize>| {
            let len = own.len() * columns;
            let size = Regions::of(format.spec(), own.len() * columns).words;
            let offloaded = Offloaded::new(&[size], DType::I32, device, || {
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
            let storage =
                if on_host { Storage::Host(offloaded) } else { Storage::Device(offloaded.fetch(Upload::Lasting)?) };
            Ok(Slab { rows: own, storage })
        };
        let slabs = pieces(0..rows, slab_rows).map(&mut slab).collect::<Result<_>>()?;
        Ok(Self { format, shape, matrix_rows, is_transposed: false, column_order: None, slabs, device: device.clone() })
    }

    pub fn in_file(format: Format, shape: [usize; 2], device: &Device, read: ReadRows) -> Self {
        let slabs = Arc::new([Slab { rows: 0..shape[0], storage: Storage::File(read) }]);
        Self {
            format,
            shape,
            matrix_rows: None,
            is_transposed: false,
            column_order: None,
            slabs,
            device: device.clone(),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        if self.is_transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }

    /// The shape of a stack, as it is stored.
    pub fn stored_stack(&self) -> [usize; 3] {
        let each = self.matrix_rows.unwrap_or(self.shape[0]);
        [self.shape[0] / each, each, self.shape[1]]
    }

    /// One matrix of that.
    pub fn stored_matrix(&self, index: usize, dtype: DType) -> Result<Tensor> {
        let [_, each, _] = self.stored_stack();
        Self { matrix_rows: None, is_transposed: false, ..self.clone() }.range(index * each..(index + 1) * each, dtype)
    }

    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    pub fn slab_count(&self) -> usize {
        self.slabs.len()
    }

    /// Those that are in host RAM, each with its range of rows.
    pub fn slabs_on_host(&self) -> impl Iterator<Item = (&Range<usize>, runs::Slab<'_>)> {
        self.slabs.iter().filter_map(|Slab { rows, storage }| match storage {
            Storage::Host(words) => {
                Some((rows, runs::Slab::new(self.format, words.words(), rows.len() * self.shape[1])))
            }
            Storage::Device(_) | Storage::File(_) => None,
        })
    }

    pub fn transposed(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    /// The matrix whose column `i` is this one's `order[i]`. Quantised blocks cannot be split, so the storage is
    /// unchanged and the columns are permuted on use.
    pub fn with_columns(self, order: &[usize]) -> Result<Self> {
        let mut inverse = vec![0; order.len()];
        for (column, &stored) in order.iter().enumerate() {
            inverse[stored] = column;
        }
        let to_logical = Tensor::new(order, &self.device)?;
        let to_stored = Tensor::new(inverse, &self.device)?;
        Ok(Self { column_order: Some(ColumnOrder { to_logical, to_stored }), ..self })
    }

    /// Permutes the columns of `rows` from the stored order to the logical one.
    fn in_logical_order(&self, rows: Tensor) -> Result<Tensor> {
        match &self.column_order {
            Some(order) => rows.take(1, &order.to_logical),
            None => Ok(rows),
        }
    }

    /// Permutes the columns of `rows` from the logical order to the stored one.
    fn in_stored_order(&self, rows: Tensor) -> Result<Tensor> {
        match &self.column_order {
            Some(order) => rows.take(1, &order.to_stored),
            None => Ok(rows),
        }
    }

    pub fn is_on_host(&self) -> bool {
        !matches!(self.slabs[0].storage, Storage::Device(_))
    }

    /// The same matrix, offloaded to host RAM.
    pub fn offloaded(&self) -> Result<Self> {
        if self.is_on_host() { Ok(self.clone()) } else { self.moved(|words| Offloaded::of(&words).map(Storage::Host)) }
    }

    /// The same matrix on its device. An uploaded copy is freed when the result is dropped.
    pub fn on_device(&self) -> Result<Self> {
        if self.is_on_host() { self.moved(|words| Ok(Storage::Device(words))) } else { Ok(self.clone()) }
    }

    fn moved(&self, store: impl Fn(Tensor) -> Result<Storage>) -> Result<Self> {
        let slabs =
            self.slabs.iter().map(|slab| Ok(Slab { rows: slab.rows.clone(), storage: store(slab.storage.words()?)? }));
        Ok(Self { slabs: slabs.collect::<Result<_>>()?, ..self.clone() })
    }

    pub fn with_slab<R>(&self, index: usize, body: impl FnOnce(&Range<usize>, Rows) -> Result<R>) -> Result<R> {
        let Slab { rows, storage } = &self.slabs[index];
        body(rows, Rows { format: self.format, shape: [rows.len(), self.shape[1]], words: &storage.words()? })
    }

    pub fn dequantised(&self, dtype: DType) -> Result<Tensor> {
        if self.matrix_rows.is_some() {
            return self.range(0..self.stored_stack()[0], dtype);
        }
        if let Storage::File(read) = &self.slabs[0].storage {
            return self.rows_from_file(self.shape[0], dtype, || read(0..self.shape[0]));
        }
        let slabs = (0..self.slabs.len()).map(|index| self.with_slab(index, |_, slab| slab.dequantised(dtype)));
        let whole = self.in_logical_order(Tensor::concat(&slabs.collect::<Result<Vec<_>>>()?, 0)?)?;
        Ok(if self.is_transposed { whole.permuted(&[1, 0]) } else { whole })
    }

    /// The rows at `indices`, `[count]`, which must be in range. From host RAM, only those are uploaded.
    pub fn rows(&self, indices: &Tensor, dtype: DType) -> Result<Tensor> {
        let window = hardware(&self.device).map_or(usize::MAX, |hardware| hardware.can.window_bytes() as usize);
        let count = indices.len();
        let columns = self.shape()[1];
        if self.is_transposed || count == 0 {
            return self.dequantised(dtype)?.take(0, indices);
        }
        if self.is_on_host() {
            match indices.known_values() {
                Some(known) => return self.rows_from_host(&known, dtype),
                None if self.device.is_dry_run() => return self.rows_from_host(&vec![0; count], dtype),
                // A browser cannot wait for indices that the device computed, so there every slab is uploaded.
                None if cfg!(target_family = "wasm") => {}
                None => return self.rows_from_host(&indices.to_vec()?, dtype),
            }
        }
        let part = |part: Range<usize>| {
            let blank = Tensor::constant(0.0, dtype, &[part.len(), columns], &self.device);
            let own = indices.narrow(0, part.start, part.len());
            (0..self.slabs.len()).try_fold(blank, |table, index| {
                self.with_slab(index, |rows, slab| slab.gathered_into(&table, &own, rows.start))
            })
        };
        let parts = pieces(0..count, (window / 4 / columns).max(1)).map(part).collect::<Result<Vec<_>>>()?;
        self.in_logical_order(Tensor::concat(&parts, 0)?)
    }

    /// Uploads the stored rows at `indices`, still in their format, and dequantises them.
    fn rows_from_host(&self, indices: &[i32], dtype: DType) -> Result<Tensor> {
        if let Storage::File(read) = &self.slabs[0].storage {
            return self.rows_from_file(indices.len(), dtype, || {
                // A disk serves scattered reads faster when several wait at once.
                let runs = Vec::from_iter(indices.chunk_by(|row, next| row + 1 == *next));
                let rows = threads::map(runs, |run| read(run[0] as usize..run[0] as usize + run.len()));
                Ok(rows.into_iter().collect::<Result<Vec<_>>>()?.concat())
            });
        }
        let spec = self.format.spec();
        let columns = self.shape[1];
        let row = |&index: &i32| {
            let index = index as usize;
            let Slab { rows, storage } = &self.slabs[index / self.slabs[0].rows.len()];
            let Storage::Host(offloaded) = storage else { unreachable!("a matrix's slabs are all in one place") };
            Row { words: offloaded.words(), rows: rows.len(), index: index - rows.start }
        };
        let part = |indices: &[i32]| {
            let size = Regions::of(spec, indices.len() * columns).words;
            let gather = || Ok(gathered(spec, columns, &Vec::from_iter(indices.iter().map(row))));
            let words = Offloaded::new(&[size], DType::I32, &self.device, gather)?.fetch(Upload::Streamed)?;
            Rows { format: self.format, shape: [indices.len(), columns], words: &words }.dequantised(dtype)
        };
        let parts = indices.chunks(max_slab_rows(columns, &self.device)).map(part).collect::<Result<Vec<_>>>()?;
        self.in_logical_order(Tensor::concat(&parts, 0)?)
    }

    /// Uploads `count` rows. A dry run does not `read` them.
    fn rows_from_file(&self, count: usize, dtype: DType, read: impl FnOnce() -> Result<Vec<f32>>) -> Result<Tensor> {
        let shape = [count, self.shape[1]];
        self.device.backend().check_fits(count.saturating_mul(self.shape[1]), DType::F32)?;
        let words = || Ok(bytemuck::cast_vec(read()?));
        Offloaded::new(&shape, DType::F32, &self.device, words)?.fetch(Upload::Streamed)?.cast(dtype)
    }

    /// A range along its first axis, from the slabs that hold that.
    pub fn range(&self, range: Range<usize>, dtype: DType) -> Result<Tensor> {
        if let Some(each) = self.matrix_rows {
            let none = Tensor::constant(0.0, dtype, &[0, each, self.shape[1]], &self.device);
            let matrices = range.map(|index| self.stored_matrix(index, dtype)?.unsqueeze(0)).chain([Ok(none)]);
            let stack = Tensor::concat(&matrices.collect::<Result<Vec<_>>>()?, 0)?;
            return Ok(if self.is_transposed { stack.permuted(&[0, 2, 1]) } else { stack });
        }
        if self.is_transposed || range.is_empty() {
            return self.dequantised(dtype)?.slice(0, range);
        }
        if self.is_on_host() {
            return self.rows_from_host(&Vec::from_iter(range.map(|row| row as i32)), dtype);
        }
        let is_needed = |index: &usize| {
            let rows = &self.slabs[*index].rows;
            rows.start < range.end && range.start < rows.end
        };
        let part = |index| {
            self.with_slab(index, |rows, slab| {
                let indices = Tensor::arange(range.start.max(rows.start), range.end.min(rows.end), 1, &self.device)?;
                let blank = Tensor::constant(0.0, dtype, &[indices.len(), self.shape[1]], &self.device);
                slab.gathered_into(&blank, &indices, rows.start)
            })
        };
        let parts = (0..self.slabs.len()).filter(is_needed).map(part).collect::<Result<Vec<_>>>()?;
        self.in_logical_order(Tensor::concat(&parts, 0)?)
    }

    /// `x · selfᵀ` plus the matmul of the `lora` factors, as `dtype`. `x` is `[rows, inner]`.
    pub fn matmul(&self, x: &Tensor, lora: Option<Factors>, dtype: DType) -> Result<Tensor> {
        let shape = [x.shape()[0], self.shape()[0]];
        if self.is_transposed {
            // The slabs divide the inner axis, so their matmuls are summed.
            let mut sum = lora.map(|lora| sum_of_matmuls(&[lora], DType::F32)).transpose()?;
            for index in 0..self.slabs.len() {
                let product = sum_of_matmuls(&[self.factors(index, x)?], DType::F32)?;
                sum = Some(sum.map_or(Ok(product.clone()), |sum| sum.add(product))?);
            }
            return sum.map_or_else(|| Ok(x.clone()), |sum| sum.cast(dtype));
        }
        let mut result = Tensor::uninitialised(dtype, &shape, &self.device)?;
        for (index, Slab { rows, .. }) in self.slabs.iter().enumerate() {
            let lora = lora.clone().map(|[left, right]| [left, right.narrow(0, rows.start, rows.len())]);
            let direct = if will_track(&[x]) {
                None
            } else {
                self.with_slab(index, |_, slab| slab.matmul_few_rows(&self.in_stored_order(x.clone())?))?
            };
            let product = match (direct, lora) {
                (Some(product), Some(lora)) => product.add(sum_of_matmuls(&[lora], DType::F32)?)?.cast(dtype),
                (Some(product), None) => product.cast(dtype),
                (None, lora) => {
                    sum_of_matmuls(&Vec::from_iter([self.factors(index, x)?].into_iter().chain(lora)), dtype)
                }
            };
            result = result.write_region(Layout::contiguous(&shape).slice(1, rows.start, rows.len(), 1), &product?)?;
        }
        Ok(result)
    }

    /// The gradient of the input of [`matmul`](Self::matmul), which has `shape`: `dy · self` plus the matmul of the
    /// `lora` factors.
    pub fn gradient(&self, dy: &Tensor, lora: Option<Factors>, shape: &[usize]) -> Result<Contribution> {
        match self.slabs.len() {
            1 => Ok(Contribution::Matmuls([self.transposed().factors(0, dy)?].into_iter().chain(lora).collect())),
            _ => self.transposed().matmul(dy, lora, dy.dtype())?.reshaped(shape).map(Contribution::Whole),
        }
    }

    /// The operands of one slab's share of `x · selfᵀ`.
    fn factors(&self, index: usize, x: &Tensor) -> Result<Factors> {
        self.with_slab(index, |rows, slab| {
            let weights = self.in_logical_order(slab.dequantised(x.dtype())?)?;
            Ok(if self.is_transposed {
                [x.slice(1, rows.clone())?, weights.permuted(&[1, 0])]
            } else {
                [x.clone(), weights]
            })
        })
    }
}

impl Storage {
    fn words(&self) -> Result<Tensor> {
        match self {
            Self::Device(words) => Ok(words.clone()),
            Self::Host(offloaded) => offloaded.streamed(),
            Self::File(_) => Err(Error::invalid("", "a table that stays in its file can only be read by row")),
        }
    }
}

fn max_slab_rows(columns: usize, device: &Device) -> usize {
    let window = hardware(device).map_or(usize::MAX, |hardware| hardware.can.window_bytes() as usize);
    (SLAB_LEN.min(window / 4) / columns).max(1)
}

/// How many of a stack's `count` matrices of `len` weights share a slab. They need no scratch copy, so a slab may fill a binding.
fn matrices_in_a_slab(format: Format, [count, len]: [usize; 2], device: &Device) -> usize {
    /// A shader counts a slab's weights in 32 bits, and streaming holds a few slabs at once.
    const MAX_BYTES: usize = 320 << 20;
    let window = hardware(device).map_or(usize::MAX, |hardware| hardware.can.window_bytes() as usize);
    let most = (MAX_BYTES.min(window) / (4 * Regions::of(format.spec(), len).words)).max(1);
    count.div_ceil(count.div_ceil(most))
}

/// Splits `all` into consecutive ranges of at most `len`.
pub fn pieces(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |start| start..all.end.min(start.saturating_add(len)))
}

/// [`Format::encode`] on every core.
pub fn encode(format: Format, weights: &[f32]) -> Result<Vec<u8>> {
    let parts = threads::map(weights.chunks(1 << 14).collect(), |part| format.encode(part));
    Ok(parts.into_iter().collect::<Result<Vec<_>>>()?.concat())
}
