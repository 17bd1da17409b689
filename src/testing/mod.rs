//! Tests that span modules, and their support. None of it is in the product.

pub mod hardening;
#[cfg(test)]
mod jobs;
#[cfg(test)]
mod operator_table;
#[cfg(test)]
pub mod oracle;
