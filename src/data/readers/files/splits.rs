//! Which of a data set's files hold a split. Their names tell, as they do for the `datasets` library.

use std::collections::{BTreeMap, BTreeSet};

use super::contents::{FileKind, stem};
use crate::data::report::some_of;
use crate::io::Parsed;

const TRAIN: &str = "train";

pub struct Chosen {
    pub files: Vec<String>,
    pub other_splits: BTreeSet<String>,
}

/// What a file's path says of it.
struct Place {
    split: Option<String>,
    /// Its folder, apart from any that names the split.
    subset: String,
}

/// The `files` of the split that `tag` names: as `SPLIT`, `SUBSET` or `SUBSET/SPLIT`. By default it is `train`.
pub fn choose(mut files: Vec<String>, tag: Option<&str>) -> Parsed<Chosen> {
    let is_in = |file: &String, folder: &str| file.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
    let is_a_subset = |tag: &str| {
        usual_split(tag.rsplit('/').next().unwrap_or_default()).is_none() && files.iter().any(|file| is_in(file, tag))
    };
    let (subset, split) = match tag {
        Some(tag) if is_a_subset(tag) => (Some(tag), None),
        Some(tag) => tag.rsplit_once('/').map_or((None, Some(tag)), |(subset, split)| (Some(subset), Some(split))),
        None => (None, None),
    };
    if let Some(subset) = subset {
        let folders = BTreeSet::from_iter(files.iter().map(|file| Place::of(file).subset));
        files.retain(|file| is_in(file, subset));
        if files.is_empty() {
            return Err(format!("it has no subset {subset:?}; its files are in {}", some_of(&folders)));
        }
    }

    let mut by_split: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for file in files {
        by_split.entry(Place::of(&file).split.unwrap_or(TRAIN.into())).or_default().push(file);
    }
    let only = by_split.keys().next().filter(|_| by_split.len() == 1).cloned();
    let wanted = split.map(canonical).or(only).unwrap_or(TRAIN.into());
    let Some(files) = by_split.remove(&wanted) else {
        let example = by_split.keys().next().cloned().unwrap_or_default();
        let splits = some_of(by_split.keys());
        return Err(format!("it has no split {wanted:?}, only {splits}; end its name with one, as in :{example}"));
    };
    check_one_subset(&files, &wanted)?;
    check_one_format(&files)?;
    Ok(Chosen { files, other_splits: by_split.into_keys().collect() })
}

fn check_one_subset(files: &[String], split: &str) -> Parsed<()> {
    let places = files.iter().map(|file| Place::of(file)).filter(|place| place.split.is_some());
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
    for file in files.iter().filter(|file| FileKind::by_name(file.as_ref()) != Some(FileKind::Document)) {
        if let Some(other) = seen.insert(stem(file), file) {
            return Err(format!("{other} and {file} may hold the same data; name the files to read, as in *.parquet"));
        }
    }
    Ok(())
}

impl Place {
    fn of(file: &str) -> Self {
        let mut folders = Vec::from_iter(stem(file).split('/'));
        let name = folders.pop().unwrap_or_default();
        // A document's name is its title, which may have any word in it.
        let is_document = FileKind::by_name(file.as_ref()) == Some(FileKind::Document);
        let names_a_split =
            |folder: &&str| if is_document { usual_split(folder).is_some() } else { split_in(folder).is_some() };
        if let Some(place) = folders.iter().position(names_a_split) {
            return Self { split: Some(canonical(folders[place])), subset: folders[..place].join("/") };
        }
        let split = match shard_prefix(name) {
            _ if is_document => usual_split(name).map(Into::into),
            Some(prefix) if split_in(prefix).is_some() || folders == ["data"] => Some(canonical(prefix)),
            _ => split_in(name).map(Into::into),
        };
        Self { split, subset: folders.join("/") }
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

fn split_in(name: &str) -> Option<&'static str> {
    name.rsplit(|letter: char| !letter.is_alphabetic()).find_map(usual_split)
}

fn canonical(split: &str) -> String {
    usual_split(split).map_or_else(|| split.to_lowercase(), Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_is_found_in_each_usual_layout() {
        let choose = |files: &str, tag| {
            choose(files.split(' ').map(Into::into).collect(), tag).map_or_else(|cause| cause, |x| x.files.join(" "))
        };
        let named = "data/test_prefs-00000-of-00001.parquet data/train_prefs-00000-of-00001.parquet";
        let subsets =
            "main/test-00000-of-00001.parquet main/train-00000-of-00001.parquet more/train-00000-of-00001.parquet";
        for (files, tag, right) in [
            ("a.jsonl b.jsonl.gz sums_test.csv", None, "a.jsonl b.jsonl.gz"),
            ("dev.csv train.csv", Some("validation"), "dev.csv"),
            ("test/data-00000-of-00001.arrow train/data-00000-of-00001.arrow", None, "train/data-00000-of-00001.arrow"),
            ("day=1/part-0.parquet day=2/part-0.parquet", None, "day=1/part-0.parquet day=2/part-0.parquet"),
            ("a.md how-to-test.md test/b.md", None, "a.md how-to-test.md"),
            (named, Some("train_prefs"), "data/train_prefs-00000-of-00001.parquet"),
            (named, None, "as in :test_prefs"),
            (subsets, Some("main"), "main/train-00000-of-00001.parquet"),
            (subsets, Some("main/test"), "main/test-00000-of-00001.parquet"),
            (subsets, None, "as in :main/train"),
            ("a.jsonl a.parquet", None, "as in *.parquet"),
        ] {
            let found = choose(files, tag);
            assert!(if right.starts_with("as in") { found.ends_with(right) } else { found == right }, "{found}");
        }
    }
}
