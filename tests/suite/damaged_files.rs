//! Cut and altered files give an error or the right data, never a panic or a huge allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tilegrad::data::Dataset;
use tilegrad::{Device, Result, Tensor, io};

use crate::files::{assert_fails, contents, fixture, gzipped, idx_bytes};

/// The files here are a few kilobytes.
const MOST_BYTES: usize = 1 << 20;
/// More than any buffer of a decompressor or a compressor.
const LARGE: usize = 1 << 19;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
    /// How many more large requests are granted.
    static GRANTS: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Notes each thread's largest request, and refuses its large ones when told to.
struct Watchful;

#[global_allocator]
static ALLOCATOR: Watchful = Watchful;

// SAFETY: a call is refused or goes on to the system's allocator unchanged, and the note itself allocates nothing.
unsafe impl GlobalAlloc for Watchful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        if layout.size() >= LARGE && GRANTS.replace(GRANTS.get().saturating_sub(1)) == 0 {
            return std::ptr::null_mut();
        }
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

type Tensors = BTreeMap<String, Tensor>;
type Loader = fn(&Path, &Device) -> Result<Tensors>;

const IDX: Loader = |path, device| Ok([(String::new(), io::load_idx(path, device)?)].into());
const NPY: Loader = |path, device| Ok([(String::new(), io::load_npy(path, device)?)].into());
const NPZ: Loader = |path, device| io::load_npz(path, device);
const SAFETENSORS: Loader = |path, device| io::load_safetensors(path, device);
/// The metadata shows in the names, so that it is compared too.
const CHECKPOINT: Loader = |path, device| {
    let (tensors, metadata) = io::load_checkpoint(path, device)?;
    Ok(tensors.into_iter().map(|(name, tensor)| (format!("{name} {metadata:?}"), tensor)).collect())
};

fn load(loader: Loader, bytes: &[u8], device: &Device) -> Result<Tensors> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sample");
    fs::write(&path, bytes).unwrap();
    LARGEST.set(0);
    let result = loader(&path, device);
    assert!(LARGEST.get() < MOST_BYTES, "{} bytes were allocated at once", LARGEST.get());
    result.inspect_err(|error| assert!(error.to_string().contains("sample: "), "the file is not named: {error}"))
}

fn saved(save: impl FnOnce(&Path) -> Result<()>) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join("file")).unwrap();
    fs::read(folder.path().join("file")).unwrap()
}

/// Every cut must fail. `check` gets the altered bytes and their tensors, whenever they load.
fn damage(loader: Loader, whole: &[u8], check: impl Fn(&[u8], &Tensors)) {
    let device = Device::cpu();
    check(whole, &load(loader, whole, &device).unwrap());
    for len in 0..whole.len() {
        assert!(load(loader, &whole[..len], &device).is_err(), "the first {len} bytes loaded");
    }
    // Digits and 0xff make sizes large; any other byte mostly breaks the syntax.
    let byte = prop_oneof![any::<u8>(), b'0'..=b'9', Just(0xff), Just(0)];
    let edits = prop::collection::vec((any::<Index>(), byte), 1..4);
    let config = Config { cases: 3000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&edits, |edits| {
        let mut bytes = whole.to_vec();
        edits.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        if let Ok(tensors) = load(loader, &bytes, &device) {
            check(&bytes, &tensors);
        }
        Ok(())
    });
    outcome.unwrap();
}

fn sample() -> Tensors {
    let device = Device::cpu();
    let ints = Tensor::arange(0, 12, 1, &device).and_then(|ints| ints.reshape([3, 4])).unwrap();
    [("ints".to_owned(), ints), ("weight".to_owned(), Tensor::new([0.5, -2.0], &device).unwrap())].into()
}

#[test]
fn a_file_with_a_checksum_gives_its_own_data_or_an_error() {
    let metadata = BTreeMap::from([("step".to_owned(), "12".to_owned())]);
    for (loader, whole) in [
        (IDX, gzipped(&idx_bytes(&[2, 3], &[1, 2, 3, 4, 5, 6]))),
        (NPZ, saved(|path| io::save_npz(path, &sample()))),
        (CHECKPOINT, saved(|path| io::save_checkpoint(path, &sample(), &metadata))),
    ] {
        let right = contents(&load(loader, &whole, &Device::cpu()).unwrap());
        damage(loader, &whole, |_, tensors| assert_eq!(contents(tensors), right));
    }
}

