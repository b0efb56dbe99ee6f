//! Reading what NumPy and the safetensors package wrote (`tests/files/make.py`), and writing it back.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use tilegrad::{DType, Device, Result, Tensor, f16, io};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files").join(name)
}

pub fn idx_bytes(shape: &[u32], elements: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(elements.iter().copied()).collect()
}

pub fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Every tensor's name, dtype, shape and bits.
pub fn contents(tensors: &BTreeMap<String, Tensor>) -> Vec<(String, DType, Vec<usize>, Vec<u32>)> {
    let bits = |tensor: &Tensor| match tensor.dtype() {
        DType::I32 => tensor.to_vec::<i32>().unwrap().into_iter().map(i32::cast_unsigned).collect(),
        _ => tensor.to_vec::<f32>().unwrap().into_iter().map(f32::to_bits).collect(),
    };
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec(), bits(tensor))).collect()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("this should have failed").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

fn assorted(device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = vec![
        ("view", Tensor::new([[1.5, f32::NEG_INFINITY, -0.0], [4.0, 5.0, 6.0]], device)?.t()?),
        ("layer.0/ints", Tensor::new([i32::MIN, 16_777_217, i32::MAX], device)?),
        ("größe", Tensor::new([true, false, true], device)?),
        ("scalar", Tensor::new(7.0, device)?),
        ("empty", Tensor::zeros([2, 0], device)?),
    ];
    tensors.push(("half", Tensor::new([f16::from_f32(0.1), f16::MAX, f16::NEG_ONE], device)?));
    Ok(tensors.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect())
}

#[test]
fn every_type_and_layout_that_python_writes_has_its_values() -> Result<()> {
    let count: Vec<f32> = (0..24_u8).map(f32::from).collect();
    for device in [Device::cpu(), Device::gpu()?] {
        let (safetensors, metadata) = io::load_safetensors_with_metadata(fixture("types.safetensors"), &device)?;
        assert_eq!(metadata["format"], "np");
        let in_memory = io::safetensors_from_bytes(&fs::read(fixture("types.safetensors")).unwrap(), &device)?;
        assert_eq!(contents(&in_memory), contents(&safetensors));
        for (mut tensors, len) in [(io::load_npz(fixture("types.npz"), &device)?, 17), (safetensors, 15)] {
            assert_eq!(tensors.len(), len);
            let mut take = |name| tensors.remove(name).unwrap();
            assert_eq!(take("bool").to_vec::<bool>()?, [true, false, false].repeat(8));
            assert_eq!(take("empty").shape(), [0, 3]);
            let scalar = take("scalar");
            assert_eq!((scalar.rank(), scalar.item::<f32>()?), (0, 2.5));
            for (name, tensor) in tensors {
                let dtype = match name.contains('f') {
                    true if name == "f2" => DType::F16,
                    true => DType::F32,
                    false => DType::I32,
                };
                assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &[2, 3, 4][..]), "{name}");
                assert_eq!(tensor.to_vec::<f32>()?, count, "{name}");
            }
        }
        assert_eq!(io::load_npy(fixture("fortran.npy"), &device)?.to_vec::<f32>()?, count);
    }
    Ok(())
}

#[test]
fn what_does_not_fit_a_tensor_names_the_file_and_the_cause() {
    let device = Device::cpu();
    for (name, cause) in [
        ("too_large_i8.npy", "element 1 is 2147483648"),
        ("too_large_f8.npy", "element 2 is 1e39"),
        ("objects.npy", "pickled"),
        ("complex.npy", "<c16 is not supported"),
        ("structured.npy", "structured"),
        ("types.npz", "zip archive"),
        ("absent.npy", "os error 2"),
    ] {
        assert_fails(io::load_npy(fixture(name), &device), &[name, cause]);
    }
    assert_fails(io::load_npz(fixture("fortran.npy"), &device), &["fortran.npy", "one array"]);
    assert_fails(io::load_npz(fixture("keras.npz"), &device), &["keras.npz", "names", "not supported"]);
    assert_fails(io::load_safetensors(fixture("types.npz"), &device), &["types.npz", "zip archive"]);
    assert_fails(io::load_checkpoint(fixture("types.safetensors"), &device), &["not a checkpoint"]);
    assert_fails(io::load_idx(fixture("make.py"), &device), &["make.py", "not an IDX file"]);
}

