//! IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the elements, all big-endian.

use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::Parsed;
use super::array::{Array, Number};
use super::file::{self, explain};
use crate::{Device, Error, Result, Tensor};

/// The array in an IDX file, gzipped or not. For training, [`Dataset`](crate::data::Dataset) keeps images on the host.
pub fn load_idx(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    read(path.as_ref())?.to_tensor(device, |cause| Error::file(&path, cause))
}

pub fn read(path: &Path) -> Result<Array<'static>> {
    parse(&file::read(path)?).map_err(|cause| Error::file(path, cause))
}

pub fn parse(bytes: &[u8]) -> Parsed<Array<'static>> {
    // Browsers unpack a download and keep its name, so the name does not tell.
    if bytes.starts_with(&[0x1f, 0x8b]) { parse_plain(MultiGzDecoder::new(bytes)) } else { parse_plain(bytes) }
}

fn parse_plain(mut reader: impl Read) -> Parsed<Array<'static>> {
    let mut word = || {
        let mut word = [0; 4];
        reader.read_exact(&mut word).map(|()| word).map_err(explain)
    };
    let magic = word()?;
    let number = match magic {
        [0, 0, 0x08, _] => Number::U8,
        [0, 0, 0x09, _] => Number::I8,
        [0, 0, 0x0b, _] => Number::I16,
        [0, 0, 0x0c, _] => Number::I32,
        [0, 0, 0x0d, _] => Number::F32,
        [0, 0, 0x0e, _] => Number::F64,
        _ => return Err(format!("not an IDX file: it starts with \"{}\"", magic.escape_ascii())),
    };
    let shape = (0..magic[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Parsed<Vec<_>>>()?;
    // The buffer grows with the data that is really there. Asking for one byte more checks gzip's checksum.
    let mut bytes = Vec::new();
    reader.take((number.size_of(&shape)? as u64).saturating_add(1)).read_to_end(&mut bytes).map_err(explain)?;
    let mut array = Array::new(number, shape, bytes)?;
    array.swap_bytes();
    Ok(array)
}
