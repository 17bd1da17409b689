//! The options of custom operators: a FlexBuffers map, of which only the numbers are read.
//!
//! Every access is checked, as the bytes come from an untrusted file.

use crate::support::error::{Result, invalid};

/// Entries past this many are not looked at.
const MOST_ENTRIES: u64 = 1024;

/// The type numbers of the format.
const INT: u8 = 1;
const UINT: u8 = 2;
const FLOAT: u8 = 3;
const MAP: u8 = 9;
const BOOL: u8 = 26;

/// The integers, floats and booleans of a map, each with the bytes from its key onwards.
pub struct NumberMap<'a>(Vec<(&'a [u8], f64)>);

impl<'a> NumberMap<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        entries(bytes).map(Self).ok_or_else(|| invalid!("its options are not a FlexBuffers map"))
    }

    pub fn get(&self, key: &str) -> Option<f64> {
        let is_key = |text: &[u8]| matches!(text.strip_prefix(key.as_bytes()), Some([0, ..]));
        self.0.iter().find(|(text, _)| is_key(text)).map(|&(_, number)| number)
    }
}

fn entries(bytes: &[u8]) -> Option<Vec<(&[u8], f64)>> {
    let word = |at: usize, width: usize| {
        if !(1..=8).contains(&width) {
            return None;
        }
        let word = bytes.get(at..at.checked_add(width)?)?;
        Some(word.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
    };
    // Offsets point backwards.
    let follow = |at: usize, width: usize| at.checked_sub(word(at, width)? as usize);
    let (body, &[root_type, root_width]) = bytes.split_last_chunk()?;
    let values = follow(body.len().checked_sub(root_width.into())?, root_width.into())?;
    let width = (root_type >> 2 == MAP).then_some(1 << (root_type & 3))?;
    // Before the values come their keys, the width of a key's offset, and their count.
    let header = values.checked_sub(3 * width)?;
    let keys = follow(header, width)?;
    let key_width = word(header + width, width)? as usize;
    let count = word(header + 2 * width, width)?;
    let types = bytes.get(values..)?.get((count as usize).checked_mul(width)?..)?;
    let mut entries = Vec::new();
    for index in 0..count.min(MOST_ENTRIES) as usize {
        let key = follow(keys.checked_add(index.checked_mul(key_width)?)?, key_width)?;
        let bits = word(values + index * width, width)?;
        let spare = 64 - 8 * width;
        let number = match (types.get(index)? >> 2, width) {
            (INT, _) => ((bits << spare) as i64 >> spare) as f64,
            (UINT | BOOL, _) => bits as f64,
            (FLOAT, 4) => f32::from_bits(bits as u32).into(),
            (FLOAT, 8) => f64::from_bits(bits),
            _ => continue,
        };
        entries.push((&bytes[key..], number));
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `{"a": -2, "ab": true}`
    const SAMPLE: &[u8] = b"a\0ab\0\x02\x06\x05\x02\x01\x02\xfe\x01\x04\x68\x04\x24\x01";

    #[test]
    fn numbers_are_found_by_their_whole_key() {
        let map = NumberMap::read(SAMPLE).unwrap();
        assert_eq!(["a", "ab", "b"].map(|key| map.get(key)), [Some(-2.0), Some(1.0), None]);
    }

    #[test]
    fn damage_gives_an_error_or_a_map() {
        let damaged = (0..SAMPLE.len()).flat_map(|at| {
            (0..=255).map(move |byte| [&SAMPLE[..at], &[byte], &SAMPLE[at + 1..]].concat())
        });
        assert!(damaged.filter(|bytes| NumberMap::read(bytes).is_err()).count() > 1000);
    }
}
