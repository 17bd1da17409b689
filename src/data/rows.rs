//! CSV and TSV files, as spreadsheets and loggers write them.
//!
//! A row is a sample, or one time step of a sample. Nothing is skipped but empty rows, headings
//! above the numbers, and surplus columns whose headings say that they are not inputs.

use std::borrow::Cow;
use std::io::Write;

use super::array::{Array, Spool};
use super::{Slot, classes};
use crate::model::schema::TensorType;
use crate::model::tensor::element_count;
use crate::support::error::{Result, ensure, invalid};

/// Enough lines to get past any title.
const LINES_SNIFFED: usize = 64;
const COUNTERS: [&str; 8] = ["", "id", "index", "t", "time", "timestamp", "date", "datetime"];

pub fn read(file: &[u8], slot: &Slot) -> Result<Array> {
    let text = decoded(file);
    let mut rows = Rows::new(&text);
    let headings = rows.skip_headings()?;
    let columns = Columns::choose(&headings, rows.width, slot)?;
    let mut spool = Spool::default();
    let mut classes = Vec::new();
    let mut count = 0;
    loop {
        let found = rows.cells().count();
        ensure!(
            found == rows.width,
            "line {} has {found} columns, where other lines have {}",
            rows.line(),
            rows.width
        );
        for (column, cell) in rows.cells().enumerate() {
            if Some(column) == columns.label {
                classes.extend((count % columns.steps == 0).then(|| cell.to_owned()));
            } else if columns.is_input[column] {
                let value = number(cell).filter(|value| value.is_finite()).ok_or_else(|| {
                    let line = rows.line();
                    let column = column + 1;
                    invalid!("line {line} has `{cell:.40}` in column {column}; expected a number")
                })?;
                spool.write_all(&value.to_ne_bytes())?;
            }
        }
        count += 1;
        if !rows.advance()? {
            break;
        }
    }
    let steps = columns.steps;
    let samples = count / columns.steps;
    ensure!(samples > 0, "it has {count} rows, but {slot}, which needs {steps}");
    let shape = [&[samples], &slot.shape[..]].concat();
    let mut array = Array::lazy(TensorType::FLOAT64, &shape, || spool.into_bytes());
    let ignored = (0..rows.width).filter(|&at| !columns.is_input[at] && Some(at) != columns.label);
    let ignored = ignored.map(|at| format!("column {} is not an input", at + 1));
    let windowed = (steps > 1).then(|| format!("each sample is {steps} consecutive rows"));
    let remarks: Vec<_> = ignored.chain(windowed).collect();
    array.notice = (!remarks.is_empty()).then(|| remarks.join("; "));
    classes.truncate(samples);
    array.classes = classes::class_names(classes);
    Ok(array)
}

/// Spreadsheets save UTF-8 or UTF-16, marked at the start. Other encodings only affect headings.
fn decoded(file: &[u8]) -> Cow<'_, str> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into()
    };
    match file {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest),
    }
}

fn number(cell: &str) -> Option<f64> {
    cell.parse().or_else(|_| cell.replacen(',', ".", 1).parse()).ok()
}

