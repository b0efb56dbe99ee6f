//! Which of a data set's files hold a split. Their names tell, as they do for the `datasets` library.

use std::collections::{BTreeMap, BTreeSet};

use super::contents::{FileKind, stem};
use crate::data::report::some_of;
use crate::io::Parsed;

const TRAIN: &str = "train";
/// The tag for every split together.
pub const ALL: &str = "all";
/// What the hub calls the subset of a data set that has only one.
const DEFAULT_SUBSET: &str = "default";

pub struct Chosen {
    pub files: Vec<String>,
    /// Other splits, and files that are in none.
    pub left_out: Vec<String>,
}

/// What a file's path says of it.
struct Place {
    /// As it is spelt there, in lower case.
    split: Option<String>,
    /// Its folder, apart from any that names the split.
    subset: String,
}

/// The `files` of the split that `tag` names: as `SPLIT`, `SUBSET` or `SUBSET/SPLIT`. By default it is `train`.
pub fn choose(files: Vec<String>, tag: Option<&str>) -> Parsed<Chosen> {
    let (files, split) = of_subset(files, tag)?;
    if split == Some(ALL) || (split.is_none() && are_titled_documents(&files)) {
        check_one_format(&files)?;
        return Ok(Chosen { files, left_out: Vec::new() });
    }
    let mut by_split: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let mut unnamed = Vec::new();
    for file in files {
        match Place::of(&file).split {
            Some(split) => by_split.entry(split).or_default().push(file),
            None => unnamed.push(file),
        }
    }
    if !unnamed.is_empty() && !by_split.keys().any(|split| is_for_training(split)) {
        by_split.insert(TRAIN.into(), std::mem::take(&mut unnamed));
    }
    let wanted = closest_split(&Vec::from_iter(by_split.keys()), split)?;
    let files = by_split.remove(&wanted).unwrap_or_default();
    check_one_subset(&files, &wanted)?;
    check_one_format(&files)?;
    Ok(Chosen { files, left_out: by_split.into_keys().chain(unnamed).collect() })
}

/// The files of any subset that `tag` names, and the rest of the tag.
fn of_subset(mut files: Vec<String>, tag: Option<&str>) -> Parsed<(Vec<String>, Option<&str>)> {
    let Some(tag) = tag else { return Ok((files, None)) };
    let is_in = |file: &String, folder: &str| file.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
    let has_folder = |folder: &str| files.iter().any(|file| is_in(file, folder));
    let ends_in_a_split = usual_split(tag.rsplit('/').next().unwrap_or_default()).is_some();
    let (subset, split) = match tag.rsplit_once('/') {
        _ if tag == DEFAULT_SUBSET || (has_folder(tag) && !ends_in_a_split) => (tag, None),
        Some((subset, split)) => (subset, Some(split)),
        None => return Ok((files, Some(tag))),
    };
    if has_folder(subset) {
        files.retain(|file| is_in(file, subset));
    } else if subset != DEFAULT_SUBSET {
        let folders = BTreeSet::from_iter(files.iter().map(|file| Place::of(file).subset));
        return Err(format!("it has no subset {subset:?}; its files are in {}", some_of(&folders)));
    }
    Ok((files, split))
}

/// A document's name may have any word in it. They are splits only if most of them name one, and some name `train`.
fn are_titled_documents(files: &[String]) -> bool {
    let splits = Vec::from_iter(files.iter().filter_map(|file| Place::of(file).split));
    let are_splits = 2 * splits.len() > files.len() && splits.iter().any(|split| split == TRAIN);
    files.iter().all(|file| is_a_document(file)) && !are_splits
}

/// The split of that very name, or else the only one of its kind, as `dev` is for `validation`.
fn closest_split(splits: &[&String], given: Option<&str>) -> Parsed<String> {
    let wanted = given.unwrap_or(TRAIN).to_lowercase();
    let is_alike = |split: &&String| usual_split(&wanted).is_some_and(|kind| kind_of(split) == Some(kind));
    let alike = Vec::from_iter(splits.iter().copied().filter(is_alike));
    match (splits, &alike[..]) {
        _ if splits.contains(&&wanted) => Ok(wanted),
        (_, &[only]) => Ok(only.clone()),
        (&[only], _) if given.is_none() => Ok(only.clone()),
        _ => {
            let example = alike.first().or(splits.first()).map_or(ALL, |split| split);
            let splits = some_of(splits.iter().copied());
            Err(format!(
                "it has no split {wanted:?}, only {splits}; end its name with :{ALL} or with one, as in :{example}"
            ))
        }
    }
}

fn check_one_subset(files: &[String], split: &str) -> Parsed<()> {
    let names_a_usual_split = |place: &Place| place.split.as_deref().and_then(kind_of).is_some();
    let places = files.iter().map(|file| Place::of(file)).filter(names_a_usual_split);
    let subsets = BTreeSet::from_iter(places.map(|place| place.subset));
    match subsets.iter().find(|subset| !subset.is_empty()) {
        Some(example) if subsets.len() > 1 => {
            Err(format!("it has the subsets {}; end its name with one, as in :{example}/{split}", some_of(&subsets)))
        }
        _ => Ok(()),
    }
}

/// The same shard in two formats would be learnt twice.
fn check_one_format(files: &[String]) -> Parsed<()> {
    let mut seen = BTreeMap::new();
    for file in files.iter().filter(|file| !is_a_document(file)) {
        if let Some(other) = seen.insert(stem(file), file) {
            return Err(format!("{other} and {file} may hold the same data; name the files to read, as in *.parquet"));
        }
    }
    Ok(())
}

