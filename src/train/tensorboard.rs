//! TensorBoard's event files: protocol buffers in TFRecord frames.

use prost::Message;
use web_time::SystemTime;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".tilegrad";
const CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
/// `SessionLog.START`.
const START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// For a run that goes on after `step`. TensorBoard reads a folder's files in the order of their names.
pub fn file_name(step: usize) -> String {
    format!("{PREFIX}{}.{step:010}{SUFFIX}", now() as u64)
}

pub fn is_file_name(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

/// The start of a file. It has a reader forget what earlier files have after `step`, which a killed run will take again.
pub fn opening(step: usize) -> Vec<u8> {
    let mut bytes = framed(Event { file_version: Some("brain.Event:2".into()), ..Event::default() });
    let first_new = if step == 0 { 0 } else { step as i64 + 1 };
    bytes.extend(framed(Event {
        step: first_new,
        session_log: Some(SessionLog { status: START }),
        ..Event::default()
    }));
    bytes
}

pub fn scalars(step: usize, figures: impl Iterator<Item = (String, f64)>) -> Vec<u8> {
    let values = figures.map(|(tag, figure)| Scalar { tag, simple_value: Some(figure as f32) }).collect();
    framed(Event { step: step as i64, summary: Some(Summary { values }), ..Event::default() })
}

fn framed(event: Event) -> Vec<u8> {
    let masked_checksum =
        |bytes: &[u8]| CRC32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let message = Event { wall_time: now(), ..event }.encode_to_vec();
    let len = (message.len() as u64).to_le_bytes();
    [&len[..], &masked_checksum(&len), &message, &masked_checksum(&message)].concat()
}
