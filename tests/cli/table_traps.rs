//! Tables that a plain reading gets wrong.

use serde_json::{Value, json};

use crate::program::{Scratch, number};

const TRAIN: &str = "train --data table.csv --target y --device cpu --out run --overwrite";

fn with_rows(header: &str, row: impl Fn(usize) -> String) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("table.csv", (0..120).fold(format!("{header}\n"), |text, index| text + &row(index) + "\n"));
    scratch
}

fn predict(scratch: &Scratch, table: &str) -> Value {
    scratch.write("new.csv", table);
    scratch.json("predict --checkpoint run --device cpu new.csv").remove(0)["predictions"].clone()
}

fn weights(scratch: &Scratch, flags: &str) -> Vec<u8> {
    scratch.run(&format!("{TRAIN} --steps 2 {flags}"));
    scratch.bytes("run/model.safetensors")
}

#[test]
fn two_open_quotes_do_not_swallow_the_rows_between_them() {
    for opening in ["\"big", "\""] {
        let scratch =
            with_rows("x,note,y", |row| format!("{row},{},{}", if row % 80 == 9 { opening } else { "a" }, row % 2));
        scratch.fails(TRAIN, &["line 11 opens a quote", "to line 91"]);
    }
    let of_two_lines = with_rows("x,note,y", |row| format!("{},\"a,\n\"\"b\"\"\",{}", row % 7, row % 2));
    assert!(of_two_lines.notes(&format!("{TRAIN} --steps 1")).contains("120 read, 96 used"));
}

#[test]
fn a_row_of_totals_is_passed_over() {
    let row = |row: usize| format!("{},{},{}.5", ["a", "b"][row % 2], row % 10, row % 30);
    let scratch = with_rows("shop,x,y", row);
    let right = weights(&scratch, "");
    let clean = String::from_utf8(scratch.bytes("table.csv")).unwrap();
    for total in ["Total,540,1800", ",540,1800", "Everything,,1800", "Average,4.5,15\nGrand Total,540,1800"] {
        scratch.write("table.csv", format!("{clean}{total}\n"));
        assert!(weights(&scratch, "") == right, "{total}");
    }
    assert!(scratch.notes(&format!("{TRAIN} --steps 1")).contains("2 rows of totals"));
}

#[test]
fn a_targets_words_are_classes_unless_they_are_gaps() {
    let classes = |names: &'static [&str], odd: &'static str| {
        with_rows("x,y", move |row| format!("{},{}", row % 7, if row == 5 { odd } else { names[row % names.len()] }))
    };
    for (names, odd, flags, said) in [
        (&["none", "1", "2"][..], "1", "", "3 classes: \"none\", \"1\", \"2\""),
        (&["NA", "EU"], "EU", "", "2 classes: \"EU\", \"NA\""),
        (&["0", "1"], "-", "", "1 skipped; 1 rows with no \"y\"\n\"y\" has 2 classes"),
        (&["cat", "dog"], "NA", "", "1 skipped"),
        (&["011", "0011"], "011", "", "2 classes: \"0011\", \"011\""),
        (&["3.1", "3.10"], "3.1", "--task classify", "2 classes: \"3.1\", \"3.10\""),
        (&["1", "2"], "1.0", "", "2 classes"),
        (&["null", "other"], "null", "--categorical y", "2 classes"),
    ] {
        let notes = classes(names, odd).notes(&format!("{TRAIN} --steps 1 {flags}"));
        assert!(notes.contains(said), "{notes}");
    }
    classes(&["null", "other", "more"], "null").fails(TRAIN, &["\"null\"", "a class or a gap", "--categorical"]);
}

#[test]
fn codes_that_are_equal_as_numbers_stay_apart() {
    let scratch = with_rows("code,y", |row| {
        format!("{},{}", ["011", "0011", "3.1", "3.10"][row % 4], ["a", "b", "c", "d"][row % 4])
    });
    scratch.run(&format!("{TRAIN} --categorical code"));
    assert_eq!(predict(&scratch, "code\n011\n0011\n3.1\n3.10\n"), json!(["a", "b", "c", "d"]));
}

