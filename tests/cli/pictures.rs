//! `train` and `predict` on folders of pictures, and the ResNets.

use std::fs;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::json;
use tilegrad::models::{ResNet, ResNetConfig};
use tilegrad::nn::{Layer, Module};
use tilegrad::{Device, Result, io, no_grad};

use crate::program::{PROGRAM, Scratch, number};

/// A picture that is dark in its top half or its bottom half.
fn picture(top: bool, index: u32) -> RgbImage {
    let width = 16 + index % 3 * 7;
    let height = 16 + index % 4 * 3;
    let shade = |x: u32, y: u32| if (y < height / 2) == top { (x * index % 40) as u8 } else { 255 };
    RgbImage::from_fn(width, height, |x, y| Rgb([shade(x, y); 3]))
}

fn write_classes(scratch: &Scratch, root: &str, indices: std::ops::Range<u32>) {
    for (class, top) in [("=top", true), ("bottom", false)] {
        fs::create_dir_all(scratch.path(root).join(class)).unwrap();
        for index in indices.clone() {
            let name = format!("{index}.{}", ["png", "JPG", "webp"][index as usize % 3]);
            picture(top, index).save(scratch.path(root).join(class).join(name)).unwrap();
        }
    }
}

fn jpeg(picture: &RgbImage, orientation: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new(&mut bytes);
    // One TIFF entry, then what looks like the end of a thumbnail.
    let exif = [b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0", &[orientation][..], &[0; 6], b"\xff\xd9"].concat();
    encoder.set_exif_metadata(exif).unwrap();
    encoder.encode_image(picture).unwrap();
    bytes
}

const PREDICT: &str = "predict --checkpoint run --device cpu";

#[test]
fn classes_are_learnt_from_folders_and_named_for_new_pictures() {
    let scratch = Scratch::new();
    write_classes(&scratch, "set/Train", 0..9);
    write_classes(&scratch, "set/val", 9..12);
    for stray in ["set/Train/.DS_Store", "set/Train/bottom/._0.png", "set/val/bottom/Thumbs.db", "set/val/=top/a.heic"]
    {
        fs::write(scratch.path(stray), "litter").unwrap();
    }
    let output = scratch.command(PROGRAM, "train --data set --image-size 8 --lr 0.01 --out run").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("a.heic"));
    let printed = crate::program::succeeded(output);
    assert!(printed.contains("18 training and 6 test") && printed.ends_with("test accuracy 1.0000\n"), "{printed}");
    let tested = scratch.json(&format!("{PREDICT} --data set")).remove(0);
    assert_eq!((number(&tested, "accuracy"), number(&tested, "examples")), (1.0, 6.0));

    fs::create_dir(scratch.path("new")).unwrap();
    // As a camera that was held upside down saves it, and under the wrong name.
    fs::write(scratch.path("new/a.png"), jpeg(&image::imageops::rotate180(&picture(true, 5)), 3)).unwrap();
    let drawing = RgbaImage::from_fn(90, 70, |_, y| Rgba([0, 0, 0, if y < 35 { 0 } else { 255 }]));
    drawing.save(scratch.path("new/b.png")).unwrap();
    DynamicImage::from(picture(true, 7)).into_luma16().save(scratch.path("@c.png")).unwrap();
    let line = scratch.json(&format!("{PREDICT} new @c.png --batch 2")).remove(0);
    assert_eq!((&line["predictions"], &line["files"][2]), (&json!(["=top", "bottom", "=top"]), &json!("@c.png")));
    assert!(line["accuracy"].is_null() && (0..3).all(|at| line["probabilities"][at].as_f64().unwrap() > 0.9), "{line}");
    assert!(scratch.run(&format!("{PREDICT} @c.png --csv")).starts_with("file,class,probability\n'@c.png,'=top,"));
    scratch.fails(PREDICT, &["trained on images"]);
    scratch.fails(&format!("{PREDICT} absent.png"), &["absent.png"]);
}

#[test]
fn wildcards_that_no_shell_has_expanded_name_pictures() {
    let scratch = Scratch::new();
    write_classes(&scratch, "data", 0..4);
    scratch.run("train --data data --image-size 16 --steps 1 --device cpu --out run");
    let png = scratch.path("data/bottom/0.png");
    for name in ["b.png", "a.png", "long.png", "c.jpg", ".hidden.png"] {
        scratch.write(&format!("new[1]/{name}"), fs::read(&png).unwrap());
    }
    let names = |paths: &str| -> Vec<String> {
        let files = scratch.json(&format!("{PREDICT} {paths}"))[0]["files"].as_array().unwrap().clone();
        files.iter().map(|file| file.as_str().unwrap()["new[1]/".len()..].to_owned()).collect()
    };
    assert_eq!(names("new[1]/*.png"), ["a.png", "b.png", "long.png"]);
    assert_eq!(names("new[1]/l**.png"), ["long.png"]);
    assert_eq!(names("--data new[1]/c.jpg new[1]/?.png"), ["c.jpg", "a.png", "b.png"]);
    scratch.fails(&format!("{PREDICT} new[1]/*.webp"), &["new[1]/*.webp: no file matches"]);
}

