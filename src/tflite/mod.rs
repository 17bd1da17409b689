//! Between files and the IR. Only this module turns file indices into ids and back.

mod attachments;
mod bundle;
mod export;
mod file;
mod import;
mod metadata;

pub use bundle::{ALIGNMENT as SECTION_ALIGNMENT, Bundle};
pub use export::export;
pub use file::ModelFile;
pub use import::import;
