//! The zip archive that may follow the flatbuffer. Its offsets count from the start of the file,
//! so it is rewritten whenever it moves.

use std::io::{Cursor, Seek, SeekFrom};

use bytes::Bytes;
use zip::{ZipArchive, ZipWriter};

use crate::support::error::{Result, invalid};

const END_OF_DIRECTORY: &[u8] = b"PK\x05\x06";

/// The archive in `file` past `model_end`, as one that stands alone.
pub fn detach(file: &[u8], model_end: usize) -> Result<Option<Bytes>> {
    let tail = &file[model_end.max(file.len().saturating_sub(1 << 17))..];
    let present = tail.windows(4).any(|window| window == END_OF_DIRECTORY);
    present.then(|| append(file, Vec::new()).map(Bytes::from)).transpose()
}

/// `file` with the members of `archive` after it.
pub fn append(archive: &[u8], file: Vec<u8>) -> Result<Vec<u8>> {
    let most = file.len() + 2 * archive.len();
    let copy = || -> zip::result::ZipResult<Vec<u8>> {
        let mut source = ZipArchive::new(Cursor::new(archive))?;
        let mut end = Cursor::new(file);
        end.seek(SeekFrom::End(0))?;
        let mut writer = ZipWriter::new(end);
        for index in 0..source.len() {
            writer.raw_copy_file(source.by_index_raw(index)?)?;
            // Members that overlap would let a small archive grow without limit.
            if writer.get_ref().is_some_and(|written| written.get_ref().len() > most) {
                return Err(zip::result::ZipError::InvalidArchive("its members overlap".into()));
            }
        }
        Ok(writer.finish()?.into_inner())
    };
    copy().map_err(|error| invalid!("the archive of labels after the model is damaged: {error}"))
}
