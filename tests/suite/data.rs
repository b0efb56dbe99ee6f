//! Data sets and their batches.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tilegrad::data::{Dataset, Examples, permutation};
use tilegrad::{Device, Result, Tensor, io};

use crate::files::{assert_fails, fixture, gzipped, idx_bytes};

fn inputs(examples: &Examples, index: usize) -> Result<Vec<f32>> {
    examples.batch(&[index], &Device::cpu())?.0.to_vec()
}

#[test]
fn the_digits_are_those_of_scikit_learn() -> Result<()> {
    let digits = Dataset::digits();
    assert_eq!((digits.train.len(), digits.test.len(), digits.train.shape()), (1438, 359, &[1, 8, 8][..]));
    let all = [digits.train.labels(), digits.test.labels()].concat();
    let counts: Vec<usize> = (0..10).map(|digit| all.iter().filter(|&&label| label == digit).count()).collect();
    assert_eq!(counts, [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]);
    assert_eq!(inputs(&digits.train, 0)?[..8], [0.0, 0.0, 5.0, 13.0, 9.0, 1.0, 0.0, 0.0].map(|ink| ink / 16.0));
    Ok(())
}

#[test]
fn shuffled_batches_hold_each_example_once_with_its_label_and_end_short() -> Result<()> {
    let examples = Examples::from_floats((0..10_u8).map(f32::from).collect(), [1], (0..10).collect())?;
    let device = Device::gpu()?;
    let pass = |seed| {
        let read = |batch: Result<(Tensor, Tensor)>| {
            let (inputs, labels) = batch?;
            assert_eq!(inputs.to_vec::<f32>()?, labels.to_vec::<f32>()?);
            labels.to_vec::<i32>()
        };
        examples.batches(4, &device).shuffled(seed).map(read).collect::<Result<Vec<_>>>()
    };
    assert_eq!(pass(1)?.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2]);
    assert_eq!(pass(1)?, pass(1)?);
    assert_ne!(pass(1)?, pass(2)?);
    let mut seen = pass(1)?.concat();
    seen.sort_unstable();
    assert_eq!(seen, examples.labels());
    assert_eq!(examples.batches(4, &device).len(), 3);
    assert_fails(examples.batches(0, &device).next().unwrap(), &["at least 1"]);
    assert_fails(examples.batch(&[10], &device), &["index 10", "10 examples"]);
    assert_fails(Examples::from_bytes(vec![0; 5], [2], vec![0, 1]), &["5 values", "2 examples"]);
    Ok(())
}

#[test]
fn every_order_is_about_as_likely() {
    let mut counts = BTreeMap::<_, usize>::new();
    (0..24_000).for_each(|seed| *counts.entry(permutation(4, seed)).or_default() += 1);
    // The standard deviation is 31.
    assert!(counts.len() == 24 && counts.values().all(|count| count.abs_diff(1000) < 130), "{counts:?}");
}

fn write_idx_folder(folder: &Path, names: [&str; 4]) {
    let images = |count| idx_bytes(&[count, 1, 2], &[0, 51, 102, 255, 7, 7][..2 * count as usize]);
    let files = [images(3), idx_bytes(&[3], &[2, 0, 1]), images(2), idx_bytes(&[2], &[1, 1])];
    for (name, bytes) in names.into_iter().zip(files) {
        fs::write(folder.join(name), if name.ends_with(".gz") { gzipped(&bytes) } else { bytes }).unwrap();
    }
}

const MNIST: [&str; 4] =
    ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"];

#[test]
fn idx_folders_load_under_the_names_that_copies_have() -> Result<()> {
    let renamings: [fn(&str) -> String; 4] = [
        |name| name.to_owned(),
        |name| format!("{name}.gz"),
        |name| name.replace("-idx", ".idx").to_uppercase(),
        |name| format!("emnist-digits-{}.gz", name.replace("t10k", "test")),
    ];
    for rename in renamings {
        let folder = tempfile::tempdir().unwrap();
        write_idx_folder(folder.path(), MNIST.map(rename).each_ref().map(String::as_str));
        fs::write(folder.path().join("._train-images-idx3-ubyte"), "left by macOS").unwrap();
        let data = Dataset::load(folder.path())?;
        assert_eq!((data.train.labels(), data.test.labels(), data.classes()), (&[2, 0, 1][..], &[1, 1][..], 3));
        assert_eq!((data.train.shape(), inputs(&data.train, 1)?), (&[1, 1, 2][..], vec![0.4, 1.0]));
    }
    Ok(())
}

