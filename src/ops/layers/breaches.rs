//! The rules of the runtimes that a layer from any tool may break.

use crate::ops::{Breach, Site};

pub fn breaches(_: &Site) -> Vec<Breach> {
    Vec::new()
}
