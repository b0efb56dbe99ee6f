//! `tilegrad bench` and `tilegrad check`. No time is asserted: only that the cases run, pass their checks and report.

use crate::program::{Scratch, number};

#[test]
fn every_kind_of_case_runs_at_any_size_on_both_devices() {
    let cases = "matmul_9x5x7_tn bmm_2x3x4x5_nt gemv_9 sum_rows_9 max_rows_9 sum_cols_9 softmax_9 mul_1k chain_10";
    let lines = Scratch::new().json(&format!("bench {cases}"));
    let wanted: Vec<_> = cases.split(' ').flat_map(|case| [(case, "gpu"), (case, "cpu")]).collect();
    assert_eq!(lines.len(), wanted.len());
    for (line, (case, device)) in lines.iter().zip(wanted) {
        assert!(line["case"] == case && line["device"] == device, "{line}");
        assert!(0.0 < number(line, "min_ms") && number(line, "min_ms") <= number(line, "median_ms"), "{line}");
    }
}

#[test]
fn the_training_steps_reach_pytorchs_losses() {
    assert_eq!(Scratch::new().json("bench --device cpu mlp_step cnn_step gpt_step").len(), 3);
}

#[test]
fn the_table_compares_the_devices_and_a_profile_is_a_trace() {
    let scratch = Scratch::new();
    let table = scratch.run("bench matmul_8");
    assert!(table.matches("GFLOP/s").count() == 2 && table.contains('×'), "{table}");
    scratch.run("bench mul_8 --profile trace.json");
    assert!(String::from_utf8(scratch.bytes("trace.json")).unwrap().contains("traceEvents"));
}

#[test]
fn a_wrong_case_is_refused_with_the_forms_that_there_are() {
    let scratch = Scratch::new();
    for case in ["matmul", "matmul_0", "matmul_2x3", "matmul_8_xy", "mul_99999999999999999999m", "step"] {
        scratch.fails(&format!("bench {case}"), &[case, "matmul_MxKxN"]);
    }
    scratch.fails("bench --device cpu matmul_100000", &["matmul_100000", "past the limit"]);
    scratch.fails("bench --profile trace.json", &["one case"]);
}

#[test]
fn check_reports_the_adapter_and_each_variant() {
    let scratch = Scratch::new();
    let report = scratch.run("check random");
    assert!(["adapter", "driver", "constrained", "passed 4 of 4"].iter().all(|word| report.contains(word)), "{report}");
    scratch.fails("check --device cpu", &["cannot be cpu"]);
    scratch.fails("check nothing", &["the families are", "matmul"]);
}

#[test]
fn dry_runs_keep_within_a_cards_budgets() {
    const GIB: f64 = (1 << 30) as f64;
    type Limits = &'static [(&'static str, f64)];
    let budgets: [(&str, &str, Limits); 16] = [
        (
            "nvidia",
            "gpt2_step_f16",
            &[
                ("dispatches", 600.0),
                ("submits", 16.0),
                ("pipelines", 60.0),
                ("bytes", 35e9),
                ("peak_bytes", 6.0 * GIB),
            ],
        ),
        ("apple", "gpt2_step_f16", &[("submits", 40.0)]),
        ("nvidia", "gpt2_step", &[("dispatches", 550.0)]),
        ("nvidia", "resnet18_step_f16", &[("dispatches", 300.0), ("pipelines", 70.0)]),
        ("nvidia", "attention", &[("dispatches", 8.0)]),
        ("nvidia", "attention_f16", &[("dispatches", 8.0)]),
        ("nvidia", "sort", &[("dispatches", 30.0)]),
        ("nvidia", "topk", &[("dispatches", 4.0)]),
        ("nvidia", "cumsum", &[("dispatches", 3.0)]),
        ("nvidia", "gpt2_decode", &[("dispatches", 64.0 * 110.0), ("submits", 64.0)]),
        ("nvidia", "llama_decode", &[("dispatches", 64.0 * 250.0), ("submits", 64.0)]),
        ("apple", "llama_decode", &[("dispatches", 64.0 * 250.0)]),
        ("nvidia", "llama_step_f16", &[("dispatches", 1500.0), ("bytes", 11e9)]),
        ("amd", "llama_step_f16", &[("dispatches", 1500.0), ("bytes", 11e9)]),
        ("apple", "llama_step_f16", &[("dispatches", 1500.0), ("bytes", 11e9)]),
        ("browser", "conv", &[("dispatches", 12.0)]),
    ];
    for (class, case, limits) in budgets {
        let line = Scratch::new().json(&format!("bench --dry-run {class} {case}")).remove(0);
        for &(key, most) in limits.iter().chain(&[("bind_groups_built", 0.0), ("plans_built", 0.0)]) {
            assert!(number(&line, key) <= most, "{key} is past {most}: {line}");
        }
        let share = number(&line, "tensor_core_flops") / number(&line, "flops").max(1.0);
        assert!(if case.ends_with("_f16") { share >= 0.95 } else { share == 0.0 }, "{line}");
    }
}

#[test]
fn a_lora_step_on_f16_weights_holds_far_less_than_on_f32() {
    let lines = Scratch::new().json("bench --dry-run nvidia llama_step llama_step_f16");
    assert!(number(&lines[1], "peak_bytes") <= 0.65 * number(&lines[0], "peak_bytes"), "{lines:?}");
}

#[test]
fn a_dry_run_counts_by_kernel_and_refuses_an_unknown_class() {
    let scratch = Scratch::new();
    let line = scratch.json("bench matmul_64x128x32_f16 --dry-run amd --profile").remove(0);
    assert_eq!(number(&line["kernels"][0], "tensor_core_flops"), f64::from(2 * 64 * 128 * 32));
    assert_eq!(number(&line, "bytes"), f64::from(2 * (64 * 128 + 128 * 32 + 64 * 32)));
    scratch.fails("bench --dry-run voodoo", &["voodoo", "nvidia, amd"]);
    scratch.fails("bench --dry-run amd --device 0", &["--dry-run gpu"]);
    scratch.fails("bench --dry-run gpu --device cpu", &["needs a GPU"]);
    let on_adapter = scratch.json("bench matmul_64x128x32_f16 --dry-run gpu --device 0").remove(0);
    assert_eq!(on_adapter["adapter"], tilegrad::Device::gpu().unwrap().to_string());
}

#[test]
fn the_large_cases_that_are_quick_pass_their_checks() {
    assert_eq!(Scratch::new().json("bench --device cpu sort item mul_1k_f16 softmax_9_f16").len(), 4);
}

#[cfg(target_os = "linux")]
#[test]
fn a_software_adapter_keeps_within_the_memory_that_the_process_may_have() {
    let script =
        format!("ulimit -v 3000000; exec {} bench --device llvmpipe cross_entropy", env!("CARGO_BIN_EXE_tilegrad"));
    let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains("out of memory") || message.contains("no GPU's name"), "{message}");
}