#[test]
fn predict_reads_numbers_and_dates_as_training_did() {
    let scratch =
        with_rows("x,day,y", |row| format!("{}.500,0{}.0{}.2024,{}", 1 + row % 4, 1 + row % 9, 1 + row % 7, row % 31));
    scratch.run(&format!("{TRAIN} --decimal comma --dates month-first --steps 3"));
    assert_eq!(predict(&scratch, "x,day\n2.500,01.12.2024\n"), predict(&scratch, "x,day\n2500,2024-01-12\n"));
    assert_ne!(predict(&scratch, "x,day\n2500,2024-01-12\n"), predict(&scratch, "x,day\n2500,2024-12-01\n"));
}

#[test]
fn values_that_training_never_saw_cannot_send_a_prediction_far_away() {
    let scratch = with_rows("flat,x,y", |row| format!("{},{},{}", [0.3, 0.1 + 0.2][row % 2], row % 50, 100 + row % 50));
    scratch.run(TRAIN);
    let values = predict(&scratch, "flat,x\n0.31,25\n0.3,9000\n");
    assert!((values[0].as_f64().unwrap() - 125.0).abs() < 5.0 && values[1].as_f64().unwrap() < 200.0, "{values}");
    assert!(
        scratch
            .notes("predict --checkpoint run --device cpu new.csv")
            .contains("\"x\" is far outside the training range")
    );
}

#[test]
fn times_months_and_measures_are_numbers() {
    let of = |cell: &dyn Fn(usize) -> String| {
        weights(&with_rows("x,y", |row| format!("{},{}", cell(row % 12), row % 29)), "")
    };
    assert!(of(&|n| format!("{}:00", n / 4 * 6)) == of(&|n| (f64::from(n as u8 / 4) / 4.0).to_string()));
    assert!(of(&|n| format!("2024-{:02}", n + 1)) == of(&|n| format!("2024-{:02}-01", n + 1)));
    assert!(of(&|n| format!("{n} {}", ["kg", "KG"][n % 2])) == of(&|n| n.to_string()));
    with_rows("x,y", |row| format!("{row} {},{}", ["kg", "lb"][row % 2], row % 2))
        .fails(TRAIN, &["\"x\" has several units"]);
    with_rows("x,y", |row| format!("it was good for {row} days,{}", row % 2)).fails(TRAIN, &["\"x\" is free text"]);
}

#[test]
fn a_row_number_is_no_input() {
    let sorted = |name: &str| with_rows(&format!("{name},x,y"), |row| format!("{row},{},{}", row * 7 % 5, row / 60));
    assert!(weights(&sorted("PassengerId"), "") == weights(&sorted("n"), "--ignore n"));
    sorted("n").fails(TRAIN, &["\"n\" numbers the rows", "--numeric"]);
    assert!(weights(&sorted("id"), "--numeric id") == weights(&sorted("n"), "--numeric n"));
}

#[test]
fn the_best_epoch_is_kept_however_the_run_is_stopped() {
    let scratch = with_rows("x,y", |row| format!("{},{}", row % 17, row % 17 * 3 + row * 37 % 23));
    let run = "train --data table.csv --target y --device cpu --lr 0.1";
    let epochs = scratch.json(&format!("{run} --epochs 12 --out whole"));
    let best = epochs.iter().min_by(|a, b| number(a, "test_rmse").total_cmp(&number(b, "test_rmse"))).unwrap();
    assert!(best["epoch"] != 12);
    scratch.run(&format!("{run} --epochs {} --keep last --out best", best["epoch"]));
    assert!(scratch.bytes("whole/model.safetensors") == scratch.bytes("best/model.safetensors"));
    let predict = |run: &str| scratch.json(&format!("predict --checkpoint {run} table.csv --device cpu"));
    assert_eq!(predict("whole"), predict("best"));

    scratch.run(&format!("{run} --steps 2 --out parts"));
    for steps in [best["step"].as_u64().unwrap(), 34] {
        scratch.run(&format!("{run} --steps {steps} --resume --out parts"));
    }
    scratch.run(&format!("{run} --epochs 12 --resume --out parts"));
    for file in ["checkpoint.safetensors", "model.safetensors"] {
        assert!(scratch.bytes(&format!("whole/{file}")) == scratch.bytes(&format!("parts/{file}")));
    }
}
