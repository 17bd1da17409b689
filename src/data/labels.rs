//! The class of each sample: from an array or a text file.

use std::path::Path;

use super::classes::is_label_name;
use super::convert::whole_numbers;
use super::item::Format;
use super::{Item, listing};
use crate::model::tensor::Tensor;
use crate::support::error::{Context, Result, ensure, invalid};

/// The labels in a file that the user named.
pub fn read_file(path: &Path) -> Result<Vec<usize>> {
    let mut items = listing::named_file(path)?;
    if items.len() > 1 {
        items.retain(|item| item.name().is_some_and(is_label_name));
    }
    ensure!(items.len() == 1, "{}: expected one array named `labels`", path.display());
    read(&items[0])
}

pub fn read(item: &Item) -> Result<Vec<usize>> {
    match item {
        Item::Stacked(tensor) | Item::Sample(_, tensor) => from_tensor(tensor),
        Item::File(file) if file.format == Format::NumPy => {
            from_tensor(&file.numpy(file.bytes()?).and_then(|array| array.whole()).at(|| item)?)
        }
        Item::File(file) => from_text(&String::from_utf8_lossy(&file.bytes()?)),
    }
    .at(|| item)
}

/// Class numbers, or one-hot rows.
fn from_tensor(tensor: &Tensor) -> Result<Vec<usize>> {
    let values = whole_numbers(tensor)?;
    let label = |row: &[i64]| match row {
        &[label] => usize::try_from(label).map_err(|_| invalid!("the label {label} is negative")),
        _ => {
            let is_single = row.iter().filter(|&&x| x != 0).count() == 1;
            match row.iter().position(|&x| x == 1) {
                Some(hot) if is_single => Ok(hot),
                _ => Err(invalid!("{tensor:?} is neither class numbers nor one-hot rows")),
            }
        }
    };
    let width = tensor.shape().iter().skip(1).next_back().map_or(1, |&width| width.max(1));
    values.chunks(width).map(label).collect()
}

/// One number on each line, under an optional heading.
fn from_text(text: &str) -> Result<Vec<usize>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate();
    let mut labels = Vec::new();
    for (index, line) in lines.filter(|(_, line)| !line.is_empty()) {
        match line.parse::<f64>() {
            Ok(label) if label >= 0.0 && label.fract() == 0.0 => labels.push(label as usize),
            Err(_) if index == 0 => {}
            _ => {
                return Err(invalid!(
                    "line {} is `{line:.40}`; expected each sample's class number, one to a line",
                    index + 1
                ));
            }
        }
    }
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_come_in_several_forms() {
        let one_hot = Tensor::new(&[2, 3], &[0.0_f32, 0.0, 1.0, 1.0, 0.0, 0.0]).unwrap();
        assert_eq!(from_tensor(&one_hot).unwrap(), [2, 0]);
        assert_eq!(from_tensor(&Tensor::new(&[2, 1], &[2_u8, 0]).unwrap()).unwrap(), [2, 0]);
        assert_eq!(from_text("\u{feff}label\r\n2\r\n\r\n0.0e0\r\n").unwrap(), [2, 0]);
        assert!(from_text("cat\ndog\n").is_err());
    }
}
