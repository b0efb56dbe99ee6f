//! GGUF, llama.cpp's file format: typed metadata, a list of tensors, and their data.

mod read;
mod write;

use std::io::Read;
use std::path::{Path, PathBuf};

use super::Config;
use super::pieces::Stored;
use crate::error::require;
use crate::{Error, Result};
pub use write::{GgufPiece, GgufTensor};

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

/// The type codes of the metadata values that are written. Others can be read too.
const U32: u32 = 4;
const I32: u32 = 5;
const U64: u32 = 10;
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A GGUF file, or all the parts of one that is split, of which only the header has been read.
/// [`Weights`](crate::nn::Weights) loads its tensors.
#[derive(Debug)]
pub struct Gguf {
    /// The metadata, under its dotted keys.
    pub metadata: Config,
    pub(crate) tensors: Vec<(String, Stored)>,
    has_data: bool,
}

impl Gguf {
    /// Whether a file's name ends in `.gguf`, or its first bytes say that it is one.
    pub fn is_gguf(path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        let mut start = [0; 4];
        let mut read = || std::fs::File::open(path)?.read_exact(&mut start);
        !path.is_dir() && (Self::has_gguf_extension(path) || (path.is_file() && read().is_ok() && start == *MAGIC))
    }

    /// Whether `path` ends in `.gguf`, in any letter case.
    pub fn has_gguf_extension(path: impl AsRef<Path>) -> bool {
        path.as_ref().extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
    }

    /// Reads the header. For a split file, give any part; the others must be beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let given = read::header(path)?;
        let count: usize = given.metadata.get("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(given);
        }
        let parts = Self::part_names(&path.file_name().unwrap_or_default().to_string_lossy());
        require!(in path, parts.len() == count, "it is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf");
        let paths: Vec<PathBuf> = parts.iter().map(|name| path.with_file_name(name)).collect();
        let mut whole = read::header(&paths[0])?;
        for path in &paths[1..] {
            whole.tensors.extend(read::header(path)?.tensors);
        }
        match whole.metadata.get::<usize>("split.tensors.count")? {
            Some(count) if count != whole.tensors.len() => Err(Error::file(
                path,
                format_args!("its parts hold {} tensors, and should hold {count}", whole.tensors.len()),
            )),
            _ => Ok(whole),
        }
    }

    /// Reads the header of a file that is not on disk, from the start of each of its `parts`. It is `None` if `open` gives
    /// nothing, or a header is cut short or damaged. A tensor in an unsupported format is an error.
    pub fn read_headers<R: Read>(
        parts: &[String],
        mut open: impl FnMut(&str) -> Result<Option<R>>,
    ) -> Result<Option<Self>> {
        let mut whole: Option<Self> = None;
        for name in parts {
            let Some(start) = open(name)? else { return Ok(None) };
            let Some(part) = read::streamed_header(name.as_ref(), start)? else { return Ok(None) };
            match &mut whole {
                Some(whole) => whole.tensors.extend(part.tensors),
                None => whole = Some(part),
            }
        }
        Ok(whole)
    }

    /// Whether its tensors' values can be read: not if it came from [`read_headers`](Self::read_headers).
    pub fn has_data(&self) -> bool {
        self.has_data
    }

    /// Replaces a tensor with `parts`: each is a name, and how many of its rows come next. Any rows after those are left out.
    pub fn split_rows<'a>(&mut self, name: &str, parts: impl IntoIterator<Item = (&'a str, usize)>) -> Result<()> {
        let whole = self.tensors.remove(self.position(name)?).1;
        let mut first_row = 0;
        for (name, rows) in parts {
            self.tensors.push((name.to_owned(), whole.rows(first_row..first_row.saturating_add(rows))?));
            first_row += rows;
        }
        Ok(())
    }

    /// The names of all the parts, given that of one. A file that is not split is its only part.
    pub fn part_names(name: &str) -> Vec<String> {
        let split = || {
            let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
            let (stem, own) = start.rsplit_once('-')?;
            own.parse::<u16>().ok().and(count.parse::<u16>().ok()).map(|count| (stem, count))
        };
        match split() {
            Some((stem, count)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
            None => vec![name.to_owned()],
        }
    }

    /// The row-major shape of a tensor, if the file has it. GGUF itself lists the axes in reverse.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.iter().find(|(own, _)| own == name).map(|(_, tensor)| &*tensor.shape)
    }

    /// All the values of a tensor, dequantised.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        let (_, tensor) = &self.tensors[self.position(name)?];
        if !self.has_data {
            return Err(self.metadata.error("only its header is here"));
        }
        tensor.floats(0..tensor.len())
    }

    fn position(&self, name: &str) -> Result<usize> {
        let found = self.tensors.iter().position(|(own, _)| own == name);
        found.ok_or_else(|| self.metadata.error(format_args!("it has no tensor {name}")))
    }
}