#[test]
fn a_missing_cut_or_mismatched_idx_file_is_named() {
    for (file, bytes, words) in [
        (MNIST[1], None, &[MNIST[1], "no such file"][..]),
        (MNIST[0], Some(idx_bytes(&[3, 1, 2], &[0; 5])), &[MNIST[0], "cut short"]),
        (MNIST[3], Some(idx_bytes(&[1], &[0])), &[MNIST[2], "2 examples", MNIST[3], "1 labels"]),
        (MNIST[1], Some(idx_bytes(&[3, 1, 2], &[0; 6])), &[MNIST[1], "shape [3, 1, 2]"]),
        (MNIST[0], Some(idx_bytes(&[3], &[0; 3])), &["shape"]),
        (MNIST[2], Some(idx_bytes(&[2, 2, 1], &[0; 4])), &["[1, 1, 2]", "[1, 2, 1]"]),
        (MNIST[3], Some(idx_bytes(&[2], &[0, 9])), &["a test label is 9", "end at 2"]),
        (MNIST[2], Some(b"<html>".to_vec()), &[MNIST[2], "not an IDX file", "<htm"]),
        ("other-train-images-idx3-ubyte", Some(Vec::new()), &["both", "one data set"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write_idx_folder(folder.path(), MNIST);
        let path = folder.path().join(file);
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        assert_fails(Dataset::load(folder.path()), words);
    }
}

#[test]
fn keras_images_come_channels_first_with_column_or_one_hot_labels() -> Result<()> {
    let data = Dataset::load(fixture("keras.npz"))?;
    assert_eq!((data.train.shape(), data.train.labels()), (&[3, 2, 4][..], &[2, 0, 1][..]));
    assert_eq!(data.test.labels(), [1, 2]);
    let second: Vec<f32> = (0..24_u8).map(|at| f32::from(24 + at % 8 * 3 + at / 8) / 255.0).collect();
    assert_eq!((inputs(&data.train, 1)?, inputs(&data.test, 1)?), (second.clone(), second));
    Ok(())
}

#[test]
fn a_wrong_array_in_an_npz_is_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = &Device::cpu();
    let path = folder.path().join("data.npz");
    let x = Tensor::new([[0.5, -1.0], [2.0, 3.0]], device)?;
    let y = Tensor::new([1.0, 0.0], device)?;
    let good: BTreeMap<String, Tensor> =
        [("x_train", &x), ("y_train", &y), ("x_test", &x), ("y_test", &y)].map(|(k, v)| (k.into(), v.clone())).into();
    io::save_npz(&path, &good)?;
    assert_eq!(inputs(&Dataset::load(&path)?.train, 0)?, [0.5, -1.0]);
    for (name, array, words) in [
        ("y_test", None, &["no array y_test", "x_train"][..]),
        ("y_train", Some(Tensor::new([1, -1], device)?), &["y_test", "label 1 is 0", "no training example"]),
        ("y_test", Some(Tensor::new([1, -1], device)?), &["y_test", "label 1 is -1"]),
        ("y_train", Some(Tensor::new([0.5, 1.0], device)?), &["y_train", "label 0 is 0.5"]),
        ("y_train", Some(Tensor::new([1, 2_000_000_000], device)?), &["y_train", "label 1"]),
        ("y_test", Some(Tensor::new([[0, 1], [1, 1]], device)?), &["y_test", "row 1 is not one-hot"]),
        ("x_train", Some(Tensor::new([[0.0, 1.0], [f32::NAN, 1.0]], device)?), &["x_train", "example 1", "NaN"]),
        ("x_train", Some(Tensor::zeros([0, 2], device)?), &["x_train", "no examples"]),
        ("x_test", Some(Tensor::new([[0, 255], [1, 1]], device)?), &["divided by 255"]),
    ] {
        let mut arrays = good.clone();
        arrays.remove(name);
        arrays.extend(array.map(|array| (name.to_owned(), array)));
        io::save_npz(&path, &arrays)?;
        assert_fails(Dataset::load(&path), &[&["data.npz"], words].concat());
    }
    Ok(())
}

#[test]
fn idx_files_are_found_where_torchvision_puts_them() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let download = |name: &str| {
        fs::create_dir_all(root.path().join(name).join("raw")).unwrap();
        write_idx_folder(&root.path().join(name).join("raw"), MNIST);
    };
    download("MNIST");
    assert_eq!(Dataset::load(root.path())?.train.labels(), [2, 0, 1]);
    download("KMNIST");
    assert_eq!(Dataset::load(root.path().join("MNIST"))?.train.labels(), [2, 0, 1]);
    assert_fails(Dataset::load(root.path()), &["KMNIST", "one data set"]);
    Ok(())
}