#[test]
fn crops_and_flips_follow_the_seed_through_a_resumed_run() {
    let scratch = Scratch::new();
    write_classes(&scratch, "set", 0..10);
    let train = |flags: &str| scratch.run(&format!("train --data set --device cpu {flags}"));
    let flags = "--model mlp --image-size 8 --optimizer sgd --lr 0.1";
    assert!(train(&format!("{flags} --batch 6 --steps 5 --out whole")).contains("16 training and 4 test"));
    train(&format!("{flags} --batch 6 --steps 2 --out parts"));
    scratch.fails("train --data set --device cpu --resume --steps 5 --no-augment --out parts", &["own --data"]);
    train("--resume --steps 5 --out parts");
    assert!(scratch.bytes("whole/checkpoint.safetensors") == scratch.bytes("parts/checkpoint.safetensors"));
    train(&format!("{flags} --batch 2 --accumulate 3 --steps 5 --out small"));
    train(&format!("{flags} --batch 6 --steps 5 --no-augment --out plain"));
    assert!(scratch.weights_differ_by("whole", "small") < 1e-5 && scratch.weights_differ_by("whole", "plain") > 1e-4);

    // With weights that do not move, only new crops can change an epoch's loss.
    let still = |flags: &str| {
        let lines = scratch.json(&format!("train --data set --device cpu --model mlp --epochs 2 --lr 1e-30 {flags}"));
        assert_eq!(lines[0]["test_loss"], lines[1]["test_loss"]);
        (number(&lines[0], "loss") - number(&lines[1], "loss")).abs()
    };
    assert!(still("") > 1e-4 && still("--no-augment") < 1e-6);
}

#[test]
fn pictures_are_mirrored_only_when_asked() {
    let scratch = Scratch::new();
    for (class, index) in ["left", "right"].into_iter().flat_map(|class| (0..10).map(move |index| (class, index))) {
        fs::create_dir_all(scratch.path("set").join(class)).unwrap();
        image::imageops::rotate270(&picture(class == "left", index))
            .save(scratch.path(format!("set/{class}/{index}.png")))
            .unwrap();
    }
    let loss = |flags: &str| {
        number(&scratch.json(&format!("train --data set --device cpu --image-size 8 --lr 0.01 {flags}"))[9], "loss")
    };
    assert!(loss("") < 0.05 && loss("--mirror") > 0.4);
}

#[test]
fn folders_are_told_apart_as_splits_or_as_classes() {
    let classes_of = |folders: &[&str]| {
        let scratch = Scratch::new();
        folders.iter().for_each(|folder| write_classes(&scratch, &format!("set/{folder}"), 0..3));
        scratch.notes("train --data set --device cpu --steps 1")
    };
    for (folders, said) in [
        (&["training_set", "test_set"][..], "6 used, 6 for validation, 0 truncated, 0 skipped\n2 classes: \"=top\""),
        (&["seg_train/seg_train", "seg_test/seg_test", "seg_pred"], "6 skipped; 6 images in neither"),
        (&["car", "ship", "train"], "3 classes: \"car\", \"ship\", \"train\""),
    ] {
        assert!(classes_of(folders).contains(said), "{}", classes_of(folders));
    }
}

#[test]
fn an_image_of_another_format_beside_the_splits_is_counted() {
    let scratch = Scratch::new();
    write_classes(&scratch, "set/train", 0..3);
    write_classes(&scratch, "set/val", 0..3);
    scratch.write("set/scans/1.tiff", "");
    let notes = scratch.notes("train --data set --device cpu --steps 1");
    assert!(notes.contains("1 skipped; 1 images that are not JPEG"), "{notes}");
}

