//! The methods that win accuracy without changing any form.

mod equalize;
pub mod refit;
mod smooth;

pub use equalize::equalize;
pub use smooth::smooth;
