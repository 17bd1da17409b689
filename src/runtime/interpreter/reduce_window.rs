//! STABLEHLO_REDUCE_WINDOW, which JAX emits for the pools that TFLite has no operator for.
//!
//! Its body combines two scalars by elementwise operators, so it can combine whole tensors as well.
//! It is called once for each tap of the window.

use super::{Program, Worker};
use crate::model::ir::{GraphId, Node};
use crate::model::schema::BuiltinOptions2;
use crate::model::tensor::Tensor;
use crate::runtime::kernels::dilated_window::{DilatedWindow, Slide};
use crate::runtime::ops::Inputs;
use crate::support::error::{Result, ensure, invalid};

impl Program {
    pub(super) fn reduce_window(
        &self,
        worker: &mut Worker,
        node: &Node,
        body: GraphId,
        inputs: &Inputs,
    ) -> Result<Vec<Tensor>> {
        let input = inputs.get(0)?;
        let start = inputs.get(1)?;
        ensure!(
            start.dtype() == input.dtype() && start.len() == 1 && start.dtype().bits() >= Some(8),
            "cannot reduce {input:?} starting from {start:?}"
        );
        let window = window(node, input.shape())?;
        let shape = window.output_shape();
        let under = |worker: &mut Worker, tap: i64, input: &[u8]| -> Result<Tensor> {
            let mut tensor = worker.pool.tensor(start.dtype(), &shape)?;
            window.read(tap, input, start.bytes(), tensor.bytes_mut());
            Ok(tensor)
        };
        let mut state = vec![under(worker, 0, &[])?];
        for tap in 0..window.taps() {
            state.push(under(worker, tap, input.bytes())?);
            // Runtimes read the body rather than run it, so its values are not for observers.
            state = self.call(worker, body, state, &mut ())?;
        }
        Ok(state)
    }
}

fn window(node: &Node, shape: &[usize]) -> Result<DilatedWindow> {
    let Some(BuiltinOptions2::StablehloReduceWindowOptions(options)) = node.options_2.as_deref()
    else {
        return Err(invalid!("its options describe no window"));
    };
    let slide = |(axis, &len): (usize, &usize)| {
        let or = |values: &[i64], index: usize, default: i64| match values {
            [] => Some(default),
            _ => values.get(index).copied(),
        };
        Some(Slide {
            len,
            spread: or(&options.base_dilations, axis, 1)?,
            padding: [or(&options.padding, 2 * axis, 0)?, or(&options.padding, 2 * axis + 1, 0)?],
            taps: *options.window_dimensions.get(axis)?,
            dilation: or(&options.window_dilations, axis, 1)?,
            stride: or(&options.window_strides, axis, 1)?,
        })
    };
    let axes = shape.iter().enumerate().map(slide).collect::<Option<_>>();
    DilatedWindow::new(axes.ok_or_else(|| invalid!("its window does not fit the shape {shape:?}"))?)
}
