//! `devices`, `train` and `predict`.

use std::collections::BTreeMap;
use std::fs;

use tilegrad::{Device, Tensor, io};

use crate::program::{PROGRAM, Scratch, assert_failed, number};

#[test]
fn an_adapter_from_the_list_can_be_chosen_by_index_or_name() {
    let scratch = Scratch::new();
    let best = scratch.json("devices").remove(0);
    let name = best["name"].as_str().unwrap();
    assert!(scratch.run("devices").starts_with(&format!("0: {name}")) && best["limits"].is_object());
    for choice in ["0", &name.split(' ').next().unwrap().to_uppercase()] {
        let line = scratch.json(&format!("train --steps 1 --device {choice}")).remove(0);
        assert!(line["adapter"].as_str().unwrap().contains(name), "{line}");
    }
    scratch.fails("train --device 99", &["99"]);
    scratch.fails("train --device no-such-card", &["no-such-card"]);
}

#[test]
fn the_defaults_learn_the_digits_on_both_devices_and_predict_agrees() {
    let scratch = Scratch::new();
    for device in ["gpu", "cpu"] {
        let lines = scratch.json(&format!("train --device {device} --out {device}"));
        let first = &lines[0];
        let last = &lines[29];
        assert_eq!((lines.len(), number(last, "epoch")), (30, 30.0));
        assert!(number(last, "test_accuracy") > 0.93 && number(last, "loss") < number(first, "loss") / 10.0, "{last}");
        assert!(number(last, "seconds") > 0.0);
        assert_eq!(last["adapter"] == "cpu", device == "cpu");

        let table = String::from_utf8(scratch.bytes(&format!("{device}/metrics.csv"))).unwrap();
        let row = ["epoch", "step", "loss", "test_loss", "test_accuracy"].map(|key| last[key].to_string()).join(",");
        assert_eq!(table.lines().next(), Some("epoch,step,loss,test_loss,test_accuracy"));
        assert_eq!((table.lines().count(), table.lines().last()), (31, Some(&row[..])));

        let predicted = scratch.json(&format!("predict --device {device} --checkpoint {device}")).remove(0);
        assert_eq!(predicted["accuracy"], last["test_accuracy"]);
        let mut confusion = [[0; 10]; 10];
        let labels = tilegrad::data::Dataset::digits().test;
        for (&label, class) in labels.labels().iter().zip(predicted["predictions"].as_array().unwrap()) {
            confusion[label as usize][class.as_u64().unwrap() as usize] += 1;
        }
        assert_eq!(predicted["confusion"], serde_json::json!(confusion));
    }
    assert!(scratch.run("predict --checkpoint gpu --device cpu").contains("confusion matrix"));
}

#[test]
fn the_cnn_learns_and_the_run_ends_with_a_curve() {
    let printed = Scratch::new().run("train --model cnn --epochs 3 --lr 0.01");
    let accuracy: f64 = printed.lines().last().unwrap().strip_prefix("test accuracy ").unwrap().parse().unwrap();
    // 160 + 4,640 + 1,290.
    assert!(accuracy > 0.85 && printed.contains("6,090 parameters") && printed.contains("step 69"), "{printed}");
}

#[test]
fn accumulated_batches_take_the_step_of_one_large_batch() {
    let scratch = Scratch::new();
    let run = |flags| {
        scratch.json(&format!("train --device cpu --optimizer sgd --lr 0.1 --clip 0.3 --epochs 1 {flags}")).remove(0)
    };
    let large = run("--batch 150 --out large");
    let small = run("--batch 50 --accumulate 3 --out small");
    run("--batch 50 --out more_steps");
    assert!((number(&large, "loss") - number(&small, "loss")).abs() < 1e-5);
    assert!(scratch.weights_differ_by("large", "small") < 1e-5);
    assert!(scratch.weights_differ_by("large", "more_steps") > 1e-3);
}

#[test]
fn mixed_precision_follows_f32_or_is_refused() {
    let scratch = Scratch::new();
    let device = "gpu";
    let loss = |flags| number(scratch.json(&format!("train --device {device} {flags}")).last().unwrap(), "loss");
    let full = loss("--epochs 3");
    let mixed = loss("--epochs 3 --precision mixed --out whole");
    assert!(mixed != full && (mixed / full - 1.0).abs() < 0.03, "{mixed} {full}");
    loss("--steps 17 --precision mixed --out parts");
    loss("--epochs 3 --resume --out parts");
    assert!(scratch.bytes("whole/checkpoint.safetensors") == scratch.bytes("parts/checkpoint.safetensors"));
}

#[test]
fn an_npz_sizes_the_model_and_predict_refuses_other_data() -> tilegrad::Result<()> {
    let scratch = Scratch::new();
    let device = &Device::cpu();
    let x = Tensor::randn([300, 3], device)?;
    let arrays = [("x_train", x.clone()), ("y_train", x.argmax(1)?), ("x_test", x.clone()), ("y_test", x.argmax(1)?)];
    let mut arrays: BTreeMap<_, _> = arrays.map(|(name, array)| (name.to_owned(), array)).into();
    io::save_npz(scratch.path("data.npz"), &arrays)?;
    let lines = scratch.json("train --data data.npz --lr 0.01 --batch 32 --device cpu --out run");
    assert!(lines.len() == 3 && number(&lines[2], "test_accuracy") > 0.9, "{lines:?}");
    scratch.fails("train --data data.npz --model cnn --device cpu", &["cnn needs images", "[3]"]);
    scratch.fails("predict --checkpoint run", &["built-in digits", "[1, 8, 8]", "takes [3]"]);
    scratch.fails("train --resume --out run --epochs 9", &["--data", "300 examples", "1438 examples"]);

    arrays.retain(|name, _| name == "x_test");
    arrays.insert("y_test".into(), Tensor::full([300], 3, device)?);
    io::save_npz(scratch.path("test.npz"), &arrays)?;
    scratch.fails("predict --checkpoint run --data test.npz", &["test.npz", "a label is 3", "3 classes"]);
    Ok(())
}

