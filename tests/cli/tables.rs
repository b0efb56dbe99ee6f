//! `train` and `predict` on CSV tables.

use std::fs;

use serde_json::{Value, json};

use crate::program::{PROGRAM, Scratch, number};

const HEADER: [&str; 4] = ["size", "floor area", "town", "price"];
const TOWNS: [&str; 3] = ["Bath", "York", "St Ives"];

/// The price is 100 for each unit of size and 1 for each of area, and 500 more in York.
fn houses() -> Vec<[String; 4]> {
    let house = |index: usize| {
        let size = (index * 7 % 40) as f64 / 4.0;
        let area = 1000 + index * 37 % 300;
        let town = TOWNS[index % 3];
        let price = 100.0 * size + area as f64 + if town == "York" { 500.0 } else { 0.0 };
        [format!("{size:.2}"), area.to_string(), town.to_owned(), price.to_string()]
    };
    [HEADER.map(str::to_owned)].into_iter().chain((0..120).map(house)).collect()
}

fn joined(separator: &str, cell: impl Fn(usize, &str) -> String) -> String {
    let line = |row: &[String; 4]| (0..4).map(|at| cell(at, &row[at])).collect::<Vec<_>>().join(separator) + "\n";
    houses().iter().map(line).collect()
}

fn clean() -> String {
    joined(",", |_, cell| cell.to_owned())
}

fn with_table(text: impl AsRef<[u8]>) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path("houses.csv"), text).unwrap();
    scratch
}

const TRAIN: &str = "train --data houses.csv --device cpu --out run";
const PREDICT: &str = "predict --checkpoint run --device cpu";

#[test]
fn a_quantity_is_in_loss_and_predicted_in_its_own_units() {
    let scratch = with_table(clean());
    let last = scratch.json("train --data houses.csv --target price --out run").pop().unwrap();
    // The prices' deviation is 380.
    assert!(number(&last, "test_rmse") < 40.0, "{last}");
    assert!(scratch.bytes("run/metrics.csv").starts_with(b"epoch,step,loss,test_loss,test_rmse\n"));

    fs::write(scratch.path("new.csv"), "Town;note;Floor_Area;SIZE\nyork;x;1.100;2,5\nBath;y;1.200;8\n").unwrap();
    let values = scratch.json(&format!("{PREDICT} new.csv")).remove(0)["predictions"].clone();
    assert!([1850.0, 2000.0].iter().zip(0..).all(|(right, at)| (values[at].as_f64().unwrap() - right).abs() < 80.0));
    let rounded = |at: usize| values[at].as_f64().unwrap() as f32;
    assert_eq!(
        scratch.run(&format!("{PREDICT} new.csv --csv")),
        format!("row,value\n1,{}\n2,{}\n", rounded(0), rounded(1))
    );

    let all = scratch.json(&format!("{PREDICT} --data houses.csv")).remove(0);
    let error =
        |(row, value): (&[String; 4], &Value)| (row[3].parse::<f64>().unwrap() - value.as_f64().unwrap()).powi(2);
    let squares: f64 = houses()[1..].iter().zip(all["predictions"].as_array().unwrap()).map(error).sum();
    assert!((number(&all, "rmse") - (squares / 120.0).sqrt()).abs() < 1e-6);
}

