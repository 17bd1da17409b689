//! The geometry of a window that slides over an image.

use std::ops::Range;

use crate::support::error::{Result, ensure};

/// One spatial axis of a convolution or a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first input element.
    pub pad: usize,
}

impl Slide {
    /// With `same`, the input is padded so that there is one output for each stride.
    pub fn new(input: usize, taps: usize, stride: i32, dilation: i32, same: bool) -> Result<Self> {
        ensure!(
            (1..=i32::MAX as usize).contains(&taps) && stride > 0 && dilation > 0,
            "a window of {taps} with stride {stride} and dilation {dilation} is impossible"
        );
        let stride = stride as usize;
        let dilation = dilation as usize;
        let span = (taps - 1) * dilation + 1;
        let output = if same { input } else { (input + 1).saturating_sub(span) }.div_ceil(stride);
        let pad = (output.saturating_sub(1) * stride + span).saturating_sub(input) / 2;
        Ok(Self { input, output, taps, stride, dilation, pad: if same { pad } else { 0 } })
    }

    /// A window of one element that visits each of `len`.
    pub fn pointwise(len: usize) -> Self {
        Self { input: len, output: len, taps: 1, stride: 1, dilation: 1, pad: 0 }
    }

    /// The positions that one window spreads over.
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// The positions that all windows spread over, padding included.
    pub fn reach(&self) -> usize {
        self.output.saturating_sub(1) * self.stride + self.span()
    }

    /// The input position that `tap` reads for `output`, unless it falls in the padding.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.pad)
            .filter(|&at| at < self.input)
    }

    /// The taps that fall inside the input for `output`.
    #[inline(always)]
    pub fn taps_inside(&self, output: usize) -> Range<usize> {
        let start = output * self.stride;
        let first = self.pad.saturating_sub(start).div_ceil(self.dilation);
        let end =
            (self.input + self.pad).saturating_sub(start).div_ceil(self.dilation).min(self.taps);
        first.min(end)..end
    }
}
