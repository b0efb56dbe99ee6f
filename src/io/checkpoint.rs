//! Checkpoints: safetensors files with a format version and a checksum.

use std::path::Path;

use flate2::Crc;
use serde_json::json;

use super::array::{Arrays, download, upload};
use super::{Metadata, Parsed, Tensors, file, safetensors};
use crate::{Device, Error, Result};

/// The format versions that can be read; the last is the one written. They differ only in a run's record, which `train`
/// migrates.
const VERSIONS: [&str; 2] = ["1", "2"];
const VERSION_KEY: &str = "format_version";
const CHECKSUM_KEY: &str = "crc32";

/// Writes a safetensors file whose header also holds a format version and a checksum of all the rest.
///
/// ```
/// # use std::collections::BTreeMap;
/// # use tilegrad::{Device, Tensor, io};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("checkpoint.safetensors");
/// let device = Device::cpu();
/// let state = BTreeMap::from([("weight".to_owned(), Tensor::eye(2, &device)?)]);
/// io::save_checkpoint(&path, &state, &BTreeMap::from([("step".to_owned(), "7".to_owned())]))?;
/// let (state, metadata) = io::load_checkpoint(&path, &device)?;
/// assert_eq!(state["weight"].shape(), [2, 2]);
/// assert_eq!(metadata["step"], "7");
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn save_checkpoint(path: impl AsRef<Path>, tensors: &Tensors, metadata: &Metadata) -> Result<()> {
    if let Some(key) = [VERSION_KEY, CHECKSUM_KEY].into_iter().find(|&key| metadata.contains_key(key)) {
        return Err(Error::invalid("save_checkpoint", format_args!("the metadata key {key} is reserved")));
    }
    let arrays = download(tensors)?;
    let mut metadata = metadata.clone();
    metadata.insert(CHECKSUM_KEY.to_owned(), checksum(&arrays, &metadata));
    metadata.insert(VERSION_KEY.to_owned(), VERSIONS[1].to_owned());
    safetensors::write(path.as_ref(), &arrays, &metadata)
}

/// The tensors and metadata that [`save_checkpoint`] was given. A change to any of them is an error.
pub fn load_checkpoint(path: impl AsRef<Path>, device: &Device) -> Result<(Tensors, Metadata)> {
    let bytes = file::read(path.as_ref())?;
    let blame = |cause| Error::file(&path, cause);
    let (arrays, metadata) = parse(&bytes).map_err(blame)?;
    Ok((upload(arrays, device, blame)?, metadata))
}

fn parse(bytes: &[u8]) -> Parsed<(Arrays<'_>, Metadata)> {
    let (arrays, mut metadata) = safetensors::parse(bytes)?;
    let version = metadata.remove(VERSION_KEY).ok_or("not a checkpoint: the header has no format version")?;
    if !VERSIONS.contains(&&*version) {
        return Err(format!("the checkpoint has format version {version}, and this tilegrad reads versions 1 and 2"));
    }
    if metadata.remove(CHECKSUM_KEY) != Some(checksum(&arrays, &metadata)) {
        return Err("damaged: the contents do not match their checksum".to_owned());
    }
    Ok((arrays, metadata))
}

/// Covers the file's contents and not its layout, so that a copy saved by another library passes too.
fn checksum(arrays: &Arrays, metadata: &Metadata) -> String {
    let mut crc = Crc::new();
    crc.update(json!(metadata).to_string().as_bytes());
    for (name, array) in arrays {
        crc.update(json!([name, safetensors::dtype_of(array.number), array.shape]).to_string().as_bytes());
        crc.update(&array.bytes);
    }
    format!("{:08x}", crc.sum())
}