#[test]
fn saved_tensors_come_back_bit_for_bit_from_the_same_bytes_on_any_device() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let metadata: BTreeMap<_, _> = ('a'..='z').map(|key| (key.to_string(), format!("\"{key}\"\n"))).collect();
    for device in [Device::cpu(), Device::gpu()?] {
        let tensors = assorted(&device)?;
        let on_cpu = tensors.iter().map(|(name, x)| Ok((name.clone(), x.to_device(&Device::cpu())?)));
        for (suffix, tensors) in [("", &tensors), ("2", &on_cpu.collect::<Result<_>>()?)] {
            io::save_safetensors_with_metadata(path(&format!("plain{suffix}")), tensors, &metadata)?;
            io::save_checkpoint(path(&format!("checkpoint{suffix}")), tensors, &metadata)?;
            io::save_npz(path(&format!("npz{suffix}")), tensors)?;
        }
        for name in ["plain", "checkpoint", "npz"] {
            assert_eq!(fs::read(path(name)).unwrap(), fs::read(path(&format!("{name}2"))).unwrap(), "{name}");
        }
        let plain = io::load_safetensors_with_metadata(path("plain"), &device)?;
        for (loaded, strings) in [plain, io::load_checkpoint(path("checkpoint"), &device)?] {
            assert_eq!((contents(&loaded), &strings), (contents(&tensors), &metadata));
        }
        assert_eq!(contents(&io::load_npz(path("npz"), &device)?), contents(&tensors));
        let through_npy = |(name, tensor): (&String, &Tensor)| {
            io::save_npy(path("npy"), tensor)?;
            Ok((name.clone(), io::load_npy(path("npy"), &device)?))
        };
        assert_eq!(contents(&tensors.iter().map(through_npy).collect::<Result<_>>()?), contents(&tensors));
    }
    Ok(())
}

#[test]
fn idx_is_big_endian_and_is_unpacked_whatever_its_name() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let shorts = [0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 1, 2, 0xff, 0xfe];
    for (name, bytes) in [("plain.gz", shorts.to_vec()), ("packed", gzipped(&shorts))] {
        fs::write(folder.path().join(name), bytes).unwrap();
        let tensor = io::load_idx(folder.path().join(name), &device)?;
        assert_eq!((tensor.shape(), tensor.to_vec::<i32>()?), (&[1, 2][..], vec![258, -2]));
    }
    Ok(())
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    io::write_atomically(&path, |file| file.write_all(b"old"))?;
    let failed = io::write_atomically(&path, |file| {
        file.write_all(&[0; 100_000])?;
        assert_eq!(fs::read(&path)?, b"old");
        Err(std::io::ErrorKind::StorageFull.into())
    });
    assert_fails(failed, &["file: cannot be written"]);
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
    assert_fails(io::save_npz(folder.path(), &BTreeMap::new()), &["not an ordinary file"]);
    Ok(())
}

#[test]
fn a_checkpoint_of_a_later_version_is_refused() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let metadata = BTreeMap::from([("format_version".to_owned(), "3".to_owned())]);
    io::save_safetensors_with_metadata(&file, &BTreeMap::new(), &metadata)?;
    assert_fails(io::load_checkpoint(&file, &Device::cpu()), &["format version 3", "reads versions 1 and 2"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_permissions() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("private.npy");
    let x = Tensor::eye(2, &Device::cpu())?;
    tilegrad::io::save_npy(&path, &x)?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    tilegrad::io::save_npy(&path, &x)?;
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    Ok(())
}
