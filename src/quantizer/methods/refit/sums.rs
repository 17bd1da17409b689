//! The sums of products of a layer's inputs and wanted outputs: its normal equations.

use ndarray::{Array1, Array2, Array3, ArrayView2, Axis, s};
use rayon::prelude::*;

use crate::runtime::kernels::linalg::{gram, multiply_add};
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::LayerView;

pub struct Sums {
    view: LayerView,
    pub count: usize,
    /// Of whole patches, and of outputs.
    inputs: Array1<f32>,
    outputs: Array1<f32>,
    products: Layout,
}

enum Layout {
    /// For each group, of inputs with inputs and of outputs with inputs.
    Grouped(Vec<[Array2<f32>; 2]>),
    /// For each tap and then the output, with each earlier tap, for all channels side by side.
    Depthwise(Array3<f32>),
}

/// The mean products of one group, about the means if those are given.
pub struct Products {
    /// Of inputs with inputs. Only the lower triangle counts.
    pub inputs: Array2<f32>,
    /// Of outputs with inputs.
    pub cross: Array2<f32>,
}

/// The means of one group, which are zero unless its products are centred.
pub struct Means {
    pub inputs: Array1<f32>,
    pub outputs: Array1<f32>,
}

/// The moments of all users of one weight. Each has its own bias, and so its own means.
#[derive(Default)]
pub struct PooledMoments {
    pub count: usize,
    /// For each group.
    pub products: Vec<Products>,
    /// For each user, and each group.
    pub means: Vec<Vec<Means>>,
}

impl PooledMoments {
    pub fn add(&mut self, sums: Sums, centred: bool) {
        self.count += sums.count;
        let share = sums.count as f32 / self.count as f32;
        let (products, means) = sums.into_moments(centred);
        self.means.push(means);
        if self.products.is_empty() {
            self.products = products;
            return;
        }
        for (all, one) in self.products.iter_mut().zip(products) {
            let blend = |all: &mut f32, one: &f32| *all += share * (one - *all);
            all.inputs.zip_mut_with(&one.inputs, blend);
            all.cross.zip_mut_with(&one.cross, blend);
        }
    }
}

impl Sums {
    pub fn new(view: &LayerView, has_outputs: bool) -> Self {
        let columns = view.columns();
        let rows = if has_outputs { view.rows } else { 0 };
        let products = match view.depth == 1 && view.rows == view.groups {
            true => Layout::Depthwise(Array3::zeros((view.taps + 1, view.taps, view.groups))),
            false => {
                let zeros =
                    |_| [columns, rows / view.groups].map(|rows| Array2::zeros((rows, columns)));
                Layout::Grouped((0..view.groups).map(zeros).collect())
            }
        };
        Self {
            view: *view,
            count: 0,
            inputs: Array1::zeros(columns * view.groups),
            outputs: Array1::zeros(rows),
            products,
        }
    }

    /// Both are in standard layout. `outputs` has no columns if there is nothing to aim at.
    pub fn add(&mut self, patches: ArrayView2<f32>, outputs: ArrayView2<f32>) {
        let LayerView { taps, depth, groups, .. } = self.view;
        self.count += patches.nrows();
        self.inputs += &patches.sum_axis(Axis(0));
        self.outputs += &outputs.sum_axis(Axis(0));
        match &mut self.products {
            Layout::Depthwise(sums) => add_depthwise(sums, patches, outputs),
            Layout::Grouped(sums) => {
                sums.par_iter_mut().enumerate().for_each(|(group, [inputs, cross])| {
                    let own = (groups > 1).then(|| {
                        let column = |at: usize| (at / depth * groups + group) * depth + at % depth;
                        Array2::from_shape_fn((patches.nrows(), taps * depth), |(row, at)| {
                            patches[[row, column(at)]]
                        })
                    });
                    let patches = own.as_ref().map_or(patches.view(), |own| own.view());
                    let rows = cross.nrows();
                    let outputs = outputs.slice(s![.., group * rows..(group + 1) * rows]);
                    rayon::join(
                        || gram(inputs.view_mut(), patches),
                        || multiply_add(cross.view_mut(), 1.0, outputs.t(), patches),
                    );
                })
            }
        }
    }

    /// The moments of each group, about the means if `centred`.
    fn into_moments(self, centred: bool) -> (Vec<Products>, Vec<Means>) {
        let LayerView { taps, depth, groups, .. } = self.view;
        let products = match self.products {
            Layout::Grouped(products) => products,
            Layout::Depthwise(sums) => {
                let end = taps + usize::from(!self.outputs.is_empty());
                let of = |channel| {
                    [0..taps, taps..end].map(|rows| sums.slice(s![rows, .., channel]).to_owned())
                };
                (0..groups).map(of).collect()
            }
        };
        let share = 1.0 / self.count as f32;
        let mean = if centred { share } else { 0.0 };
        let moments = |(group, [mut inputs, mut cross]): (usize, [Array2<f32>; 2])| {
            let column = |at: usize| (at / depth * groups + group) * depth + at % depth;
            let input_means =
                Array1::from_shape_fn(taps * depth, |at| self.inputs[column(at)] * mean);
            let output_means =
                &self.outputs.slice(s![group * cross.nrows()..(group + 1) * cross.nrows()]) * mean;
            for (sums, means) in [(&mut inputs, &input_means), (&mut cross, &output_means)] {
                for (mut row, mean) in sums.rows_mut().into_iter().zip(means) {
                    row.zip_mut_with(&input_means, |sum, other| *sum = *sum * share - mean * other);
                }
            }
            (Products { inputs, cross }, Means { inputs: input_means, outputs: output_means })
        };
        products.into_iter().enumerate().map(moments).unzip()
    }
}

fn add_depthwise(sums: &mut Array3<f32>, patches: ArrayView2<f32>, outputs: ArrayView2<f32>) {
    const ROWS: usize = 4;
    let (_, taps, channels) = sums.dim();
    let (Some(sums), Some(inputs), Some(outputs)) =
        (sums.as_slice_mut(), patches.as_slice(), outputs.as_slice())
    else {
        unreachable!("the arrays are in standard layout");
    };
    let count = patches.nrows();
    let zeros = vec![0.0; channels];
    let tap = |row: usize, tap: usize| match (row < count, tap < taps) {
        (true, true) => &inputs[(row * taps + tap) * channels..][..channels],
        (true, false) => &outputs[row * channels..][..channels],
        (false, _) => &zeros[..channels],
    };
    let firsts = sums.par_chunks_mut(taps * channels).take(taps + usize::from(!outputs.is_empty()));
    firsts.enumerate().with_max_len(1).for_each(|(first, sums)| {
        vectorized(
            #[inline(always)]
            || {
                for row in (0..count).step_by(ROWS) {
                    let a: [_; ROWS] = std::array::from_fn(|i| tap(row + i, first));
                    for (second, sums) in
                        sums.chunks_exact_mut(channels).enumerate().take(first + 1)
                    {
                        let b: [_; ROWS] = std::array::from_fn(|i| tap(row + i, second));
                        for c in 0..channels {
                            sums[c] += a[0][c] * b[0][c]
                                + a[1][c] * b[1][c]
                                + (a[2][c] * b[2][c] + a[3][c] * b[3][c]);
                        }
                    }
                }
            },
        );
    });
}
