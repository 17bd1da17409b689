//! Columns of text for the terminal. Cells may come from a user's file, and stay text.

use std::fmt::{self, Display};

use crate::support::error::Printable;

const LONGEST_NAME: usize = 48;

/// Columns with no content are left out.
pub struct Table {
    right_aligned: Vec<bool>,
    /// The headings come first.
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` makes its column right-aligned.
    pub fn new<const N: usize>(headings: [&str; N]) -> Self {
        Self {
            right_aligned: headings.map(|heading| heading.starts_with('>')).into(),
            rows: vec![headings.map(|heading| heading.trim_start_matches('>').to_owned()).into()],
        }
    }

    pub fn row<const N: usize>(&mut self, cells: [String; N]) {
        debug_assert_eq!(N, self.right_aligned.len());
        self.rows.push(cells.map(|cell| Printable(&cell).to_string()).into());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            let widest = self.rows[1..].iter().map(|row| row[column].chars().count()).max();
            let widest = widest.filter(|&widest| widest > 0)?;
            // Formatting panics on a wider field.
            Some((column, widest.max(self.rows[0][column].len()).min(u16::MAX.into())))
        };
        let columns: Vec<_> = (0..self.right_aligned.len()).filter_map(width).collect();
        for row in &self.rows {
            let cell = |&(column, width): &(usize, usize)| match self.right_aligned[column] {
                true => format!("{:>width$}", row[column]),
                false => format!("{:width$}", row[column]),
            };
            writeln!(f, "{}", columns.iter().map(cell).collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// The part of a tensor's name that tells a reader which layer it is.
///
/// Converters join the names of fused operators with `;`, of which the first says enough. PyTorch's
/// writes each module on the path as `package.Class_attribute`.
pub fn concise(name: &str) -> String {
    let attribute = |step| {
        let (_, class) = str::rsplit_once(step, '.')?;
        let attribute = class.split_once('_').map_or(class, |(_, attribute)| attribute);
        class.starts_with(char::is_uppercase).then_some(attribute)
    };
    let first = name.split(';').find(|part| !part.is_empty()).unwrap_or(name);
    first.split('/').map(|step| attribute(step).unwrap_or(step)).collect::<Vec<_>>().join("/")
}

/// A [`concise`] name, cut to fit a column. Names differ at their ends.
pub fn shortened(name: &str) -> String {
    let name = concise(name);
    match name.char_indices().nth_back(LONGEST_NAME - 4) {
        Some((start, _)) if name.chars().count() > LONGEST_NAME => format!("...{}", &name[start..]),
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_cells_stay_text() {
        let mut table = Table::new(["Name", "Unused", ">Size"]);
        table.row(["a\x1b".into(), String::new(), "7".into()]);
        assert_eq!(table.to_string(), "Name     Size\na\\u{1b}     7\n");
    }

    #[test]
    fn names_lose_what_does_not_tell_layers_apart() {
        let torch = "timm.Net/torch.nn.Sequential_blocks/torch.nn.Conv2d_conv_dw;other;";
        assert_eq!(concise(torch), "Net/blocks/conv_dw");
        assert_eq!(concise("encoder.0/tfl.add_1"), "encoder.0/tfl.add_1");
        assert_eq!(shortened(&"é".repeat(60)).chars().count(), LONGEST_NAME);
    }
}
