//! Writing results. A path holds either what it held before or the whole result, never a part.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::Builder;

use crate::support::error::{Context, Result, ensure, invalid};

/// Links followed before giving up, as the kernel does.
const MOST_LINKS: usize = 40;

/// Creates or replaces the file at `path` with what `write` writes.
///
/// A symbolic link is followed, and a file that is replaced keeps its permissions. Devices and
/// pipes, such as `/dev/stdout`, are written in place.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    match replaceable_file(path) {
        Some(file) => replace(&file, write),
        None => File::options().append(true).open(path).and_then(|mut stream| write(&mut stream)),
    }
    .at(|| format!("cannot write {}", path.display()))
}

/// Refuses an output path that names one of the `inputs` or cannot be written, so that a long job
/// fails before it starts.
pub fn check_output_path<P: AsRef<Path>>(
    output: impl AsRef<Path>,
    inputs: impl IntoIterator<Item = P>,
) -> Result<()> {
    let output = output.as_ref();
    let shown = output.display();
    let names_folder = output.is_dir() || output.to_string_lossy().ends_with('/');
    ensure!(!names_folder && output.file_name().is_some(), "the output `{shown}` must name a file");
    let Some(file) = replaceable_file(output) else { return Ok(()) };
    if let Some(input) = inputs.into_iter().find(|input| same_file(&file, input.as_ref())) {
        let input = input.as_ref().display();
        return Err(invalid!("the output {shown} would overwrite {input}; choose another path"));
    }
    let folder = folder_of(&file);
    ensure!(folder.is_dir(), "cannot write {shown}: there is no folder {}", folder.display());
    tempfile::tempfile_in(folder).map(drop).at(|| format!("cannot write {shown}"))
}

/// The regular file, existing or not, that `path` leads to; none for a device or an open stream.
fn replaceable_file(path: &Path) -> Option<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        if path.starts_with("/proc") || path.starts_with("/dev/fd") {
            return None;
        }
        match fs::read_link(&path) {
            Ok(target) => path = folder_of(&path).join(target),
            Err(_) if fs::metadata(&path).is_ok_and(|found| !found.is_file()) => return None,
            Err(_) => return Some(path),
        }
    }
    None
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn same_file(a: &Path, b: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        fs::metadata(path).map(|found| (found.dev(), found.ino())).ok()
    };
    #[cfg(not(unix))]
    let identity = |path: &Path| fs::canonicalize(path).ok();
    // A file that does not exist yet has no identity but its place.
    let place = |path: &Path| {
        let file = replaceable_file(path)?;
        Some(folder_of(&file).canonicalize().ok()?.join(file.file_name()?))
    };
    place(a).is_some_and(|a| Some(a) == place(b))
        || identity(a).is_some_and(|a| Some(a) == identity(b))
}

fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let fill = |file: &mut File| {
        if let Ok(old) = fs::metadata(path) {
            // Some file systems have no permissions to set.
            file.set_permissions(old.permissions()).ok();
        }
        write(file)
    };
    let folder = folder_of(path);
    let builder = Builder::new();
    #[cfg(target_os = "linux")]
    if let Some(mut file) = unnamed::create(folder) {
        fill(&mut file)?;
        return Ok(builder.make_in(folder, |name| unnamed::link(&file, name))?.persist(path)?);
    }
    let mut file = builder.make_in(folder, |name| File::create_new(name))?;
    fill(file.as_file_mut())?;
    file.persist(path)?;
    Ok(())
}

/// Files that get a name only once they are complete, so that even a kill leaves nothing behind.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, Path, io};

    const DESCRIPTORS: &str = "/proc/self/fd";

    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?;
        Path::new(DESCRIPTORS).is_dir().then(|| file.into())
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        let descriptor = format!("{DESCRIPTORS}/{}", file.as_raw_fd());
        Ok(rustix::fs::linkat(CWD, descriptor, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_failed_write_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        let failed = write_atomically(&path, |file| {
            file.write_all(b"half")?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failed.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn links_and_permissions_survive() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        symlink("file", &link).unwrap();
        write_atomically(&link, |file| file.write_all(b"new")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn inputs_and_missing_folders_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::write(at("model"), "").unwrap();
        symlink("model", at("soft")).unwrap();
        fs::hard_link(at("model"), at("hard")).unwrap();
        for name in ["model", "soft", "hard", "missing/out", "."] {
            assert!(check_output_path(at(name), [at("model")]).is_err(), "{name}");
        }
        check_output_path(at("out"), [at("model")]).unwrap();
    }
}
