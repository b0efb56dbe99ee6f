//! Finding images among whatever else a folder holds.

use std::fs;
use std::path::{Path, PathBuf};

use crate::data::DataReport;
use crate::data::readers::names::extension;
use crate::setting::DATA;
use crate::{Error, Result};

const EXTENSIONS: [&str; 6] = ["jpg", "jpeg", "jpe", "jfif", "png", "webp"];
/// Image formats that cannot be read. Unlike other stray files, these are reported.
const UNSUPPORTED_EXTENSIONS: [&str; 10] = ["avif", "bmp", "gif", "heic", "heif", "jxl", "pgm", "ppm", "tif", "tiff"];
/// What archivers and file servers leave, besides names that begin with a dot.
const JUNK_NAMES: [&str; 3] = ["__MACOSX", "@eaDir", "$RECYCLE.BIN"];

const TRAIN_NAMES: [&str; 2] = ["train", "training"];
/// An earlier one is preferred, which leaves `test` unseen if there is a `val`.
const TEST_NAMES: [&str; 7] = ["val", "valid", "validation", "dev", "eval", "test", "testing"];
/// Words that may accompany a split's name in a folder's name, as in `training_set`.
const FILLERS: [&str; 7] = ["set", "data", "dataset", "images", "imgs", "split", "seg"];

pub fn has_picture_name(path: &Path) -> bool {
    EXTENSIONS.contains(&&*extension(path))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What is not hidden in a folder, in order of name.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().map_err(|error| Error::file(folder, error))?;
    paths.retain(|path| !name_of(path).starts_with('.') && !JUNK_NAMES.contains(&&*name_of(path)));
    paths.sort();
    Ok(paths)
}

/// The folder that matches the earliest of `names`, as in `Train`, `training_set` or `testset`.
fn named<'a>(folders: &'a [PathBuf], names: &[&str]) -> Option<&'a PathBuf> {
    let is_filler = |rest: &str| rest.is_empty() || FILLERS.contains(&rest);
    let has_name = |folder: &Path, name: &str| {
        let letters = name_of(folder).to_lowercase().replace(['_', '-', ' ', '.'], "");
        letters.strip_prefix(name).is_some_and(is_filler) || letters.strip_suffix(name).is_some_and(is_filler)
    };
    names.iter().find_map(|name| folders.iter().find(|folder| has_name(folder, name)))
}

fn folders_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|path| path.is_dir()).collect())
}

/// An archive often unpacks into a folder within one of the same name.
fn unwrapped(folder: &Path) -> Result<PathBuf> {
    match &folders_in(folder)?[..] {
        [only] if only.file_name() == folder.file_name() => Ok(only.clone()),
        _ => Ok(folder.to_owned()),
    }
}

pub struct Class {
    pub name: String,
    pub folder: PathBuf,
    pub pictures: Vec<PathBuf>,
}

/// A walk through folders, which remembers what it has skipped.
#[derive(Default)]
pub struct Search {
    /// The canonical paths of the folders that the walk is in. A symlink to one of them would be a cycle.
    ancestors: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
    classless: Vec<PathBuf>,
    unused: Vec<PathBuf>,
    empty: Vec<PathBuf>,
}

impl Search {
    /// The training folder, and the validation folder if there is one. Each holds a folder for each class.
    pub fn splits(&mut self, root: &Path) -> Result<(PathBuf, Option<PathBuf>)> {
        let children = folders_in(root)?;
        let Some(train) = named(&children, &TRAIN_NAMES) else { return Ok((root.to_owned(), None)) };
        let test = named(&children, &TEST_NAMES);
        let mut others = Vec::new();
        // If they turn out to be classes, they are searched again, and must not be counted twice.
        let mut beside = Self::default();
        for child in children.iter().filter(|child| *child != train && Some(*child) != test) {
            let pictures = beside.pictures(child)?;
            if !pictures.is_empty() {
                others.push(pictures);
            }
        }
        // `train` can be a class too, beside `car` and `ship`, and may have folders of its own.
        let train = unwrapped(train)?;
        let test = test.map(|test| unwrapped(test)).transpose()?;
        let classes = |folder: &PathBuf| folders_in(folder).map(|folders| folders.len());
        let train_holds_classes = classes(&train)? > 1;
        let test_classes = test.as_ref().map(classes).transpose()?;
        match (train_holds_classes, test_classes, others.len()) {
            (_, _, 0) | (true, Some(_), _) => self.unused.extend(others.into_iter().flatten()),
            (true, None, 1) => {
                let cause =
                    format!("this may be a class, or hold the classes to train on; give it as {DATA}, or rename it");
                return Err(Error::file(train, cause));
            }
            _ => return Ok((root.to_owned(), None)),
        }
        self.unreadable.extend(beside.unreadable);
        self.classless.extend(entries(root)?.into_iter().filter(|path| has_picture_name(path)));
        Ok((train, test))
    }

    /// The folders in `root` that hold images, in order of name.
    pub fn classes(&mut self, root: &Path) -> Result<Vec<Class>> {
        let mut classes = Vec::new();
        self.enter(root)?;
        for path in entries(root)? {
            if !path.is_dir() {
                if has_picture_name(&path) {
                    self.classless.push(path);
                }
                continue;
            }
            match self.pictures(&path)? {
                pictures if pictures.is_empty() => self.empty.push(path),
                pictures => classes.push(Class { name: name_of(&path), folder: path, pictures }),
            }
        }
        self.ancestors.pop();
        Ok(classes)
    }

    /// The images at any depth under `folder`.
    pub fn pictures(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut pictures = Vec::new();
        self.enter(folder)?;
        for path in entries(folder)? {
            if path.is_dir() {
                pictures.extend(self.pictures(&path)?);
            } else if has_picture_name(&path) {
                pictures.push(path);
            } else if UNSUPPORTED_EXTENSIONS.contains(&&*extension(&path)) {
                self.unreadable.push(path);
            }
        }
        self.ancestors.pop();
        Ok(pictures)
    }

    fn enter(&mut self, folder: &Path) -> Result<()> {
        let real = folder.canonicalize().map_err(|error| Error::file(folder, error))?;
        if self.ancestors.contains(&real) {
            return Err(Error::file(folder, "this links to a folder that holds it; remove the link"));
        }
        self.ancestors.push(real);
        Ok(())
    }

    pub fn report(&self) -> DataReport {
        let mut report = DataReport::default();
        for (paths, kind) in [
            (&self.unreadable, "images that are not JPEG, PNG or WebP"),
            (&self.classless, "images that are in no class's folder"),
            (&self.unused, "images in neither the training nor the validation folder"),
        ] {
            if let Some(first) = paths.first() {
                report.skip(paths.len(), format!("{kind}, such as {}", first.display()));
            }
        }
        let empty: Vec<String> = self.empty.iter().map(|folder| folder.display().to_string()).collect();
        report.list("folders with no JPEG, PNG or WebP images", &empty);
        report
    }
}
