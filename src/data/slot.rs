//! What one input of a model takes, and how an array is cut into samples that fill it.

use std::fmt::{self, Display};

use super::Normalization;
use crate::model::numeric::Affine;
use crate::model::schema::TensorType;
use crate::model::tensor::{Shape, element_count};
use crate::support::error::{Error, Result, ensure, invalid};

#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub name: String,
    pub dtype: TensorType,
    pub shape: Shape,
    /// The axes that may have any length.
    pub open: Vec<usize>,
    pub affine: Option<Affine>,
    /// What the model's metadata says of pixels.
    pub normalization: Option<Normalization>,
    /// What the model's metadata says of sound, in hertz.
    pub sample_rate: Option<u32>,
}

/// An array seen as `count` samples of one shape.
#[derive(Debug, PartialEq)]
pub struct Cut {
    pub count: usize,
    pub shape: Shape,
}

impl Slot {
    pub fn is_open(&self, axis: usize) -> bool {
        self.open.contains(&axis)
    }

    /// Whether the input stands for real numbers, and not for plain integers.
    pub fn is_real(&self) -> bool {
        self.affine.is_some() || self.dtype.is_float()
    }

    fn takes(&self, shape: &[usize]) -> bool {
        let fits = |axis: usize| shape[axis] == self.shape[axis] || self.is_open(axis);
        shape.len() == self.shape.len() && (0..shape.len()).all(fits)
    }

    /// The shape that `shape` has as exactly one sample. No reading here reorders elements.
    pub fn one(&self, shape: &[usize]) -> Option<Shape> {
        let batched: Shape = [1].iter().chain(shape).copied().collect();
        let with_channel: Shape = batched.iter().chain(&[1]).copied().collect();
        let exact = [shape, &batched, &with_channel].into_iter().find(|shape| self.takes(shape));
        let given = squeezed(shape);
        let wanted = squeezed(&self.shape);
        let flattened = (given.len() == 1 || wanted.len() == 1)
            && element_count(shape) == element_count(&self.shape);
        exact
            .map(Shape::from)
            .or_else(|| (given == wanted || flattened).then(|| self.shape.clone()))
    }

    /// Cuts an array that has a leading axis of samples, or is a single sample.
    pub fn cut(&self, shape: &[usize]) -> Result<Cut> {
        ensure!(element_count(shape) > 0, "it has the shape {shape:?}, and so no samples");
        let single = || self.one(shape).map(|shape| Cut { count: 1, shape });
        let stacked = || {
            let (&count, rest) = shape.split_first()?;
            Some(Cut { count, shape: self.one(rest)? })
        };
        // An array with fewer axes than the input has lost its batch axis, and a lone open axis
        // is a length. Neither has an axis of samples, if it can be read without one.
        let is_single = shape.len() < self.shape.len() || (shape.len() == 1 && self.is_open(0));
        if is_single { single().or_else(stacked) } else { stacked().or_else(single) }
            .ok_or_else(|| self.misfit(shape))
    }

    /// This slot for one row of its batch, if it insists on a batch of several.
    pub fn row(&self) -> Option<(usize, Self)> {
        let batch = *self.shape.first().filter(|&&batch| batch > 1 && !self.is_open(0))?;
        let mut row = self.clone();
        row.shape[0] = 1;
        (self.shape.len() > 1).then_some((batch, row))
    }

    pub fn misfit(&self, shape: &[usize]) -> Error {
        let sorted = |shape: &[usize]| {
            let mut axes = squeezed(shape);
            axes.sort_unstable();
            axes
        };
        let mut readings = [shape, shape.get(1..).unwrap_or_default()].into_iter();
        let hint = match readings.any(|reading| sorted(reading) == sorted(&self.shape)) {
            true => "; the data looks transposed, as with channels first against channels last",
            false => ", alone or stacked along a first axis",
        };
        invalid!("it has the shape {shape:?}, but {self}{hint}")
    }
}

fn squeezed(shape: &[usize]) -> Shape {
    shape.iter().copied().filter(|&axis| axis != 1).collect()
}

impl Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |(axis, len): (usize, &usize)| match self.is_open(axis) {
            true => "?".to_owned(),
            false => len.to_string(),
        };
        let axes: Vec<_> = self.shape.iter().enumerate().map(show).collect();
        write!(f, "the input `{}` takes [{}]", self.name, axes.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(shape: &[usize], open: &[usize]) -> Slot {
        Slot { shape: shape.into(), open: open.to_vec(), ..Slot::default() }
    }

    #[test]
    fn arrays_are_cut_into_samples() {
        let image = slot(&[1, 4, 5, 1], &[]);
        let cases: [(&Slot, &[usize], usize, &[usize]); 12] = [
            (&image, &[7, 1, 4, 5, 1], 7, &[1, 4, 5, 1]),
            (&image, &[7, 4, 5, 1], 7, &[1, 4, 5, 1]),
            (&image, &[7, 4, 5], 7, &[1, 4, 5, 1]),
            (&image, &[7, 20], 7, &[1, 4, 5, 1]),
            (&image, &[4, 5], 1, &[1, 4, 5, 1]),
            (&slot(&[1, 6], &[0]), &[7, 6], 7, &[1, 6]),
            (&slot(&[1, 6], &[0]), &[7, 4, 6], 7, &[4, 6]),
            (&slot(&[1, 1], &[0, 1]), &[7, 9], 7, &[1, 9]),
            (&slot(&[1, 1], &[1]), &[9], 1, &[1, 9]),
            (&slot(&[1], &[0]), &[9], 1, &[9]),
            (&slot(&[1], &[]), &[9], 9, &[1]),
            (&slot(&[], &[]), &[9], 9, &[]),
        ];
        for (slot, given, count, shape) in cases {
            assert_eq!(slot.cut(given).unwrap(), Cut { count, shape: shape.into() }, "{given:?}");
        }
    }

    #[test]
    fn transposed_data_is_named() {
        let error = slot(&[1, 8, 8, 3], &[]).cut(&[5, 3, 8, 8]).unwrap_err();
        assert!(error.to_string().contains("transposed"), "{error}");
    }
}
