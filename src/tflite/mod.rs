//! Between files and the IR. Only this module turns file indices into ids and back.

mod attachments;
mod bundle;
mod export;
mod import;
mod metadata;

pub use bundle::{ALIGNMENT as SECTION_ALIGNMENT, Bundle};
pub use export::export;
pub use import::import;
