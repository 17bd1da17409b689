//! From a path to the files and arrays under it, in an order that does not depend on the system.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rayon::prelude::*;

use super::item::{File, Format};
use super::{InputKey, Item, npy};
use crate::model::tensor::map_file;
use crate::support::error::{Context, Result, ensure, invalid};
use crate::support::limits;

/// One file or tensor. Only an `.npz` file has more than one item.
pub struct Listing {
    pub key: InputKey,
    /// The subfolder that holds the file, directly under the given path: a class, or an input.
    pub folder: Option<String>,
    pub items: Vec<Item>,
}

pub fn list(key: &InputKey, path: &Path, notices: &mut Vec<String>) -> Result<Vec<Listing>> {
    if !path.is_dir() {
        return Ok(vec![Listing { key: key.clone(), folder: None, items: named_file(path)? }]);
    }
    let (format, files) = samples_in(path, notices)?;
    let listing = |file: &PathBuf| {
        let folder = match Vec::from_iter(file.strip_prefix(path).unwrap_or(file))[..] {
            [folder, _, ..] => Some(folder.to_string_lossy().into_owned()),
            _ => None,
        };
        Ok(Listing { key: key.clone(), folder, items: items(file, format, None)? })
    };
    files.par_iter().map(listing).collect::<Vec<_>>().into_iter().collect()
}

/// The files that `path` stands for.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() { Ok(samples_in(path, &mut Vec::new())?.1) } else { Ok(vec![path.to_owned()]) }
}

/// The items of a file that the user named.
pub fn named_file(path: &Path) -> Result<Vec<Item>> {
    let bytes = map_file(path)?;
    let shown = path.display();
    ensure!(!bytes.is_empty(), "{shown}: the file is empty");
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "{shown}: it is a Git LFS pointer; fetch the data with `git lfs pull`"
    );
    let format = Format::by_extension(path).or_else(|| Format::by_contents(&bytes));
    let format = format.ok_or_else(|| invalid!("{shown}: not {} data", Format::KNOWN))?;
    items(path, format, Some(bytes))
}

fn items(path: &Path, format: Format, held: Option<Bytes>) -> Result<Vec<Item>> {
    let file = File { path: path.into(), format, held, member: None };
    if format == Format::NumPy
        && let bytes = file.bytes()?
        && bytes.starts_with(b"PK")
    {
        let members = npy::members(&bytes).at(|| path.display())?.into_iter();
        return Ok(members.map(|m| Item::File(File { member: Some(m), ..file.clone() })).collect());
    }
    Ok(vec![Item::File(file)])
}

/// The files of the commonest format, so that a `labels.csv` among photos is not a sample.
fn samples_in(folder: &Path, notices: &mut Vec<String>) -> Result<(Format, Vec<PathBuf>)> {
    let mut by_format = BTreeMap::<_, Vec<_>>::new();
    for file in walk(folder)? {
        by_format.entry(Format::by_extension(&file)).or_default().push(file);
    }
    let counts = by_format.iter().filter_map(|(format, files)| Some((files.len(), (*format)?)));
    let (_, format) = counts.max().ok_or_else(|| {
        invalid!("{}: the folder has no {} files", folder.display(), Format::KNOWN)
    })?;
    let files = by_format.remove(&Some(format)).unwrap_or_default();
    let mut others = by_format.values().flatten();
    if let Some(first) = others.next() {
        notices.push(match others.count() {
            0 => format!("skipped {}, which is unlike the other files", first.display()),
            more => format!("skipped {} and {more} more unlike the other files", first.display()),
        });
    }
    Ok((format, files))
}

/// Every file under `root` that is not hidden. Links are followed, but to each folder only once.
fn walk(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut folders = vec![root.to_owned()];
    let mut seen = HashSet::new();
    while let Some(folder) = folders.pop() {
        let place = || folder.display();
        if !seen.insert(folder.canonicalize().at(place)?) {
            continue;
        }
        let mut inner = Vec::new();
        for entry in fs::read_dir(&folder).at(place)? {
            let entry = entry.at(place)?;
            let name = entry.file_name();
            let path = entry.path();
            if name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX" {
                continue;
            }
            match fs::metadata(&path) {
                Ok(found) if found.is_dir() => inner.push(path),
                // Opening a pipe could wait for ever.
                Ok(found) if !found.is_file() => {}
                _ => files.push(path),
            }
            ensure!(
                files.len() <= limits::FOLDER_FILES,
                "{}: the folder is past the limit of {} files",
                root.display(),
                limits::FOLDER_FILES
            );
        }
        inner.sort();
        folders.extend(inner.into_iter().rev());
    }
    files.sort_by_cached_key(|path| (natural_key(path), path.clone()));
    Ok(files)
}

/// Sorts by name, with runs of digits by their value: `2.png` comes before `10.png`.
fn natural_key(path: &Path) -> Vec<u8> {
    let mut key = Vec::new();
    for step in path {
        for run in step.as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit())
        {
            if run[0].is_ascii_digit() {
                let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
                key.extend([b'0', digits.len() as u8]);
                key.extend(digits);
            } else {
                key.extend(run);
            }
        }
        key.push(0);
    }
    key
}
