//! Sizes as people write them, in decimal units.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::support::error::{Error, Result, invalid};

/// A number of bytes. It parses from `2500000`, `2.5MB` or `512 KiB`, and displays as `2.50 MB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Written")]
pub struct ByteSize(pub u64);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number of bytes, or a size such as 2.5MB")]
enum Written {
    Number(f64),
    Text(String),
}

impl TryFrom<Written> for ByteSize {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        match written {
            Written::Number(number) => number.to_string().parse(),
            Written::Text(text) => text.parse(),
        }
    }
}

impl From<usize> for ByteSize {
    fn from(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unreadable = || invalid!("`{text}` is not a size such as 800kB, 2.5MB or 64KiB");
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = match unit.trim().to_ascii_lowercase().trim_end_matches('b') {
            "" => 1_u32,
            "k" => 1_000,
            "m" => 1_000_000,
            "g" => 1_000_000_000,
            "ki" => 1 << 10,
            "mi" => 1 << 20,
            "gi" => 1 << 30,
            _ => return Err(unreadable()),
        };
        let number = number.trim().parse::<f64>().ok().filter(|&number| number >= 0.0);
        Ok(Self((number.ok_or_else(unreadable)? * f64::from(unit)).round() as u64))
    }
}

impl Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}B", three_digits(self.0)))
    }
}

/// A count to three digits, then a space and its metric prefix: `17 `, `2.50 M`.
pub(crate) fn three_digits(count: u64) -> String {
    if count < 1000 {
        return format!("{count} ");
    }
    let mut number = count as f64;
    let mut prefix = ' ';
    for larger in "kMGTPE".chars() {
        if number >= 999.5 {
            number /= 1000.0;
            prefix = larger;
        }
    }
    let decimals = usize::from(number < 9.995) + usize::from(number < 99.95);
    format!("{number:.decimals$} {prefix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse() {
        for (text, bytes) in [("17", 17), ("2.5MB", 2_500_000), ("8 k", 8000), ("2KiB", 2048)] {
            assert_eq!(text.parse::<ByteSize>().unwrap(), ByteSize(bytes));
        }
        for text in ["", "MB", "-1", "nan", "3 parsecs", "2,5MB"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn json_holds_numbers_or_text() {
        for json in ["2500000", "2.5e6", r#""2.5MB""#] {
            let size: ByteSize = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::to_string(&size).unwrap(), "2500000");
        }
        assert!(serde_json::from_str::<ByteSize>("-1").is_err());
    }

    #[test]
    fn sizes_show_three_digits() {
        let cases = [(999, "999 B"), (1000, "1.00 kB"), (45_678, "45.7 kB"), (999_700, "1.00 MB")];
        for (bytes, text) in cases {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