#[test]
fn classes_keep_their_names_which_stay_text_in_a_spreadsheet() {
    let names = ["=1+1", "-1", "\"a, \u{1b}[b\""];
    let rows: String = (0..90).map(|row| format!("{},{}\n", row % 3 * 10 + row % 4, names[row % 3])).collect();
    let scratch = with_table(format!("x,kind\n{rows}"));
    assert_eq!(number(&scratch.json(&format!("{TRAIN} --target kind --lr 0.01")).pop().unwrap(), "test_accuracy"), 1.0);
    fs::write(scratch.path("new.csv"), "x\n1,5\n11\n22\n").unwrap();
    let line = scratch.json(&format!("{PREDICT} new.csv")).remove(0);
    assert_eq!((&line["predictions"], &line["accuracy"]), (&json!(["=1+1", "-1", "a, \u{1b}[b"]), &Value::Null));
    let share = |at: usize| line["probabilities"][at].as_f64().unwrap();
    assert!((0..3).all(|at| share(at) > 0.9 && share(at) <= 1.0), "{line}");
    let right = format!(
        "row,class,probability\n1,'=1+1,{:.4}\n2,-1,{:.4}\n3,{},{:.4}\n",
        share(0),
        share(1),
        names[2],
        share(2)
    );
    assert_eq!(scratch.run(&format!("{PREDICT} new.csv --csv")), right);
    let table = scratch.run(&format!("{PREDICT} new.csv"));
    assert!(table.contains("1    =1+1  ") && !table.contains('\u{1b}'), "{table}");
}

#[test]
fn a_table_as_people_save_it_trains_the_same_weights() {
    let weights = |text: &[u8]| {
        let scratch = with_table(text);
        scratch.run(&format!("{TRAIN} --target price --steps 2"));
        scratch.bytes("run/model.safetensors")
    };
    let with_marks = |[group, decimal]: [&'static str; 2]| {
        move |column: usize, cell: &str| match (column, cell.parse::<f64>()) {
            (1, Ok(_)) => format!("\"{}{group}{}\"", &cell[..1], &cell[1..]),
            _ => cell.replace('.', decimal),
        }
    };
    let each_line = |change: &dyn Fn(usize, &str) -> String| -> String {
        clean().lines().enumerate().map(|(index, line)| change(index, line) + "\n").collect()
    };
    let right = weights(clean().as_bytes());
    for text in [
        joined(";", with_marks([".", ","])),
        joined(",", with_marks([",", "."])),
        joined("\t", with_marks(["\u{a0}", ","])),
        joined(", ", |_, cell| format!("\"{cell}\"")),
        joined(
            "|",
            |column, cell| if column == 3 && cell != "price" { format!("${cell}") } else { cell.to_uppercase() },
        ),
        format!("\u{feff}{}", clean().replace('\n', "\r\n")),
        format!("Houses: size, price, and town\n\nprice,,,\n{}", clean().replace('\n', "\n\n,,,\n")),
        format!("sep=;\n{}", clean().replace(',', ";").replace('\n', ";\n")),
        each_line(&|index, line| if index % 2 == 0 { line.to_lowercase() } else { line.to_owned() }),
        each_line(&|_, line| line.split(',').rev().collect::<Vec<_>>().join(",")),
        each_line(&|index, line| if index == 0 { format!(",{line},id") } else { format!("{index},{line},h{index}") }),
        clean() + &HEADER.join(",") + "\n1.0,1000,York,NA\n",
    ] {
        assert!(weights(text.as_bytes()) == right, "{}", &text[..200]);
    }
    let utf16: Vec<u8> = format!("\u{feff}{}", clean()).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(weights(&utf16) == right);
    assert!(weights(clean().replacen("1.75", "1.5", 1).as_bytes()) != right);
}

