//! CONV_2D, DEPTHWISE_CONV_2D and CONV_3D.

use smallvec::smallvec;

use super::product::{Problem, Product, Shapes, axes};
use super::{CONV, DEPTHWISE};
use crate::model::schema::Conv3DOptions;
use crate::runtime::kernels::filter::Geometry;
use crate::runtime::kernels::window::Slide;
use crate::runtime::ops::layer::Stepping;
use crate::runtime::ops::{Kernel, Layer, LayerKind, Site, single};
use crate::support::error::{Result, ensure, unsupported};

pub fn conv_2d(site: &Site) -> Result<Kernel> {
    planar(site, CONV)
}

pub fn depthwise(site: &Site) -> Result<Kernel> {
    planar(site, DEPTHWISE)
}

fn planar(site: &Site, layer: Layer) -> Result<Kernel> {
    let stepping = layer.kind.stepping(site);
    let by_output = layer.kind == LayerKind::Conv;
    let product = Product::new(site, layer, move |&Shapes { input, weights, .. }| {
        let [batch, height, width, inputs] = axes("input", input)?;
        let [first, rows, columns, last] = axes("filter", weights)?;
        // The depth multiplier follows from the shapes. Runtimes ignore the option.
        let (outputs, group) = if by_output { (first, last) } else { (last, first) };
        ensure!(
            (by_output || group == 1)
                && inputs.is_multiple_of(group)
                && outputs.is_multiple_of(inputs / group),
            "a filter of shape {weights:?} does not fit {inputs} input channels"
        );
        let [down, across] = stepping.slides([height, width], [rows, columns])?;
        let slides = [Slide::pointwise(1), down, across];
        Ok(Problem {
            geometry: Geometry { batch, slides, inputs, outputs, transposed: false },
            by_output,
            output: smallvec![batch, down.output, across.output, outputs],
        })
    })?;
    single(move |inputs, pool| product.run(inputs, pool))
}

/// The options of a convolution over volumes, which takes only floats.
pub fn volume_stepping(site: &Site) -> Result<Stepping<3>> {
    if !site.input(1)?.is_float() {
        return Err(unsupported!("there is no kernel for {} weights", site.input(1)?.dtype));
    }
    let o: Conv3DOptions = site.options();
    Ok(Stepping {
        padding: o.padding,
        strides: [o.stride_d, o.stride_h, o.stride_w],
        dilations: [o.dilation_d_factor, o.dilation_h_factor, o.dilation_w_factor],
    })
}

pub fn conv_3d(site: &Site) -> Result<Kernel> {
    let stepping = volume_stepping(site)?;
    let product = Product::new(site, CONV, move |&Shapes { input, weights, .. }| {
        let [batch, depth, height, width, inputs] = axes("input", input)?;
        let [layers, rows, columns, channels, outputs] = axes("filter", weights)?;
        ensure!(
            channels == inputs,
            "a filter of shape {weights:?} does not fit {inputs} input channels"
        );
        let slides = stepping.slides([depth, height, width], [layers, rows, columns])?;
        Ok(Problem {
            geometry: Geometry { batch, slides, inputs, outputs, transposed: false },
            by_output: false,
            output: smallvec![batch, slides[0].output, slides[1].output, slides[2].output, outputs],
        })
    })?;
    single(move |inputs, pool| product.run(inputs, pool))
}