#[test]
fn predict_prepares_inputs_and_labels_as_training_did() -> tilegrad::Result<()> {
    let scratch = Scratch::new();
    let device = &Device::cpu();
    let save = |name: &str, x: &[i32], y: &[i32]| {
        let x = Tensor::new(x.to_vec(), device)?;
        let y = Tensor::new(y.to_vec(), device)?;
        let arrays = [("X_train", &x), ("y_train", &y), ("X_test", &x), ("y_test", &y)];
        io::save_npz(scratch.path(name), &arrays.map(|(name, array)| (name.to_owned(), array.clone())).into())
    };
    save("data.npz", &[10, 50, 200, 250], &[-1, -1, 1, 1])?;
    scratch.run("train --data data.npz --lr 0.01 --epochs 30 --device cpu --out run");
    // Were they not divided by 255, all these would be large.
    save("other.npz", &[20, 40, 256], &[-1, -1, 1])?;
    let line = scratch.json("predict --checkpoint run --data other.npz --device cpu").remove(0);
    assert_eq!((&line["predictions"], number(&line, "accuracy")), (&serde_json::json!([-1, -1, 1]), 1.0));
    assert!(scratch.run("predict --checkpoint run other.npz --device cpu --csv").contains("\n2,-1,"));
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn an_unwritable_standard_error_changes_no_outcome() {
    let scratch = Scratch::new();
    let status = |arguments: &str| {
        let full = fs::File::options().write(true).open("/dev/full").unwrap();
        scratch.command(PROGRAM, arguments).stderr(full).output().unwrap().status.code()
    };
    assert_eq!(status("train --steps 1 --print-plans --profile trace.json --out run"), Some(0));
    assert_eq!(status("train --device cpu --steps 1 --resume --out run"), Some(0));
    assert_eq!(status("train --device cpu --data absent"), Some(1));
}

#[test]
fn bad_requests_name_their_cause_and_leave_nothing() {
    let scratch = Scratch::new();
    scratch.fails("train --data absent --device cpu --out run", &["absent"]);
    scratch.fails("train --data . --device cpu --out run", &["train-images-idx3-ubyte", "no such file"]);
    scratch.fails("train --batch 0", &["--batch", "1 or more"]);
    scratch.fails("train --lr -1", &["--lr", "above 0"]);
    scratch.fails("train --lr nan", &["--lr", "above 0"]);
    scratch.fails("train --momentum 0.9 --device cpu", &["--optimizer sgd"]);
    scratch.fails("train --resume", &["--out"]);
    scratch.fails("train --resume --out run", &["holds no checkpoint.safetensors"]);
    scratch.fails("train --memory-budget 100kB --out run", &["out of memory", "100000"]);
    scratch.fails("train --device cpu --optimizer sgd --lr 1e30 --out run", &["diverged", "--lr"]);
    scratch.fails("predict --checkpoint run", &["run", "checkpoint.safetensors"]);
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 0);
}

#[test]
fn no_adapter_is_an_error_that_offers_the_cpu() {
    let scratch = Scratch::new();
    for subcommand in ["train", "devices"] {
        let output = scratch.command(PROGRAM, subcommand).env("WGPU_BACKEND", "webgpu").output().unwrap();
        assert_failed(&output, &["adapter", "--device cpu"]);
    }
}

#[test]
fn a_profile_is_a_trace_and_leaves_the_json_alone() {
    let scratch = Scratch::new();
    assert_eq!(scratch.json("train --steps 2 --profile trace.json --print-plans").len(), 1);
    let trace = String::from_utf8(scratch.bytes("trace.json")).unwrap();
    assert!(trace.contains("matmul") && serde_json::from_str::<serde_json::Value>(&trace).is_ok());
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_to_train_copies() {
    for variable in ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let scratch = Scratch::new();
        let output = scratch.command(PROGRAM, "train --out run").env(variable, "2").output().unwrap();
        assert_failed(&output, &["mpirun", "--features mpi"]);
        assert!(!scratch.path("run").exists());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_setup_script_never_hides_a_card_behind_lavapipe() {
    let scratch = Scratch::new();
    // Nothing is installed: the program finds an adapter once conda's lavapipe is chosen, and there is no apt-get.
    let script = r#"source "$0"; use_conda_lavapipe() { chosen=lavapipe; }; install_debian_lavapipe() { false; }
        program() { [[ -n $chosen ]]; }; ensure_adapter program && echo "$chosen""#;
    let set_up = || {
        let mut command = scratch.command("bash", "-c");
        command.args([script, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup.sh")]);
        command.env("TILEGRAD_DEVICES", scratch.path("")).output().unwrap()
    };
    assert_eq!(crate::program::succeeded(set_up()), "lavapipe\n");
    fs::write(scratch.path("nvidia0"), "").unwrap();
    assert_failed(&set_up(), &["dnf install", "pacman", "--device cpu"]);
}
