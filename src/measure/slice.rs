//! Some positions along one axis of an output, such as the scores beside a detector's boxes.

use std::ops::Range;

use super::metrics::Deviation;

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    /// The elements of the axis and of all axes after it.
    period: usize,
    /// The elements that belong to the slice, within each period.
    runs: Vec<Range<usize>>,
}

impl Slice {
    /// `positions` rise along an axis of `len`, each step of which spans `stride` elements.
    pub fn new(len: usize, stride: usize, positions: impl IntoIterator<Item = usize>) -> Self {
        let mut runs = Vec::<Range<usize>>::new();
        for start in positions.into_iter().map(|position| position * stride) {
            match runs.last_mut() {
                Some(last) if last.end == start => last.end += stride,
                _ => runs.push(start..start + stride),
            }
        }
        Self { period: len * stride, runs }
    }

    /// The elements that belong to the slice, in a tensor of `len`. None do if it has another layout.
    pub fn runs(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let periods =
            if len > 0 && len.is_multiple_of(self.period) { len / self.period } else { 0 };
        (0..periods).flat_map(move |period| {
            let start = period * self.period;
            self.runs.iter().map(move |run| start + run.start..start + run.end)
        })
    }

    pub fn deviation(&self, reference: &[f32], candidate: &[f32]) -> Deviation {
        let between =
            |run: Range<usize>| Deviation::between(&reference[run.clone()], &candidate[run]);
        self.runs(reference.len()).map(between).sum()
    }
}

#[test]
fn a_slice_repeats_along_the_outer_axes() {
    let slice = Slice::new(4, 2, [0, 1, 3]);
    assert_eq!(Vec::from_iter(slice.runs(16)), [0..4, 6..8, 8..12, 14..16]);
    assert_eq!(slice.runs(12).count(), 0);
}
