//! Reading a header. Every count is checked against the file's size and a limit before anything is allocated for it.

use std::fs::File;
use std::io::{BufReader, Read, Take};
use std::path::Path;

use serde_json::{Map, Value};

use super::{ARRAY, BOOL, DEFAULT_ALIGNMENT, F32, Gguf, I32, MAGIC, STRING, U32};
use crate::io::pieces::{Encoding, Stored};
use crate::io::{Config, Parsed};
use crate::{Error, Format, Result};

/// The largest vocabularies need about 16 MB, and 1.3 million values.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_VALUES: u64 = 1 << 21;
const MAX_ENTRIES: u64 = 1 << 16;

struct Reader<R> {
    file: Take<BufReader<R>>,
    /// How many more array elements the header may hold.
    values: u64,
    /// The error for reading past the end of `file`.
    eof_message: &'static str,
    /// Whether it stopped at a tensor whose format is not supported.
    met_unsupported: bool,
}

pub fn header(path: &Path) -> Result<Gguf> {
    let unreadable = |error| Error::file(path, error);
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    Reader::new(file, size).header(path, size).map_err(|cause| Error::file(path, cause))
}

/// See [`Gguf::read_headers`].
pub fn streamed_header(path: &Path, start: impl Read) -> Result<Option<Gguf>> {
    const ANY_SIZE: u64 = u64::MAX / 2;
    let mut reader = Reader::new(start, ANY_SIZE);
    match reader.header(path, ANY_SIZE) {
        Ok(file) => Ok(Some(Gguf { has_data: false, ..file })),
        Err(cause) if reader.met_unsupported => Err(Error::file(path, cause)),
        Err(_) => Ok(None),
    }
}

impl<R: Read> Reader<R> {
    fn new(file: R, size: u64) -> Self {
        let eof_message = match size > MAX_HEADER_BYTES {
            true => "damaged: its header runs past the limit of 64 MiB",
            false => "cut short or damaged: the file ends before its header does",
        };
        let file = BufReader::new(file).take(size.min(MAX_HEADER_BYTES));
        Self { file, values: MAX_VALUES, eof_message, met_unsupported: false }
    }

    fn header(&mut self, path: &Path, size: u64) -> Parsed<Gguf> {
        match &self.bytes()? {
            MAGIC => {}
            b"vers" => return Err("this is a Git LFS pointer; fetch the file itself with `git lfs pull`".into()),
            _ => return Err("not a GGUF file".into()),
        }
        match self.u32()? {
            2 | 3 => {}
            other if other.swap_bytes() <= 3 => return Err("big-endian GGUF is not supported".into()),
            other => return Err(format!("GGUF version {other} is not supported; 2 and 3 are")),
        }
        let tensors = self.count(MAX_ENTRIES, "tensors")?;
        let keys = self.count(MAX_ENTRIES, "settings")?;
        let mut entries = Map::new();
        for _ in 0..keys {
            let name = self.string()?;
            let kind = self.u32()?;
            if entries.insert(name.clone(), self.value(kind)?).is_some() {
                return Err(format!("damaged: two settings are both {name:.80}"));
            }
        }
        let alignment = entries.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|x| x.is_power_of_two()).ok_or("damaged: its alignment is no power of two")?;
        let mut listed = (0..tensors).map(|_| self.tensor(path)).collect::<Parsed<Vec<_>>>()?;

        let start = (size.min(MAX_HEADER_BYTES) - self.file.limit()).next_multiple_of(alignment);
        listed.sort_by_key(|(tensor, _)| tensor.offset);
        let mut used = start;
        for (tensor, bytes) in &mut listed {
            tensor.offset = tensor.offset.saturating_add(start);
            if tensor.offset < used {
                return Err(format!("damaged: {:.80} overlaps another tensor", tensor.name));
            }
            used = tensor.offset.saturating_add(*bytes);
            if used > size {
                return Err(format!("cut short or damaged: {:.80} ends past the file's {size} bytes", tensor.name));
            }
        }
        let tensors = listed.into_iter().map(|(tensor, _)| (tensor.name.clone(), tensor)).collect();
        Ok(Gguf { metadata: Config::from_entries(path, entries), tensors, has_data: true })
    }

    /// Reads a tensor's entry, and returns it with the size of its data in bytes.
    fn tensor(&mut self, path: &Path) -> Parsed<(Stored, u64)> {
        let name = self.string()?;
        let rank = self.u32()?;
        if rank > 4 {
            return Err(format!("damaged: {name:.80} has {rank} axes"));
        }
        let mut shape = (0..rank).map(|_| self.u64().map(|size| size as usize)).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let format = Format::of_gguf_type(self.u32()?);
        self.met_unsupported = format.is_err();
        let format = format.map_err(|cause| format!("{name:.80}: {cause}"))?;
        let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
        let len = len.filter(|len| (1..usize::MAX / 8).contains(len));
        let len = len.filter(|_| shape.last().unwrap_or(&1).is_multiple_of(format.block_len()));
        let len = len.ok_or_else(|| format!("damaged: {name:.80} cannot be {format} of shape {shape:?}"))?;
        Ok((Stored::new(name, &shape, Encoding::Blocks(format), path, self.u64()?), format.bytes(len) as u64))
    }

    fn value(&mut self, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            U32 => self.u32()?.into(),
            I32 => i32::from_le_bytes(self.bytes()?).into(),
            // By way of its shortest decimal, so that 1e-5 stays 1e-5.
            F32 => f32::from_le_bytes(self.bytes()?).to_string().parse::<f64>().ok().into(),
            BOOL => (self.bytes()? != [0]).into(),
            STRING => self.string()?.into(),
            ARRAY => {
                let kind = self.u32()?;
                let count = self.count(self.values, "values")?;
                if kind == ARRAY {
                    return Err("lists of lists are not supported".into());
                }
                self.values -= count;
                let mut values = crate::error::with_room(count as usize).map_err(|error| error.to_string())?;
                for _ in 0..count {
                    values.push(self.value(kind)?);
                }
                Value::Array(values)
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(format!("damaged: a setting has the unknown type {kind}")),
        })
    }

    fn count(&mut self, most: u64, what: &str) -> Parsed<u64> {
        match self.u64()? {
            count if count > self.file.limit() => Err(self.eof_message.into()),
            count if count > most => Err(format!("damaged: it has {count} {what}, and at most {most} are read")),
            count => Ok(count),
        }
    }

    fn string(&mut self) -> Parsed<String> {
        let mut bytes = vec![0; self.count(MAX_HEADER_BYTES / 2, "bytes in one text")? as usize];
        self.file.read_exact(&mut bytes).map_err(|_| self.eof_message)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn bytes<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes).map(|()| bytes).map_err(|_| self.eof_message.into())
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.bytes().map(u64::from_le_bytes)
    }
}