fn from_arrays(names: &[&str], arrays: &[&Tensor]) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    let arrays = names.iter().zip(arrays).map(|(&name, &array)| (name.to_owned(), array.clone())).collect();
    io::save_npz(folder.path().join("data.npz"), &arrays)?;
    Dataset::load(folder.path().join("data.npz"))
}

const KERAS: [&str; 4] = ["x_train", "y_train", "x_test", "y_test"];

#[test]
fn arrays_are_found_under_the_names_that_people_give_them() -> Result<()> {
    let device = &Device::cpu();
    let x = Tensor::new([0.5, 2.0], device)?;
    let y = Tensor::new([1, 0], device)?;
    let other = Tensor::new([0, 0], device)?;
    for names in [
        &["X_train", "Y_train", "X_test", "y_test"][..],
        &["train_images", "train_labels", "test_images", "test_labels", "val_labels"],
        &["trainX", "trainY", "validX", "validY"],
        &["training_data", "training_targets", "testing-data", "testing-targets"],
    ] {
        let data = from_arrays(names, &[&x, &y, &x, &other, &y])?;
        assert_eq!((data.train.labels(), data.test.labels()), (&[1, 0][..], &[0, 0][..]), "{names:?}");
    }
    let twice = from_arrays(&["train_images", "train_y", "test_x", "test_y", "train_features"], &[&x, &y, &x, &y, &x]);
    assert_fails(twice, &["train_images", "train_features", "x_train"]);
    Ok(())
}

#[test]
fn negative_labels_become_the_classes_that_training_gave_them() -> Result<()> {
    let device = &Device::cpu();
    let x = Tensor::new([0.5, 2.0], device)?;
    let data = from_arrays(&KERAS, &[&x, &Tensor::new([1, -1], device)?, &x, &Tensor::new([1.0, 1.0], device)?])?;
    assert_eq!((data.train.labels(), data.test.labels(), data.classes()), (&[1, 0][..], &[1, 1][..], 2));
    assert_eq!([0, 1].map(|class| data.preparation.class_name(class)), ["-1", "1"]);
    Ok(())
}

#[test]
fn test_inputs_are_scaled_as_the_training_inputs_were() -> Result<()> {
    let device = &Device::cpu();
    let ints = |x: [i32; 2]| Tensor::new([x], device);
    let floats = |x: [f32; 2]| Tensor::new([x], device);
    let y = Tensor::new([0], device)?;
    for (train, test, right) in [
        (ints([0, 255])?, ints([51, 510])?, [0.2, 2.0]),
        (ints([0, 255])?, ints([-51, 0])?, [-0.2, 0.0]),
        (ints([0, 255])?, floats([51.0, 127.5])?, [0.2, 0.5]),
        (ints([0, 255])?, floats([0.2, 1.0])?, [0.2, 1.0]),
        (ints([0, 256])?, ints([51, 255])?, [51.0, 255.0]),
        (floats([0.0, 255.0])?, ints([51, 255])?, [51.0, 255.0]),
    ] {
        assert_eq!(inputs(&from_arrays(&KERAS, &[&train, &y, &test, &y])?.test, 0)?, right);
    }
    assert_fails(from_arrays(&KERAS, &[&ints([0, 255])?, &y, &floats([-1.5, 2.0])?, &y]), &["x_test", "same units"]);
    Ok(())
}

#[test]
fn a_header_from_python_2_is_read() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let header = b"{u'descr': u'|u1', 'fortran_order': False, 'shape': (2L, 3L), }\n";
    let bytes = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header, b"1L u'2"].concat();
    fs::write(folder.path().join("old.npy"), bytes)?;
    let array = io::load_npy(folder.path().join("old.npy"), &Device::cpu())?;
    assert_eq!((array.shape(), array.to_vec::<i32>()?), (&[2, 3][..], b"1L u'2".map(i32::from).to_vec()));
    Ok(())
}
