//! Finding a data set's files: by their names, in a folder or on the hub.

#[cfg(feature = "arrow")]
mod cells;
#[cfg(feature = "arrow")]
mod columnar;
mod contents;
mod json;
mod splits;
pub(crate) mod wildcards;

use std::path::{Path, PathBuf};

pub(super) use contents::{Contents, FileKind, JsonRow};
use walkdir::{DirEntry, WalkDir};

use crate::data::report::some_of;
use crate::error::require;
use crate::io::CHECKPOINT;
use crate::models::{Progress, Repo};
use crate::{Error, Result};

/// What describes a data set, and is none of its data.
const METADATA: [&str; 3] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
const METADATA_STEMS: [&str; 4] = ["readme", "license", "licence", "citation"];

/// The files of a data set, on disk and in order.
#[derive(Clone, Debug)]
pub struct DataFiles {
    name: PathBuf,
    paths: Vec<PathBuf>,
    notes: Vec<String>,
}

impl DataFiles {
    /// Each of `names` is a file, a pattern with `*` or `?`, a folder, or a data set on the hub as `OWNER/NAME[@REVISION]`, which
    /// is fetched. The last two give their `train` split, unless they end as in `:test` or `:SUBSET/test`.
    pub fn find(names: &[impl AsRef<Path>], mut on_download: impl FnMut(Progress)) -> Result<Self> {
        let first = names.first().ok_or_else(|| Error::job("no data is given"))?.as_ref();
        let name = match names.len() {
            1 => first.to_owned(),
            count => format!("{} and {} more", first.display(), count - 1).into(),
        };
        let mut files = Self { name, paths: Vec::new(), notes: Vec::new() };
        for name in names {
            files.add(name.as_ref(), &mut on_download)?;
        }
        Ok(files)
    }

    /// What a message calls them all.
    pub fn name(&self) -> &Path {
        &self.name
    }

    /// Their paths.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// What a folder or a data set has that is not among them.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The file, if just one was named.
    pub(super) fn lone_file(&self) -> Option<&Path> {
        (self.paths == [&*self.name]).then_some(&self.name)
    }

    fn add(&mut self, name: &Path, on_download: &mut impl FnMut(Progress)) -> Result<()> {
        let tagged = name.to_str().filter(|_| !name.exists()).and_then(|name| name.rsplit_once(':'));
        let (address, tag) = tagged.map_or((name, None), |(address, tag)| (Path::new(address), Some(tag)));
        // The colon may be a drive's.
        if address.is_dir() && !tag.is_some_and(|tag| tag.starts_with(['/', '\\'])) {
            return self.add_folder(address, tag);
        }
        if let Some(mut repo) = on_the_hub(address)?.map(|repo| repo.on_progress(on_download)) {
            for file in self.choose(address, repo.files()?, tag)? {
                self.paths.push(repo.file(&file)?);
            }
            return Ok(());
        }
        for path in wildcards::expand(name)? {
            if path.is_dir() { self.add_folder(&path, None)? } else { self.paths.push(path) }
        }
        Ok(())
    }

    fn add_folder(&mut self, folder: &Path, tag: Option<&str>) -> Result<()> {
        let names = names_in(folder).collect::<Result<_>>()?;
        let chosen = self.choose(folder, names, tag)?;
        let paths = Vec::from_iter(chosen.iter().map(|name| folder.join(name)).filter(|path| !is_blank(path)));
        require!(in folder, !paths.is_empty(), "its files are empty");
        self.paths.extend(paths);
        Ok(())
    }

