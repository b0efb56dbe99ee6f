//! Finding pictures among whatever else a folder holds.

use std::fs;
use std::path::{Path, PathBuf};

use crate::data::names::extension;
use crate::{Error, Result};

const EXTENSIONS: [&str; 6] = ["jpg", "jpeg", "jpe", "jfif", "png", "webp"];
/// Pictures that cannot be read. Unlike other stray files, they are worth a word.
const OTHER_EXTENSIONS: [&str; 10] = ["avif", "bmp", "gif", "heic", "heif", "jxl", "pgm", "ppm", "tif", "tiff"];
/// What archivers and file servers leave, besides names that begin with a dot.
const LITTER: [&str; 3] = ["__MACOSX", "@eaDir", "$RECYCLE.BIN"];

const TRAIN_NAMES: [&str; 2] = ["train", "training"];
/// An earlier one is preferred, which leaves `test` unseen if there is a `val`.
const TEST_NAMES: [&str; 5] = ["val", "valid", "validation", "test", "testing"];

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
    paths.retain(|path| !name_of(path).starts_with('.') && !LITTER.contains(&&*name_of(path)));
    paths.sort();
    Ok(paths)
}

/// The folder of the classes to train on, and that of the classes to hold out.
pub fn splits(root: &Path) -> Result<(PathBuf, Option<PathBuf>)> {
    let children = entries(root)?;
    let named = |name: &&str| children.iter().find(|path| name_of(path).eq_ignore_ascii_case(name) && path.is_dir());
    // `train` can be a class too, beside `car` and `ship`.
    let holds_folders = |folder: &&PathBuf| entries(folder).is_ok_and(|paths| paths.iter().any(|path| path.is_dir()));
    let test = TEST_NAMES.iter().find_map(named);
    match (TRAIN_NAMES.iter().find_map(named), test) {
        (Some(train), _) if test.is_some() || holds_folders(&train) => Ok((train.clone(), test.cloned())),
        _ => Ok((root.to_owned(), None)),
    }
}

pub struct Class {
    pub name: String,
    pub folder: PathBuf,
    pub pictures: Vec<PathBuf>,
}

/// A walk through folders, which remembers what it has passed over.
#[derive(Default)]
pub struct Search {
    /// The real paths of the folders that the walk is in. A link to one of them would never end.
    within: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
    classless: Vec<PathBuf>,
    empty: Vec<PathBuf>,
}

impl Search {
    /// The folders in `root` that hold pictures, in order of name.
    pub fn classes(&mut self, root: &Path) -> Result<Vec<Class>> {
        let mut classes = Vec::new();
        self.enter(root)?;
        for path in entries(root)? {
            if !path.is_dir() {
                self.classless.extend(has_picture_name(&path).then_some(path));
                continue;
            }
            match self.pictures(&path)? {
                pictures if pictures.is_empty() => self.empty.push(path),
                pictures => classes.push(Class { name: name_of(&path), folder: path, pictures }),
            }
        }
        self.within.pop();
        Ok(classes)
    }

    /// The pictures at any depth under `folder`.
    pub fn pictures(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut pictures = Vec::new();
        self.enter(folder)?;
        for path in entries(folder)? {
            if path.is_dir() {
                pictures.extend(self.pictures(&path)?);
            } else if has_picture_name(&path) {
                pictures.push(path);
            } else if OTHER_EXTENSIONS.contains(&&*extension(&path)) {
                self.unreadable.push(path);
            }
        }
        self.within.pop();
        Ok(pictures)
    }

    fn enter(&mut self, folder: &Path) -> Result<()> {
        let real = folder.canonicalize().map_err(|error| Error::file(folder, error))?;
        if self.within.contains(&real) {
            return Err(Error::file(folder, "this links to a folder that holds it; remove the link"));
        }
        self.within.push(real);
        Ok(())
    }

    pub fn notes(&self) -> Vec<String> {
        let kinds = [
            (&self.unreadable, "pictures that are not JPEG, PNG or WebP"),
            (&self.classless, "pictures that are in no class's folder"),
            (&self.empty, "folders with no JPEG, PNG or WebP pictures"),
        ];
        let note = |(paths, kind): (&Vec<PathBuf>, _)| {
            Some(format!("passed over {kind}: {}, such as {}", paths.len(), paths.first()?.display()))
        };
        kinds.into_iter().filter_map(note).collect()
    }
}
