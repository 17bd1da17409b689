//! The names of classes, and of the arrays and columns that hold them.

use std::collections::{BTreeSet, HashMap};

/// Whether an array of this name holds labels, by the usual conventions.
pub fn is_label_name(name: &str) -> bool {
    let names = ["y", "label", "labels", "target", "targets", "class", "classes"];
    name.to_ascii_lowercase().split(['_', '-']).any(|word| names.contains(&word))
}

/// The cells of a table's label column as names of classes; none if they are measurements.
pub fn class_names(cells: Vec<String>) -> Vec<String> {
    let name = |cell: String| match cell.replace(',', ".").parse::<f64>() {
        Ok(number) => (number.fract() == 0.0).then(|| number.to_string()),
        Err(_) => Some(cell),
    };
    cells.into_iter().map(name).collect::<Option<_>>().unwrap_or_default()
}

/// Numbers classes: by their place among the model's own `classes` if all are there, by their
/// names if those are numbers, and otherwise alphabetically, as Keras and torchvision do.
pub fn number_classes<'a>(
    names: &BTreeSet<&'a str>,
    classes: &[String],
) -> HashMap<&'a str, usize> {
    let by = |number: &dyn Fn(&str) -> Option<usize>| -> Option<HashMap<_, _>> {
        names.iter().map(|&name| Some((name, number(name)?))).collect()
    };
    by(&|name| classes.iter().position(|class| class == name))
        .or_else(|| by(&|name| name.parse().ok()))
        .unwrap_or_else(|| names.iter().copied().zip(0..).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_are_numbered() {
        let classes = ["dog", "bird", "cat"].map(String::from);
        assert_eq!(number_classes(&["cat", "dog"].into(), &classes)["cat"], 2);
        assert_eq!(number_classes(&["cat", "dog"].into(), &[])["cat"], 0);
        assert_eq!(number_classes(&["10", "2"].into(), &[])["10"], 10);
    }
}
