//! Arrow's cells as JSON.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow_array::cast::AsArray;
use arrow_array::{Array, StructArray};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow_schema::{ArrowError, DataType, FieldRef};
use serde_json::json;

use super::json::MAX_ROW_BYTES;

/// About how much JSON is made at once.
const JSON_BYTES: usize = 1 << 20;

/// A row that is too long is `None`. Nulls within a cell are left out, since Arrow gives every object in a column the keys of all
/// the others.
pub fn first_rows_as_json(batch: &StructArray) -> Result<Vec<Option<String>>, ArrowError> {
    let texts = Arc::new(Texts::default());
    let options = EncoderOptions::default().with_explicit_nulls(false).with_encoder_factory(texts.clone());
    let mut columns = Vec::new();
    for (field, cells) in batch.fields().iter().zip(batch.columns()) {
        columns.push((format!("{}:", json!(field.name())), make_encoder(field, cells, &options)?));
    }
    let mut rows = Vec::new();
    let mut bytes = 0;
    while rows.len() < batch.len() && bytes < JSON_BYTES {
        let row = rows.len();
        let mut json = vec![b'{'];
        for (key, encoder) in &mut columns {
            json.extend(key.as_bytes());
            if encoder.is_null(row) {
                json.extend(b"null")
            } else {
                encoder.encode(row, &mut json)
            }
            json.push(b',');
        }
        json.pop_if(|last| *last == b',');
        json.push(b'}');
        bytes += json.len();
        let fits = json.len() <= MAX_ROW_BYTES && !texts.has_overflowed.load(Relaxed);
        rows.push(fits.then(|| String::from_utf8(json)).transpose().map_err(|error| error.utf8_error())?);
    }
    Ok(rows)
}

/// Encodes strings and bytes, up to the limit of a row. A list with too many items for one is refused.
#[derive(Debug, Default)]
struct Texts {
    has_overflowed: Arc<AtomicBool>,
}

struct TextEncoder<'a> {
    cell: Box<dyn Fn(usize) -> &'a [u8] + 'a>,
    /// Whether it has the type `arrow.json`, as which `datasets` keeps objects of mixed keys.
    is_json: bool,
    has_overflowed: Arc<AtomicBool>,
}

impl EncoderFactory for Texts {
    fn make_default_encoder<'a>(
        &self,
        mut field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let cell: Box<dyn Fn(usize) -> &'a [u8]> = match array.data_type() {
            DataType::Utf8 => Box::new(|row| array.as_string::<i32>().value(row).as_bytes()),
            DataType::LargeUtf8 => Box::new(|row| array.as_string::<i64>().value(row).as_bytes()),
            DataType::Utf8View => Box::new(|row| array.as_string_view().value(row).as_bytes()),
            DataType::Binary => Box::new(|row| array.as_binary::<i32>().value(row)),
            DataType::LargeBinary => Box::new(|row| array.as_binary::<i64>().value(row)),
            DataType::BinaryView => Box::new(|row| array.as_binary_view().value(row)),
            // JSON has no such map, and no field of an example is one.
            DataType::Map(..) if !array.as_map().key_type().is_string() => Box::new(|_| b""),
            _ if longest_list(array) > MAX_ROW_BYTES / 8 => {
                return Err(ArrowError::JsonError("a list is past a row's limit of 128 MiB".into()));
            }
            _ => return Ok(None),
        };
        // A list's items come with the list's own field.
        while let DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) =
            field.data_type()
        {
            field = item;
        }
        let is_json = field.extension_type_name() == Some("arrow.json");
        let encoder = TextEncoder { cell, is_json, has_overflowed: self.has_overflowed.clone() };
        Ok(Some(NullableEncoder::new(Box::new(encoder), array.nulls().cloned())))
    }
}

fn longest_list(array: &dyn Array) -> usize {
    let longest = match array.data_type() {
        DataType::List(_) => array.as_list::<i32>().offsets().lengths().max(),
        DataType::LargeList(_) => array.as_list::<i64>().offsets().lengths().max(),
        DataType::FixedSizeList(_, len) => Some(len.unsigned_abs() as usize),
        _ => None,
    };
    longest.unwrap_or(0)
}

impl Encoder for TextEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let bytes = (self.cell)(row);
        if out.len() + bytes.len() > MAX_ROW_BYTES {
            return self.has_overflowed.store(true, Relaxed);
        }
        // Writing to a vector cannot fail.
        let _ = match str::from_utf8(bytes) {
            Ok(_) if self.is_json => return out.extend_from_slice(bytes),
            // Some writers do not mark their strings as such.
            Ok(text) => serde_json::to_writer(out, text),
            Err(_) => serde_json::to_writer(out, &json!({ "bytes": bytes.len() })),
        };
    }
}
