//! What tells a user whether a run has worked: its evaluations, its logs, its model card and its answers.

use serde_json::json;

use crate::language::{LORA, chat_line, chat_workspace};
use crate::methods::lines;
use crate::program::{PROGRAM, Scratch, json_lines, number};

fn text(folder: &Scratch, name: &str) -> String {
    String::from_utf8(folder.bytes(name)).unwrap()
}

/// The steps that have a figure in a column of `steps.csv`, with that figure.
fn column(folder: &Scratch, run: &str, name: &str) -> Vec<(usize, f64)> {
    let table = text(folder, &format!("{run}/steps.csv"));
    let mut rows = table.lines().map(|line| Vec::from_iter(line.split(',')));
    let place = rows.next().unwrap().iter().position(|other| *other == name).unwrap();
    rows.filter_map(|row| Some((row[0].parse().unwrap(), row[place].parse().ok()?))).collect()
}

/// The more that it learns of its training set, the worse it does on the validation set, after the first steps.
fn overfitting() -> Scratch {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "yes").repeat(120));
    folder.write("other.jsonl", chat_line("1", "yo"));
    folder
}

#[test]
fn the_best_of_the_evaluations_is_kept_and_patience_ends_the_run() {
    let folder = overfitting();
    let job =
        format!("{LORA} --lora 8 --lr 0.02 --schedule constant --validation other.jsonl --eval-every 2 --overwrite");
    let epochs = json_lines(&folder.run(&format!("{job} --keep best --patience 3 --out early")));
    let losses = column(&folder, "early", "validation_loss");
    let &(best_step, best_loss) = losses[1..].iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(epochs.len() == 1 && epochs[0]["step"] == best_step + 6 && best_step + 6 < 30, "{losses:?}");
    assert_eq!(Vec::from_iter(losses.iter().map(|(step, _)| *step)), Vec::from_iter((0..=best_step + 6).step_by(2)));
    assert_eq!(text(&folder, "early/metrics.csv").lines().count(), 2);
    let loss_of = |run: &str| {
        number(&folder.json(&format!("evaluate --adapter {run} --data other.jsonl --device cpu"))[0], "loss")
    };
    assert!((loss_of("early") - best_loss).abs() < 1e-4);

    folder.run(&format!("{job} --keep best --patience 3 --steps {} --out parts", best_step + 1));
    for _ in 0..2 {
        folder.run(&format!("{LORA} --epochs 1 --resume --out parts"));
        for file in ["checkpoint.safetensors", "adapter_model.safetensors"] {
            assert!(folder.bytes(&format!("early/{file}")) == folder.bytes(&format!("parts/{file}")));
        }
    }
    // One example is too few to choose by.
    let last = json_lines(&folder.run(&format!("{job} --out few"))).remove(0);
    assert!((loss_of("few") - number(&last, "validation_loss")).abs() < 1e-4 && loss_of("few") > best_loss + 0.1);
    folder.write("other.jsonl", chat_line("1", "yo").repeat(20));
    folder.run(&format!("{job} --out many"));
    assert!((loss_of("many") - best_loss).abs() < 1e-4);
    folder.fails(&format!("{LORA} --validation 0 --patience 1 --out none"), &["need a validation set"]);
}

#[test]
fn every_step_is_logged_once_however_the_run_is_resumed() {
    let folder = overfitting();
    let printed = folder.run(
        &format!("{LORA} --lora 1 --lr 0.003 --validation 0.25 --warmup 0.2 --steps 10 --out run")
            .replace("--json", ""),
    );
    assert!(
        printed.contains("90 training and 30 validation") && printed.trim_end().ends_with(" per token"),
        "{printed}"
    );
    let rates = column(&folder, "run", "lr");
    assert!(rates[0].1 < 0.002 && rates[1].1 == 0.003 && rates[9].1 < 0.001, "{rates:?}");
    // As if it had been killed some steps after its checkpoint, in the middle of a line.
    folder.write("run/steps.csv", text(&folder, "run/steps.csv") + "11,9,9,,\n12,9");
    let epoch = json_lines(&folder.run(&format!("{LORA} --validation 0.25 --steps 13 --resume --out run"))).remove(0);
    let losses = column(&folder, "run", "loss");
    assert_eq!(Vec::from_iter(losses.iter().map(|(step, _)| *step)), Vec::from_iter(1..=13));
    assert!((losses.iter().map(|(_, loss)| loss).sum::<f64>() / 13.0 - number(&epoch, "loss")).abs() < 1e-9);

    folder.run(&format!("{LORA} --lora 1 --steps 2 --overwrite --out run"));
    let names = std::fs::read_dir(folder.path("run")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().contains("tfevents")).count(), 1);
    assert_eq!(column(&folder, "run", "loss").len(), 2);
    folder.fails(&format!("{LORA} --validation 1.5 --out other"), &["a share below 1"]);
}

