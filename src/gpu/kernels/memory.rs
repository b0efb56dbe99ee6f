//! The workgroup memory that a shader declares, as naga lays it out.

use std::sync::LazyLock;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::source;
use crate::kernel::Setting;
use crate::{Error, Result};

type Settings = Vec<(&'static str, Setting)>;

/// The bytes of the `var<workgroup>`s in `file`, which a shader includes, and which depends only on `settings`.
pub fn workgroup_bytes(file: &'static str, settings: Settings) -> Result<usize> {
    /// Tiles come from short tables, so this cache stays small.
    static KNOWN: LazyLock<Mutex<FxHashMap<(&str, Settings), usize>>> = LazyLock::new(Mutex::default);
    let key = (file, settings);
    if let Some(&bytes) = KNOWN.lock().get(&key) {
        return Ok(bytes);
    }
    let (_, settings) = &key;
    let bytes = measure(&source::with_settings(file, settings)?)?;
    KNOWN.lock().insert(key, bytes);
    Ok(bytes)
}

fn measure(wgsl: &str) -> Result<usize> {
    /// WebGPU rounds each variable up to this.
    const ALIGNMENT: u32 = 16;
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| Error::Shader { message: error.emit_to_string(wgsl) })?;
    let variables = module.global_variables.iter().filter(|(_, x)| x.space == naga::AddressSpace::WorkGroup);
    let sizes = variables.map(|(_, x)| module.types[x.ty].inner.size(module.to_ctx()).next_multiple_of(ALIGNMENT));
    Ok(sizes.sum::<u32>() as usize)
}