    /// Those of the `names` in a folder or a repository that hold the split's data.
    fn choose(&mut self, place: &Path, mut names: Vec<String>, tag: Option<&str>) -> Result<Vec<String>> {
        let is_saved = names.iter().any(|name| name.ends_with(".arrow"));
        names.retain(|name| !is_metadata(name, is_saved));
        names.sort();
        let is_document = |name: &String| FileKind::by_name(name.as_ref()) == Some(FileKind::Document);
        let is_shard = |name: &String| FileKind::by_name(name.as_ref()).is_some_and(|kind| kind != FileKind::Document);
        // The hub's files have no size yet, and so are counted.
        let size = |name: &String| place.join(name).metadata().map_or(1, |file| file.len());
        let documents: u64 = names.iter().filter(|name| is_document(name)).map(size).sum();
        let are_documents = documents > names.iter().filter(|name| is_shard(name)).map(size).sum();
        let (data, others): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| if are_documents { is_document(name) } else { is_shard(name) });
        let held = if others.is_empty() { String::new() } else { format!(", only {}", some_of(&others)) };
        require!(in place, !data.is_empty(), "it has no Parquet, Arrow, JSON, CSV or text files{held}");
        if !others.is_empty() {
            self.notes.push(format!("files in {} that are not read: {}", place.display(), some_of(&others)));
        }
        let chosen = splits::choose(data, tag).map_err(|cause| Error::file(place, cause))?;
        if !chosen.left_out.is_empty() {
            let left_out = some_of(&chosen.left_out);
            self.notes.push(format!(
                "other splits of {}, which :{} would add: {left_out}",
                place.display(),
                splits::ALL
            ));
        }
        Ok(chosen.files)
    }
}

/// The relative paths of the files in and below `folder`, with `/` between their parts. Hidden ones and runs' folders are left out.
pub(super) fn names_in(folder: &Path) -> impl Iterator<Item = Result<String>> {
    let is_a_run = |entry: &DirEntry| entry.file_type().is_dir() && entry.path().join(CHECKPOINT).exists();
    let is_shown = move |entry: &DirEntry| {
        entry.depth() == 0 || !(is_hidden(&entry.file_name().to_string_lossy()) || is_a_run(entry))
    };
    let entries = WalkDir::new(folder).follow_links(true).into_iter().filter_entry(is_shown);
    entries.filter(|entry| entry.as_ref().map_or(true, |entry| entry.file_type().is_file())).map(move |entry| {
        let path = match entry {
            Ok(entry) => entry.into_path(),
            // A broken link is an error only if it is read.
            Err(error) => {
                error.path().filter(|path| path.is_symlink()).ok_or_else(|| Error::file(folder, &error))?.into()
            }
        };
        let name = path.strip_prefix(folder).ok().and_then(Path::to_str);
        let name = name.ok_or_else(|| Error::file(&path, "its name is not Unicode; rename it"))?;
        Ok(name.replace(std::path::MAIN_SEPARATOR, "/"))
    })
}

fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || ["__MACOSX", "__pycache__"].contains(&name)
}

fn is_blank(path: &Path) -> bool {
    let is_short = path.metadata().is_ok_and(|file| file.len() < 64);
    is_short && std::fs::read_to_string(path).is_ok_and(|text| crate::io::plain_text(&text).trim().is_empty())
}

/// `is_saved` says that the `datasets` library may have written the folder.
fn is_metadata(path: &str, is_saved: bool) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
    let is_state = is_saved && (name == "state.json" || (name.starts_with("cache-") && name.ends_with(".arrow")));
    let is_about_the_data = !path.contains('/') && METADATA_STEMS.contains(&contents::stem(&name));
    METADATA.contains(&&*name) || is_state || is_about_the_data || path.split('/').any(is_hidden)
}

/// The data set of this name, unless it is more likely a mistyped path.
fn on_the_hub<'a>(name: &Path) -> Result<Option<Repo<'a>>> {
    let Some((owner, _)) = name.to_str().and_then(|name| name.split_once('/')) else { return Ok(None) };
    if Path::new(owner).exists() || FileKind::by_name(name).is_some() {
        return Ok(None);
    }
    Repo::open_dataset(&name.to_string_lossy())
}