/// With no checksum, an altered file can be another good one, whose elements are its last bytes.
#[test]
fn a_file_without_a_checksum_gives_what_its_bytes_say_or_an_error() {
    let ints = BTreeMap::from([("ints".to_owned(), sample()["ints"].clone())]);
    for (loader, whole, size) in [
        (IDX, idx_bytes(&[3, 4], b"twelve bytes"), 1),
        (NPY, saved(|path| io::save_npy(path, &ints["ints"])), 4),
        (SAFETENSORS, saved(|path| io::save_safetensors(path, &ints)), 4),
    ] {
        damage(loader, &whole, |bytes, tensors| {
            let (header, data) = bytes.split_at(bytes.len() - 12 * size);
            let [(_, _, shape, bits)] = &contents(tensors)[..] else { panic!("not one tensor") };
            assert!(bits.len() <= bytes.len() && bits.len() == shape.iter().product::<usize>());
            if whole.starts_with(header) {
                let word = |element: &[u8]| element.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
                assert_eq!((&shape[..], bits), (&[3, 4][..], &data.chunks(size).map(word).collect()));
            }
        });
    }
    damage(NPY, &fs::read(fixture("fortran.npy")).unwrap(), |_, tensors| assert!(tensors[""].len() <= 24 * 8));
}

#[test]
fn a_header_that_claims_more_than_the_file_holds_is_refused_before_allocating() {
    let npy = |text: &str| [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes()].concat();
    let shaped = |shape: &str| npy(&format!("{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}"));
    let safetensors = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    for (loader, bytes, cause) in [
        (IDX, idx_bytes(&[60_000, 28, 28], &[0; 10]), "needs 47040000 bytes, but there are 10"),
        (IDX, gzipped(&idx_bytes(&[u32::MAX, 1000], &[0; 10])), "cut short"),
        (IDX, idx_bytes(&[u32::MAX; 3], &[]), "impossibly large"),
        (IDX, idx_bytes(&[2], &[0; 3]), "more data"),
        (IDX, idx_bytes(&[1; 9], &[0]), "rank 9"),
        (NPY, b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "the header claims 4294967295 bytes"),
        (NPY, shaped("(1000000000,)"), "cut short"),
        (NPY, shaped("(4294967296, 4294967296)"), "impossibly large"),
        (NPY, shaped("(0, 4000000000)"), "past the limit"),
        (NPY, npy(&"(".repeat(9000)), "damaged"),
        (SAFETENSORS, [&90_000_000_u64.to_le_bytes()[..], b"{}"].concat(), "claims more than"),
        (
            SAFETENSORS,
            safetensors(r#"{"x":{"dtype":"F32","shape":[1000000000],"data_offsets":[0,4000000000]}}"#),
            "cut short",
        ),
        (SAFETENSORS, b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
    ] {
        assert_fails(load(loader, &bytes, &Device::cpu()), &[cause]);
    }
}

/// Lets memory run out at each large request of `job` in turn. One that is not checked ends the process.
#[track_caller]
fn starve<R>(job: impl Fn(&Device) -> Result<R>) {
    for grants in 0.. {
        let device = Device::cpu();
        GRANTS.set(grants);
        let outcome = job(&device).map(drop);
        GRANTS.set(usize::MAX);
        let Err(error) = outcome else { return assert!(grants > 0, "nothing large was asked for") };
        assert!(error.to_string().contains("out of memory") && !error.to_string().contains("damaged"), "{error}");
    }
}

/// In a process of its own, so that a failure does not end the other tests too.
#[test]
fn running_out_of_memory_is_an_error_that_says_so() {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--ignored", "--nocapture", "damaged_files::starved"]).output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(printed.contains("1 passed"), "{printed}\n{errors}");
}

#[test]
#[ignore = "the test above runs it"]
fn starved() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let device = Device::cpu();
    let path = |name: &str| folder.path().join(name);
    let flags = Tensor::from_slice(&vec![true; LARGE], [2, LARGE / 4, 1, 2], &device)?;
    let labels = Tensor::new([0, 1], &device)?;
    let arrays = [("x_train", &flags), ("y_train", &labels), ("x_test", &flags), ("y_test", &labels)];
    let arrays: Tensors = arrays.map(|(name, array)| (name.to_owned(), array.clone())).into();
    io::save_npz(path("npz"), &arrays)?;
    io::save_npy(path("npy"), &flags)?;
    io::save_safetensors(path("safetensors"), &arrays)?;
    io::save_checkpoint(path("checkpoint"), &arrays, &BTreeMap::new())?;
    fs::write(path("idx"), gzipped(&idx_bytes(&[LARGE as u32], &vec![1; LARGE])))?;
    let readers = [(NPZ, "npz"), (NPY, "npy"), (SAFETENSORS, "safetensors"), (CHECKPOINT, "checkpoint"), (IDX, "idx")];
    for (loader, name) in readers {
        starve(|device| loader(&path(name), device));
    }
    starve(|device| Dataset::load(path("npz"))?.train.batch(&[0, 1], device));
    starve(|_| flags.to_vec::<f32>());
    starve(|_| flags.to_vec::<bool>());
    starve(|_| io::save_npy(path("npy"), &flags));
    Ok(())
}
