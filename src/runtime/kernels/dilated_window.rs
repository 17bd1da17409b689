//! StableHLO's windows, which slide along every axis of a tensor that is first spread and padded.

use crate::model::tensor::Shape;
use crate::support::error::{Result, ensure};

/// How the window moves along one axis.
#[derive(Clone, Copy)]
pub struct Slide {
    pub len: usize,
    /// The distance between the tensor's elements, once spread.
    pub spread: i64,
    /// Before and after. Negative padding crops.
    pub padding: [i64; 2],
    pub taps: i64,
    pub dilation: i64,
    pub stride: i64,
}

impl Slide {
    /// How many places the window takes.
    fn stops(self) -> usize {
        let extent = |count: i64, step: i64| (i128::from(count - 1) * i128::from(step) + 1).max(0);
        let padded = extent(self.len as i64, self.spread) + i128::from(self.padding[0]);
        let slack = padded + i128::from(self.padding[1]) - extent(self.taps, self.dilation);
        let stops = (slack.div_euclid(self.stride.into()) + 1).max(0);
        stops.try_into().unwrap_or(usize::MAX)
    }

    /// The element under a tap, unless that is padding or a gap.
    fn source(self, stop: usize, tap: i64) -> Option<usize> {
        let at = stop as i64 * self.stride + tap * self.dilation - self.padding[0];
        let index = usize::try_from(at / self.spread).ok()?;
        (at % self.spread == 0 && index < self.len).then_some(index)
    }
}

pub struct DilatedWindow(Vec<Slide>);

impl DilatedWindow {
    pub fn new(axes: Vec<Slide>) -> Result<Self> {
        /// Keeps every position within 64 bits.
        const MOST: i64 = 1 << 30;
        for Slide { spread, padding, taps, dilation, stride, .. } in &axes {
            ensure!(
                [spread, taps, dilation, stride].iter().all(|n| (1..=MOST).contains(*n))
                    && padding.iter().all(|n| (-MOST..=MOST).contains(n)),
                "a window of {taps} cannot have stride {stride}, dilations {spread} and \
                 {dilation}, and padding {padding:?}"
            );
        }
        Ok(Self(axes))
    }

    pub fn output_shape(&self) -> Shape {
        self.0.iter().map(|axis| axis.stops()).collect()
    }

    /// The number of elements under the window.
    pub fn taps(&self) -> i64 {
        self.0.iter().fold(1, |count, axis| count.saturating_mul(axis.taps))
    }

    /// Writes the element under one tap at each stop, or `filler`, which is one element long.
    pub fn read(&self, tap: i64, input: &[u8], filler: &[u8], output: &mut [u8]) {
        output.chunks_exact_mut(filler.len()).for_each(|element| element.copy_from_slice(filler));
        if !input.is_empty() && !output.is_empty() {
            copy(&self.0, tap, input, output);
        }
    }
}

fn copy(axes: &[Slide], tap: i64, input: &[u8], output: &mut [u8]) {
    let [axis, inner @ ..] = axes else { return output.copy_from_slice(input) };
    let from = input.len() / axis.len;
    let to = output.len() / axis.stops();
    for (stop, row) in output.chunks_exact_mut(to).enumerate() {
        if let Some(index) = axis.source(stop, tap % axis.taps) {
            copy(inner, tap / axis.taps, &input[index * from..][..from], row);
        }
    }
}
