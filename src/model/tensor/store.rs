//! Memory for weights, which may be larger than the machine's.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

use super::pool::Buffer;
use crate::support::error::{Context, Result, ensure};
use crate::support::limits;

/// The size from which the pages of a file are worth giving back.
const LARGE_FILE: usize = 32 << 20;
static LARGE_MAPS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct MappedFile(Arc<Mmap>);

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// `bytes`, or a copy if they lie in a large mapped file, whose pages then leave the process. A
/// stream through a file of any size so stays small.
pub fn streamed(bytes: Bytes) -> Bytes {
    let maps = LARGE_MAPS.lock().unwrap_or_else(PoisonError::into_inner);
    let map = maps
        .iter()
        .filter_map(Weak::upgrade)
        .find(|map| map.as_ptr_range().contains(&bytes.as_ptr()));
    drop(maps);
    let Some(map) = map else { return bytes };
    let copy = Bytes::from_owner(Buffer::copy_of(&bytes)).slice(..bytes.len());
    #[cfg(unix)]
    {
        // The system maps whole stretches around a page that is read, so give those back too.
        const STRETCH: usize = 2 << 20;
        let offset = bytes.as_ptr().addr() - map.as_ptr().addr();
        let start = offset.saturating_sub(STRETCH);
        let len = (offset + bytes.len() + STRETCH).min(map.len()) - start;
        // SAFETY: the map is a read-only view of a file, so dropped pages come back unchanged.
        unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) }.ok();
    }
    copy
}

/// The contents of a file: mapped if it is a regular one, read if it is a pipe.
pub fn map_file(path: &Path) -> Result<Bytes> {
    let open = || -> Result<Bytes> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "this is a folder, not a file");
        if !metadata.is_file() {
            let mut bytes = Vec::new();
            file.take(limits::PIPED_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= limits::PIPED_BYTES,
                "a pipe may bring at most {} GiB; save it to a file first",
                limits::PIPED_BYTES >> 30
            );
            return Ok(bytes.into());
        }
        // SAFETY: the map is read-only, and this program replaces files by renaming, never in
        // place. Like every runtime that maps models, it trusts others not to truncate the file.
        let map = Arc::new(unsafe { Mmap::map(&file)? });
        if map.len() >= LARGE_FILE {
            let mut maps = LARGE_MAPS.lock().unwrap_or_else(PoisonError::into_inner);
            maps.retain(|map| map.strong_count() > 0);
            maps.push(Arc::downgrade(&map));
        }
        Ok(Bytes::from_owner(MappedFile(map)))
    };
    open().at(|| path.display())
}

/// Keeps new weights: on the heap up to a budget, and past it in a temporary file, whose pages the
/// system can drop.
#[derive(Default)]
pub struct Store(Mutex<Usage>);

#[derive(Default)]
struct Usage {
    heap: usize,
    spill: Option<(File, u64)>,
}

impl Store {
    const HEAP_BUDGET: usize = 160 << 20;

    /// Keeps the concatenation of `pieces`, which come to `len` bytes, aligned for any type.
    pub fn keep<P: AsRef<[u8]>>(
        &self,
        len: usize,
        pieces: impl IntoIterator<Item = P>,
    ) -> Result<Bytes> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut usage = lock();
        if len < 1 << 16 || usage.heap + len <= Self::HEAP_BUDGET {
            usage.heap += len;
            drop(usage);
            let mut buffer = Buffer::zeroed(len);
            let mut at = 0;
            for piece in pieces {
                let piece = piece.as_ref();
                buffer.as_mut()[at..at + piece.len()].copy_from_slice(piece);
                at += piece.len();
            }
            assert_eq!(at, len, "the pieces must come to the length given");
            return Ok(Bytes::from_owner(buffer).slice(..len));
        }
        // Pieces may be computed on the thread pool, so the lock cannot be held meanwhile.
        let spill = usage.spill.take();
        drop(usage);
        let append = || -> Result<Bytes> {
            let (mut file, start) =
                spill.map_or_else(|| tempfile::tempfile().map(|file| (file, 0)), Ok)?;
            let mut written = 0;
            for piece in pieces {
                file.write_all(piece.as_ref())?;
                written += piece.as_ref().len();
            }
            assert_eq!(written, len, "the pieces must come to the length given");
            let padded = len.next_multiple_of(64);
            file.write_all(&[0; 64][..padded - len])?;
            // SAFETY: these bytes were just written, and the file has no name and only ever grows.
            let map = unsafe { MmapOptions::new().offset(start).len(len).map(&file)? };
            lock().spill = Some((file, start + padded as u64));
            Ok(Bytes::from_owner(map))
        };
        append().at(|| format!("a temporary file in {}", std::env::temp_dir().display()))
    }
}

#[test]
#[should_panic(expected = "must come to the length")]
fn bytes_that_were_never_written_are_not_mapped() {
    drop(Store::default().keep(Store::HEAP_BUDGET + 1, [[0; 8]]));
}
