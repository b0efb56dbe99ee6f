//! Whether a download is the file that the hub described. A cached file is never checked again.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// What is wrong with the contents of `name`, if anything. `hash` is the SHA-256 of a large file, or the Git
/// blob hash of a small one.
pub fn fault(name: &str, file: &mut File, hash: Option<&str>) -> io::Result<Option<&'static str>> {
    let len = file.metadata()?.len();
    let mut start = Vec::new();
    file.rewind()?;
    file.by_ref().take(64).read_to_end(&mut start)?;
    let opening = String::from_utf8_lossy(&start).trim_start().to_lowercase();
    if ["<!doctype html", "<html"].iter().any(|tag| opening.starts_with(tag)) && !name.ends_with(".html") {
        return Ok(Some("it is a web page, such as a proxy's login"));
    }
    file.rewind()?;
    let Some(hash) = hash else { return Ok((!is_complete(name, file, len)).then_some("it is cut short or damaged")) };
    let mut plain = Context::new(if hash.len() == 40 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    // Git keeps only small files itself.
    let mut as_blob = (len < 1 << 26).then(|| plain.clone());
    if let Some(digest) = &mut as_blob {
        digest.update(format!("blob {len}\0").as_bytes());
    }
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = file.read(&mut buffer)? {
        plain.update(&buffer[..count]);
        if let Some(digest) = &mut as_blob {
            digest.update(&buffer[..count]);
        }
    }
    let in_hex =
        |digest: Context| digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let agrees = as_blob.into_iter().chain([plain]).any(|digest| in_hex(digest).eq_ignore_ascii_case(hash));
    Ok((!agrees).then_some("its checksum is not the one that the hub gave"))
}

/// For a file with no hash: JSON and safetensors show whether they are truncated.
fn is_complete(name: &str, file: &mut File, len: u64) -> bool {
    let mut reader = BufReader::new(file);
    match name.rsplit('.').next() {
        Some("json") => serde_json::from_reader::<_, serde::de::IgnoredAny>(reader).is_ok(),
        Some("safetensors") => {
            let mut length = [0; 8];
            let header_len = reader.read_exact(&mut length).map_or(0, |()| u64::from_le_bytes(length));
            let header = serde_json::from_reader::<_, safetensors::tensor::Metadata>(reader.take(header_len));
            header.is_ok_and(|header| Some(header.data_len() as u64) == len.checked_sub(header_len.saturating_add(8)))
        }
        _ => true,
    }
}