#[test]
fn a_model_card_has_no_data_and_replaces_nothing_of_the_users() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("pin", "4711").repeat(4));
    let job =
        format!("{} --lora 2 --lr 0.004 --out run", LORA.replace("llama", &folder.path("llama").display().to_string()));
    let epoch = json_lines(&folder.run(&job)).remove(0);
    let card = text(&folder, "run/README.md");
    let scores =
        format!("| {:.4} | {:.4} |", number(&epoch, "first_validation_loss"), number(&epoch, "validation_loss"));
    for part in ["`llama`", "library_name: \"peft\"", "| lora | `2` |", "| lr | `0.004` |", &scores] {
        assert!(card.contains(part), "{part} is not in {card}");
    }
    assert!(
        ["pin", "4711", "chat.jsonl", &folder.path("").display().to_string()].iter().all(|part| !card.contains(part))
    );

    folder.write("run/README.md", card.replace("# A fine-tune", "# My fine-tune"));
    folder.write("run/steps.csv", "mine\n");
    let notes = folder.notes(&format!("{job} --overwrite"));
    assert!(notes.contains("no model card") && notes.contains("steps.csv is not written"), "{notes}");
    assert!(text(&folder, "run/README.md").contains("# My") && text(&folder, "run/steps.csv") == "mine\n");
}

#[test]
fn answers_are_judged_before_and_after() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", (chat_line("1", "is 7") + &chat_line("22", "no 8")).repeat(5));
    folder.run(&format!("{LORA} --lora 8 --out run --steps 80 --lr 0.01"));
    let asking = |(question, answer)| json!({ "q": [{ "role": "user", "content": question }], "a": answer });
    folder.write("quiz.jsonl", lines([("1", "is 7$"), ("22", "8"), ("22", "9"), ("1", "is 7$")].map(asking)));
    let job = "evaluate --device cpu --adapter run --data quiz.jsonl --columns prompt=q,answer=a --generate --tokens 9";
    let scores = folder.json(&format!("{job} --reward number")).remove(0);
    assert!(
        scores["exact_match"] == 0.5 && scores["reward"] == 0.75 && scores["before"]["exact_match"] == 0.0,
        "{scores}"
    );
    let answers = json_lines(&text(&folder, "answers.jsonl"));
    assert_eq!(Vec::from_iter(answers.iter().map(|line| number(line, "reward"))), [1.0, 1.0, 0.0, 1.0]);
    assert!(answers[2]["completion"] == "no 8$" && answers[2]["before"]["completion"] != "no 8$");

    let printed = folder.run("evaluate --device cpu --adapter run --data chat.jsonl --generate --tokens 2");
    assert!(
        printed.starts_with("before  exact match") && printed.contains("\nafter   ") && printed.contains("loss"),
        "{printed}"
    );
    assert!(json_lines(&text(&folder, "answers.jsonl")) == answers && folder.path("answers-2.jsonl").exists());
    folder.fails(&format!("{job} --out quiz.jsonl"), &["--out cannot be --data"]);
    folder.fails(&format!("{job} --out chat.jsonl"), &["is no file of answers"]);

    let labelled = |(prompt, label)| json!({ "prompt": prompt, "completion": "a", "label": label });
    folder.write("quiz.jsonl", lines([("1", true), ("", true), ("2", false)].map(labelled)));
    let job = "evaluate --device cpu --model llama --data quiz.jsonl --generate --tokens 2 --out answers.jsonl";
    let output =
        folder.command(PROGRAM, job).args(["--reward-command", &format!("'{PROGRAM}' --version")]).output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && ["skipped 1", "line 2", "answers so far"].iter().all(|part| notes.contains(part)),
        "{notes}"
    );
    let answers = json_lines(&text(&folder, "answers.jsonl"));
    assert!(answers.len() == 2 && answers[0]["answer"] == "a" && answers[1]["answer"].is_null(), "{answers:?}");
}

#[test]
fn a_chat_has_help() {
    let folder = chat_workspace();
    folder.write("typed", "/help\n");
    let mut chat = folder.command(PROGRAM, "chat --model llama --device cpu");
    let output = chat.stdin(std::fs::File::open(folder.path("typed")).unwrap()).output().unwrap();
    assert!(output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains("/clear"));
}