fn is_a_document(file: &str) -> bool {
    FileKind::by_name(file.as_ref()) == Some(FileKind::Document)
}

impl Place {
    /// The plainest sign counts first.
    fn of(file: &str) -> Self {
        let mut folders = Vec::from_iter(stem(file).split('/'));
        let name = folders.pop().unwrap_or_default();
        let named =
            |split: &str, depth: usize| Self { split: Some(split.to_lowercase()), subset: folders[..depth].join("/") };
        let by_folder = |depth: usize| named(folders[depth], depth);
        let by_name = |split: &str| named(split, folders.len());
        let prefix = shard_prefix(name);
        // `save_to_disk` writes each split as `SPLIT/data-00000-of-00001.arrow`.
        let is_saved = prefix == Some("data") && FileKind::by_name(file.as_ref()) == Some(FileKind::Arrow);
        (folders.iter().position(|folder| usual_split(folder).is_some()).map(by_folder))
            .or_else(|| prefix.filter(|prefix| kind_of(prefix).is_some()).map(by_name))
            .or_else(|| split_word(name).map(|word| by_name(&word)))
            .or_else(|| folders.len().checked_sub(1).filter(|_| is_saved).map(by_folder))
            .or_else(|| folders.iter().position(|folder| kind_of(folder).is_some()).map(by_folder))
            .or_else(|| prefix.map(by_name))
            .unwrap_or_else(|| Self { split: None, subset: folders.join("/") })
    }
}

/// `train_sft`, of `train_sft-00000-of-00003`.
fn shard_prefix(name: &str) -> Option<&str> {
    let (before, _) = name.rsplit_once("-of-")?;
    let (prefix, number) = before.rsplit_once('-')?;
    number.parse::<u32>().ok().map(|_| prefix)
}

fn usual_split(word: &str) -> Option<&'static str> {
    match &*word.to_lowercase() {
        "train" | "training" => Some(TRAIN),
        "validation" | "valid" | "val" | "dev" => Some("validation"),
        "test" | "testing" | "eval" | "evaluation" => Some("test"),
        _ => None,
    }
}

/// The last word of `name` that is a usual split, as in `sums_test`, `trainset` or `testData`.
fn split_word(name: &str) -> Option<String> {
    let name = name.to_lowercase();
    let words = name.rsplit(|letter: char| !letter.is_alphabetic());
    let mut words = words.map(|word| word.trim_end_matches("set").trim_end_matches("data"));
    words.find(|word| usual_split(word).is_some()).map(Into::into)
}

fn kind_of(split: &str) -> Option<&'static str> {
    usual_split(&split_word(split)?)
}

fn is_for_training(split: &str) -> bool {
    kind_of(split) == Some(TRAIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_is_found_in_each_usual_layout() {
        let choose = |files: &str, tag| {
            choose(files.split(' ').map(Into::into).collect(), tag).map_or_else(|cause| cause, |x| x.files.join(" "))
        };
        let named = "data/test_prefs-0-of-1.pq data/train_prefs-0-of-1.pq data/train_sft-0-of-1.pq";
        let subsets = "main/test-0-of-1.pq main/train-0-of-1.pq more/train-0-of-1.pq";
        let saved = "holdout/data-0-of-1.arrow train/data-0-of-1.arrow";
        for (files, tag, right) in [
            ("a.jsonl b.jsonl.gz sums_test.csv", None, "a.jsonl b.jsonl.gz"),
            ("a.jsonl blood_test.csv", Some("all"), "a.jsonl blood_test.csv"),
            ("all.jsonl test.jsonl train.jsonl", None, "train.jsonl"),
            ("testData.csv trainset.csv", None, "trainset.csv"),
            ("dev.csv train.csv", Some("validation"), "dev.csv"),
            ("dev.csv train.csv validation.csv", Some("dev"), "dev.csv"),
            ("dev.csv train.csv validation.csv", Some("default/validation"), "validation.csv"),
            ("training_data/test.csv training_data/train.csv", None, "training_data/train.csv"),
            ("test_a/part-0-of-1.pq train_a/part-0-of-1.pq", None, "train_a/part-0-of-1.pq"),
            ("text/train-0-of-1.pq text/unsupervised-0-of-1.pq", None, "text/train-0-of-1.pq"),
            (saved, None, "train/data-0-of-1.arrow"),
            (saved, Some("holdout"), "holdout/data-0-of-1.arrow"),
            ("day=1/part-0.parquet day=2/part-0.parquet", None, "day=1/part-0.parquet day=2/part-0.parquet"),
            ("a.md dev/b.md testing.md training.md", None, "a.md dev/b.md testing.md training.md"),
            ("wiki.test.txt wiki.train.txt", None, "wiki.train.txt"),
            (named, Some("train_prefs"), "data/train_prefs-0-of-1.pq"),
            (named, Some("test"), "data/test_prefs-0-of-1.pq"),
            (named, None, "as in :train_prefs"),
            (subsets, Some("main"), "main/train-0-of-1.pq"),
            (subsets, Some("main/test"), "main/test-0-of-1.pq"),
            (subsets, None, "as in :main/train"),
            ("a.jsonl a.parquet", None, "as in *.parquet"),
        ] {
            let found = choose(files, tag);
            assert!(
                if right.starts_with("as in") { found.ends_with(right) } else { found == right },
                "{files}: {found}"
            );
        }
    }
}