#[test]
fn a_damaged_picture_or_folder_is_named_before_the_first_step() {
    let scratch = Scratch::new();
    write_classes(&scratch, "set/train", 0..4);
    let train = "train --data set --device cpu --out run";
    let cut = |bytes: Vec<u8>| bytes[..bytes.len() - 13].to_vec();
    let mut altered = scratch.bytes("set/train/bottom/0.png");
    altered[50] ^= 0xff;
    for (bytes, cause) in [
        (cut(jpeg(&picture(true, 1), 1)), "cut short"),
        (cut(scratch.bytes("set/train/bottom/0.png")), "cut short"),
        (cut(scratch.bytes("set/train/bottom/2.webp")), "cut short"),
        (altered, "damaged"),
        (b"<html>".to_vec(), "starts with \"<html>\""),
        (Vec::new(), "empty"),
    ] {
        fs::write(scratch.path("set/train/bottom/bad.jpg"), bytes).unwrap();
        scratch.fails(train, &["bad.jpg", cause]);
        assert!(!scratch.path("run").exists());
    }
    fs::remove_file(scratch.path("set/train/bottom/bad.jpg")).unwrap();
    scratch.fails("train --data set/train/bottom --device cpu", &["two or more classes"]);
    scratch.fails(&format!("{train} --freeze"), &["--freeze is for a pretrained"]);
    write_classes(&scratch, "set/test", 0..1);
    fs::rename(scratch.path("set/test/bottom"), scratch.path("set/test/side")).unwrap();
    scratch.fails(train, &["side", "no training images"]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(scratch.path("set/train"), scratch.path("set/train/bottom/loop")).unwrap();
        scratch.fails(train, &["loop", "links to a folder"]);
    }
}

#[test]
fn a_pretrained_model_gets_a_new_head_and_freezing_keeps_the_rest() -> Result<()> {
    let scratch = Scratch::new();
    let device = &Device::cpu();
    write_classes(&scratch, "set", 0..3);
    let model = ResNet::new(&ResNetConfig::new("resnet18", 1000), device)?;
    assert_eq!(model.parameters().iter().map(|param| param.value().len()).sum::<usize>(), 11_689_512);
    model.save(scratch.path("base"))?;
    let changed = |run: &str| -> Result<Vec<bool>> {
        let before = model.state_dict();
        let after = ResNet::load(scratch.path(run), device)?.state_dict();
        let differs = |name: &str| Ok(before[name].to_vec::<f32>()? != after[name].to_vec::<f32>()?);
        ["conv1.weight", "layer2.0.downsample.1.running_var"].into_iter().map(differs).collect()
    };
    let train = "train --data set --device cpu --optimizer sgd";
    scratch.run(&format!("{train} --model base --freeze --image-size 16 --epochs 1 --out run"));
    let head = || io::load_safetensors(scratch.path("run/model.safetensors"), device)?["fc.weight"].to_vec::<f32>();
    let first_head = head()?;
    scratch.run(&format!("{train} --resume --epochs 2 --out run"));
    assert!(first_head.len() == 2 * 512 && head()? != first_head && changed("run")? == [false, false]);
    assert_eq!(ResNetConfig::load(scratch.path("run"))?.class_names, ["=top", "bottom"]);
    assert_eq!(number(&scratch.json(&format!("{PREDICT} set"))[0], "examples"), 6.0);
    scratch.run(&format!("{train} --model base --image-size 33 --epochs 1 --out all"));
    assert_eq!(changed("all")?, [true, true]);

    let config = fs::read_to_string(scratch.path("base/config.json"))?;
    scratch.write("base/config.json", config.replace("bicubic", "bilinear"));
    scratch.run(&format!("{train} --model base --freeze --image-size 16 --epochs 1 --out run --overwrite"));
    assert!(head()? != first_head && String::from_utf8_lossy(&scratch.bytes("run/config.json")).contains("bilinear"));
    for (changed, words) in [
        (config.replace("resnet18", "vit_small"), "vit_small"),
        (config.replacen('{', "{\"global_pool\": \"max\",", 1), "global_pool"),
        (config.replacen('{', "{\"model_args\": {\"output_stride\": 8},", 1), "output_stride"),
    ] {
        fs::write(scratch.path("base/config.json"), changed)?;
        scratch.fails(&format!("{train} --model base"), &["config.json", words]);
    }
    Ok(())
}

#[test]
#[ignore = ".ci/pictures runs it on what timm has saved"]
fn logits_are_those_of_timm() -> Result<()> {
    let folders = fs::read_dir(std::env::var("TIMM_MODELS").unwrap())?.collect::<Result<Vec<_>, _>>()?;
    assert!(!folders.is_empty());
    for (folder, device) in folders.iter().flat_map(|folder| [Device::gpu(), Ok(Device::cpu())].map(|on| (folder, on)))
    {
        let folder = folder.path();
        let device = device?;
        let model = ResNet::load(&folder, &device)?;
        let case = io::load_safetensors(folder.join("case"), &device)?;
        let error =
            no_grad(|| model.forward(&case["pictures"]))?.sub(&case["logits"])?.abs()?.max(..)?.item::<f32>()?;
        println!("{} on {device}: the logits differ by {error:e}", model.config().architecture);
        assert!(error < 1e-3);
    }
    Ok(())
}
