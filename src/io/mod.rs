//! Tensors in files: safetensors, GGUF, checkpoints, IDX, and with the `data` feature NumPy's `.npy` and `.npz`.
//!
//! Floats load as f32, but f16 stays f16. Integers load as i32. A value that does not fit
//! is an error. Saving gives the same bytes for the same tensors, and replaces a file only once the new one is whole.
//!
//! ```
//! # use std::collections::BTreeMap;
//! # use tilegrad::{Device, Tensor, io};
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("weights.safetensors");
//! let device = Device::cpu();
//! let weights = BTreeMap::from([("bias".to_owned(), Tensor::new([1.0, 2.0], &device)?)]);
//! io::save_safetensors(&path, &weights)?;
//! assert_eq!(io::load_safetensors(&path, &device)?["bias"].to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), tilegrad::Error>(())
//! ```

pub(crate) mod array;
mod checkpoint;
mod config;
pub(crate) mod file;
mod gguf;
pub(crate) mod idx;
mod interleave;
pub(crate) mod joined;
#[cfg(feature = "ndarray")]
mod ndarray;
pub(crate) mod nf4;
#[cfg(feature = "data")]
pub(crate) mod numpy;
pub(crate) mod partial;
pub(crate) mod pieces;
mod quantize;
mod safetensors;
pub(crate) mod text;

pub use checkpoint::{load_checkpoint, save_checkpoint};
pub use config::Config;
pub use file::{path_to_write, path_within, remove_file, write_atomically};
pub use gguf::{Gguf, GgufPiece, GgufTensor};
pub use idx::load_idx;
#[cfg(feature = "data")]
pub use numpy::{load_npy, load_npz, save_npy, save_npz};
pub use quantize::{Rounding, quantize};
pub(crate) use safetensors::save_safetensors_in_pieces;
pub use safetensors::{
    load_safetensors, load_safetensors_with_metadata, safetensors_from_bytes, safetensors_to_bytes, save_safetensors,
    save_safetensors_with_metadata,
};
pub use text::{plain_text, read_text};

use std::collections::BTreeMap;

use crate::Tensor;

type Tensors = BTreeMap<String, Tensor>;
type Metadata = BTreeMap<String, String>;
/// A failure's cause, to which the caller adds the file's name.
pub(crate) type Parsed<T> = Result<T, String>;

/// The file that marks a training run's folder.
#[cfg(feature = "train")]
pub(crate) const CHECKPOINT: &str = "checkpoint.safetensors";
