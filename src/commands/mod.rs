//! One function for each command, with its options and its results.

pub mod calibrate;
pub mod check;
mod distinct;
pub mod inspect;
pub mod options;
pub mod quantize;
pub mod recipe;
pub mod report;
pub mod run;
