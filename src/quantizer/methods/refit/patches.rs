//! The parts of its input that a layer multiplies by its weights, as rows of real numbers.

use crate::model::numeric::Affine;
use crate::model::schema::TensorType;
use crate::model::tensor::Tensor;
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::kernels::window::Slide;
use crate::runtime::ops::{LayerKind, LayerView, Site};
use crate::support::error::{Result, ensure};

/// One sample's input to a layer. A patch runs over the taps, and in each over all channels.
pub struct Patches<'a> {
    input: &'a Tensor,
    affine: Affine,
    channels: usize,
    window: Option<Window>,
    /// The places at which the layer has an output.
    pub positions: usize,
}

struct Window {
    slides: [Slide; 2],
    /// The slides lead from the output to the input.
    transposed: bool,
}

impl<'a> Patches<'a> {
    /// `site` is the float layer; `affine` has the parameters of an integer `input`.
    pub fn new(
        site: &Site,
        view: &LayerView,
        input: &'a Tensor,
        affine: Option<Affine>,
    ) -> Result<Self> {
        let channels = view.input_channels();
        let kind = view.kind();
        let affine = affine.unwrap_or(Affine::new(1.0, 0));
        let mut positions = input.len() / channels;
        let mut window = None;
        if kind != LayerKind::Dense {
            let shape = input.shape();
            let transposed = kind == LayerKind::Transposed;
            let image = if transposed { &site.graph[view.output].shape[..] } else { shape };
            ensure!(
                shape.len() == 4 && image.len() == 4 && shape[3] == channels,
                "its input has the shape {shape:?}"
            );
            let slides = kind.slides(site, [image[1], image[2]])?;
            let found = Window { slides, transposed };
            ensure!(
                [0, 1].map(|axis| found.lengths(axis).0) == shape[1..3],
                "its input has the shape {shape:?}"
            );
            positions = shape[0] * found.lengths(0).1 * found.lengths(1).1;
            window = Some(found);
        }
        Ok(Self { input, affine, channels, window, positions })
    }

    pub fn read(&self, positions: impl Iterator<Item = usize>, rows: &mut [f32], width: usize) {
        let Affine { scale, zero_point } = self.affine;
        let real = move |code: i32| scale * (code - zero_point) as f32;
        let rows = positions.zip(rows.chunks_mut(width));
        vectorized(
            #[inline(always)]
            || match self.input.dtype() {
                TensorType::INT8 => self.gather(rows, |code: i8| real(code.into())),
                TensorType::INT16 => self.gather(rows, |code: i16| real(code.into())),
                _ => self.gather(rows, |x: f32| x),
            },
        );
    }

    #[inline(always)]
    fn gather<'r, T: bytemuck::Pod>(
        &self,
        rows: impl Iterator<Item = (usize, &'r mut [f32])>,
        real: impl Fn(T) -> f32,
    ) {
        let input: &[T] = self.input.cast();
        for (position, row) in rows {
            for (tap, row) in row.chunks_mut(self.channels).enumerate() {
                match self
                    .window
                    .as_ref()
                    .map_or(Some(position), |window| window.source(position, tap))
                {
                    Some(pixel) => {
                        let source = &input[pixel * self.channels..][..self.channels];
                        row.iter_mut().zip(source).for_each(|(to, &x)| *to = real(x));
                    }
                    None => row.fill(0.0),
                }
            }
        }
    }
}

impl Window {
    /// The lengths of the layer's input and output along an axis.
    #[inline(always)]
    fn lengths(&self, axis: usize) -> (usize, usize) {
        let Slide { input, output, .. } = self.slides[axis];
        if self.transposed { (output, input) } else { (input, output) }
    }

    /// The input pixel that a tap reads for an output pixel, if any.
    #[inline(always)]
    fn source(&self, position: usize, tap: usize) -> Option<usize> {
        let (height, down) = self.lengths(0);
        let (width, across) = self.lengths(1);
        let along = |slide: &Slide, at: usize, tap: usize| match self.transposed {
            false => slide.source(at, tap),
            true => (at + slide.pad)
                .checked_sub(tap)
                .filter(|start| start % slide.stride == 0)
                .map(|start| start / slide.stride)
                .filter(|&source| source < slide.output),
        };
        let y = along(&self.slides[0], position / across % down, tap / self.slides[1].taps)?;
        let x = along(&self.slides[1], position % across, tap % self.slides[1].taps)?;
        Some((position / (across * down) * height + y) * width + x)
    }
}