#[test]
fn what_is_unclear_or_wrong_in_a_table_is_named() {
    let thousands = "a;price\n".to_owned() + &"1.250;3\n2.500;4\n".repeat(9);
    for (text, flags, words) in [
        (clean(), "", &["give --target", "\"floor area\""][..]),
        (clean(), "--target York", &["no column \"York\"", "\"price\""]),
        (clean(), "--target price --ignore owner", &["no column \"owner\""]),
        (clean(), "--target town --task regress", &["line 2", "\"Bath\""]),
        (clean(), "--target price --task classify", &["different values", "must repeat"]),
        (clean().replacen("1.75", "1.7S", 1), "--target price", &["line 3", "\"size\"", "1.7S", "--categorical"]),
        (clean().replacen("1.75", "\"1,75\"", 1), "--target price", &["line 3", "not written as", "1,75"]),
        (clean().replacen("1.75", "1,75", 1), "--target price", &["line 3 has 5 cells"]),
        (clean().replacen("\n1.75", "\n\n\n\"1.75", 1), "--target price", &["line 5 opens a quote"]),
        (clean().replacen("town", "Size", 1), "--target price", &["two columns", "Size"]),
        (HEADER.join(","), "--target price", &["no row"]),
        (thousands.clone(), "--target price", &["line 2", "1.250", "--decimal"]),
    ] {
        let scratch = with_table(text);
        scratch.fails(&format!("{TRAIN} {flags}"), &[&["houses.csv"], words].concat());
        assert!(!scratch.path("run").exists());
    }
    let scratch = with_table(thousands);
    assert!(scratch.json(&format!("{TRAIN} --target price --decimal comma --steps 1"))[0]["test_accuracy"].is_number());
    scratch.fails(PREDICT, &["trained on a table"]);
    fs::write(scratch.path("other.csv"), "b,c\n1,2\n").unwrap();
    scratch.fails(&format!("{PREDICT} other.csv"), &["other.csv", "no column \"a\""]);
    scratch.fails("train --data sheet.xlsx --target price", &["save the table as CSV"]);
    scratch.fails("train --target price", &["for a table"]);
}

#[test]
fn dates_and_accents_are_read_in_each_spelling() {
    let row =
        |row: usize| format!("2024-{:02}-{},{},{row}\n", 1 + row / 10, 10 + row % 10, ["Zürich", "Bern"][row % 2]);
    let scratch = with_table("sold,town,price\n".to_owned() + &(0..50).map(row).collect::<String>());
    scratch.run(&format!("{TRAIN} --target price --steps 3"));
    let write = |row: &str| fs::write(scratch.path("new.csv"), format!("sold;town\n{row}\n")).unwrap();
    let predict = |row: &str, flags: &str| {
        write(row);
        scratch.json(&format!("{PREDICT} new.csv {flags}"))[0]["predictions"][0].clone()
    };
    let right = predict("2024-03-04;Zürich", "");
    for (row, flags) in [
        ("4 March 2024;ZU\u{308}RICH", ""),
        ("45355;Zürich", ""),
        ("3/4/2024;Zürich\n3/13/2024;Bern", "--batch 1"),
        ("04/03/2024;Zürich", "--dates day-first"),
    ] {
        assert_eq!(predict(row, flags), right, "{row}");
    }
    assert_ne!(predict("04/03/2024;Zürich", "--dates month-first"), right);
    scratch.fails(&format!("{PREDICT} new.csv"), &["line 2", "04/03/2024", "--dates"]);
}

#[test]
fn a_gap_is_an_input_of_its_own_and_an_unknown_word_is_noted() {
    let row = |row: usize| format!("{},{},{}\n", ["5", "", "5", "N/A"][row % 4], ["a", "b", "c"][row % 3], row % 2);
    let scratch = with_table("x,word,gap\n".to_owned() + &(0..60).map(row).collect::<String>());
    assert_eq!(number(&scratch.json(&format!("{TRAIN} --target gap")).pop().unwrap(), "test_accuracy"), 1.0);
    fs::write(scratch.path("new.csv"), "x,word\n?,a\n5,zebra\n").unwrap();
    let output = scratch.command(PROGRAM, &format!("{PREDICT} new.csv --json")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("1, such as \"zebra\""));
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["predictions"], json!(["1", "0"]));
}

#[test]
fn a_run_resumes_with_its_own_columns_to_the_same_bytes() {
    let scratch = with_table(clean());
    let flags = "train --data houses.csv --device cpu";
    scratch.run(&format!("{flags} --target price --ignore town --categorical size --steps 7 --out whole"));
    scratch.run(&format!("{flags} --target PRICE --ignore town --categorical size --steps 2 --out parts"));
    scratch.fails(&format!("{flags} --target size --resume --steps 7 --out parts"), &["own --data"]);
    scratch.run(&format!("{flags} --resume --steps 7 --out parts"));
    assert!(scratch.bytes("whole/checkpoint.safetensors") == scratch.bytes("parts/checkpoint.safetensors"));
}