/// A cursor over the rows that are not empty.
struct Rows<'a> {
    text: &'a str,
    delimiter: u8,
    reader: csv::Reader<&'a [u8]>,
    record: csv::StringRecord,
    /// The commonest number of cells in a row.
    width: usize,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str) -> Self {
        // Titles may hold any punctuation, so a line further down decides. A comma comes after the
        // others, as beside them it is a decimal mark.
        let lines = text.split(['\n', '\r']).filter(|line| !line.starts_with('#'));
        let lines = lines.filter(|line| line.contains(|c: char| c.is_ascii_digit()));
        let line = lines.take(LINES_SNIFFED).last().unwrap_or_default().trim();
        let delimiter = b"\t;, ".iter().find(|&&mark| line.contains(char::from(mark)));
        let open = |width| {
            let delimiter = delimiter.copied().unwrap_or(b',');
            let reader = csv::ReaderBuilder::new()
                .delimiter(delimiter)
                .has_headers(false)
                .flexible(true)
                .comment(Some(b'#'))
                .from_reader(text.as_bytes());
            Self { text, delimiter, reader, record: csv::StringRecord::new(), width }
        };
        let mut rows = open(0);
        let mut widths = Vec::new();
        while widths.len() < LINES_SNIFFED && rows.advance().unwrap_or(false) {
            widths.push(rows.cells().count());
        }
        let frequency = |width: &&usize| widths.iter().filter(|other| other == width).count();
        open(widths.iter().max_by_key(frequency).copied().unwrap_or(0))
    }

    fn advance(&mut self) -> Result<bool> {
        while self.reader.read_record(&mut self.record).map_err(|error| invalid!("{error}"))? {
            if self.cells().next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The cells, without those that only come of padding or a closing delimiter.
    fn cells(&self) -> impl Iterator<Item = &str> {
        let padding = self.record.iter().rev().take_while(|cell| cell.trim().is_empty()).count();
        let cells = self.record.iter().take(self.record.len() - padding).map(str::trim);
        cells.filter(|cell| self.delimiter != b' ' || !cell.is_empty())
    }

    fn line(&self) -> usize {
        let read = &self.text.as_bytes()[..self.reader.position().byte() as usize];
        1 + read.trim_ascii_end().iter().filter(|&&byte| byte == b'\n').count()
    }

    /// Moves to the first row of numbers, and returns the first full row of headings above it.
    fn skip_headings(&mut self) -> Result<Vec<String>> {
        let mut headings = Vec::new();
        loop {
            ensure!(self.advance()?, "it has no rows of numbers");
            let cells: Vec<_> = self.cells().collect();
            let numbers: Vec<_> = cells.iter().filter_map(|cell| number(cell)).collect();
            let is_full = cells.len() == self.width;
            let is_title = !is_full && numbers.len() < cells.len();
            // pandas names columns 0, 1, 2 and so on unless it is told not to.
            let named = cells.iter().filter(|cell| cell.bytes().all(|byte| byte.is_ascii_digit()));
            let is_count = headings.is_empty()
                && named.count() >= numbers.len()
                && numbers.len() > 2
                && numbers.iter().zip(0..).all(|(&number, at)| number == f64::from(at));
            if !is_title && !is_count && 2 * numbers.len() >= cells.len().min(self.width) {
                return Ok(headings);
            }
            if is_full && headings.is_empty() {
                headings = cells.iter().map(|cell| cell.to_lowercase()).collect();
            }
        }
    }
}

/// What each column is for.
struct Columns {
    is_input: Vec<bool>,
    label: Option<usize>,
    /// The rows in one sample.
    steps: usize,
}

impl Columns {
    fn choose(headings: &[String], width: usize, slot: &Slot) -> Result<Self> {
        let len = element_count(&slot.shape);
        let features = slot.shape.iter().rev().find(|&&axis| axis > 1).copied();
        let steps = |inputs: usize| {
            let fits =
                inputs == len || Some(inputs) == features || (inputs == 1 && features == Some(len));
            (fits && len > 0).then(|| len / inputs)
        };
        let is_counter = |at: usize| {
            let word =
                |heading: &String| heading.split([' ', '_', '(', '[']).next().map(str::to_owned);
            headings.get(at).and_then(word).is_some_and(|word| COUNTERS.contains(&&*word))
        };
        // The `y` of an accelerometer is followed by its `z`.
        let is_label = |(at, heading): (usize, &String)| {
            classes::is_label_name(heading)
                && !headings.get(at + 1).is_some_and(|next| next.contains('z'))
        };
        let label = headings.iter().enumerate().rposition(is_label);
        let reading = |(counters, label): (bool, Option<usize>)| {
            let is_input = |at| Some(at) != label && !(counters && is_counter(at));
            let is_input: Vec<_> = (0..width).map(is_input).collect();
            let steps = steps(is_input.iter().filter(|&&is_input| is_input).count())?;
            Some(Self { is_input, label, steps })
        };
        let readings = [(false, None), (true, None), (false, label), (true, label)];
        readings.into_iter().find_map(reading).ok_or_else(|| {
            invalid!(
                "it has {width} columns, but {slot}; head any others `label`, `time` or `id`, and \
                 separate numbers that have decimal commas with semicolons"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(text: impl AsRef<[u8]>, shape: &[usize]) -> Result<Array> {
        read(text.as_ref(), &Slot { shape: shape.into(), ..Slot::default() })
    }

    #[test]
    fn every_dialect_gives_the_same_numbers() {
        let clean = "1.5,2,-3\n4,5e-1,6\n";
        let wide = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let dialects = [
            clean,
            "\u{feff}1.5,2,-3\r\n\r\n,,\r\n4, 5e-1 ,6,\r\n",
            "x,y,z\n1.5,2,-3\n4,0.5,6",
            "Run 7, left wrist;2024\n\nx;y;z\ng;g;g\n1,5;2;-3\n4;0,5;6\n",
            "sep=;\n1,5;2;-3\n4;0,5;6\n",
            "x\ty\tz\r1,5\t2\t-3\r4\t0,5\t6\r",
            "\"1,5\",\"2\",\"-3\"\n\"4\",\"0,5\",\"6\"\n",
            "# x y z\n 1.5   2  -3\n   4 0.5   6\n",
            ",0,1,2\n0,1.5,2,-3\n1,4,0.5,6\n",
            "Time (s),x,y,z,label\n0:01,1.5,2,-3,walk\n0:02,4,0.5,6,run\n",
        ];
        for text in dialects.map(Vec::from).into_iter().chain([wide]) {
            let shown = String::from_utf8_lossy(&text);
            let found = table(&text, &[1, 3]);
            let values = found.and_then(|array| array.whole()).expect(&shown);
            assert_eq!(values.cast::<f64>(), [1.5, 2.0, -3.0, 4.0, 0.5, 6.0], "{shown}");
        }
    }

    #[test]
    fn rows_can_be_time_steps_with_labels() {
        let array =
            table("a,b,class\n1,2,up\n3,4,up\n5,6,down\n7,8,down\n9,9,up", &[1, 2, 2]).unwrap();
        assert_eq!(array.shape[..], [2, 1, 2, 2]);
        assert_eq!(array.classes, ["up", "down"]);
    }

    #[test]
    fn faults_are_named() {
        let cases = [
            ("1,2,3\r\n\r\n4,x,6\r\n", "line 3 has `x` in column 2"),
            ("1,oops,3\n4,5,6\n", "line 1 has `oops`"),
            ("1,2,3\n4,,6\n", "line 2 has `` in column 2"),
            ("1,2,3\n4,NaN,6\n", "line 2 has `NaN`"),
            ("1,2,3\n4,5\n7,8,9\n", "line 2 has 2 columns"),
            ("1,2,3,4\n", "it has 4 columns"),
            ("x,y,z\n", "no rows of numbers"),
        ];
        for (text, expected) in cases {
            let message = table(text, &[1, 3]).err().expect(text).to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
