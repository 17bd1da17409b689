//! Operators with weights.
//!
//! Each operator says how its shapes make a [`Geometry`](crate::runtime::kernels::filter::Geometry). The
//! forms that weights and activations can take are common to all of them, and are in `numerics`.

mod conv;
mod dense;
mod lookup;
mod numerics;
mod product;
mod support;
mod transposed;
mod violations;

pub use transposed::replace_transpose_conv_bias;

use super::{Descriptor, Layer, LayerForm, LayerKind, Operands, Scales, Site, Version, v};
use crate::model::numeric::Range;
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::ops::class::Class;
use crate::runtime::target::Backends;

const fn layer(kind: LayerKind, runs: fn(&Site, LayerForm) -> Backends) -> Layer {
    match kind {
        LayerKind::Transposed => Layer { kind, input: 2, weights: 1, bias: Some(3), runs },
        LayerKind::MatMul | LayerKind::Table => {
            Layer { kind, input: 0, weights: 1, bias: None, runs }
        }
        _ => Layer { kind, input: 0, weights: 1, bias: Some(2), runs },
    }
}

const DENSE: Layer = layer(LayerKind::Dense, support::dense);
const CONV: Layer = layer(LayerKind::Conv, support::conv);
const DEPTHWISE: Layer = layer(LayerKind::Depthwise, support::depthwise);
const TRANSPOSED: Layer = layer(LayerKind::Transposed, support::transposed);
const MATMUL: Layer = layer(LayerKind::MatMul, support::matmul);
const TABLE: Layer = layer(LayerKind::Table, support::table);

/// `descriptor` with what all layers share, given the versions of its int8 and int16 forms.
const fn weighted(
    descriptor: Descriptor,
    layer: Layer,
    int8: Version,
    int16: Version,
) -> Descriptor {
    descriptor
        .layer(layer)
        .float(Backends::CPU)
        .int8(Backends::ALL, int8)
        .int16(Backends::ALL, int16)
        .refusals(support::refusals)
        .form_version(support::version)
        .violations(violations::violations)
}

#[rustfmt::skip]
pub const OPERATORS: &[Descriptor] = &[
    weighted(Descriptor::new(Op::FULLY_CONNECTED, dense::fully_connected).class(Class::TAKES_ACTIVATION), DENSE, v(4, 1, 14), v(7, 2, 3)),
    weighted(Descriptor::new(Op::CONV_2D, conv::conv_2d).class(Class::TAKES_ACTIVATION), CONV, v(3, 1, 14), v(4, 2, 3)),
    weighted(Descriptor::new(Op::DEPTHWISE_CONV_2D, conv::depthwise).class(Class::TAKES_ACTIVATION), DEPTHWISE, v(3, 1, 14), v(5, 2, 3)),
    weighted(Descriptor::new(Op::TRANSPOSE_CONV, transposed::transpose_conv).class(Class::TAKES_ACTIVATION), TRANSPOSED, v(2, 2, 2), v(2, 2, 2))
        .data(Operands::At(&[2])),
    weighted(Descriptor::new(Op::BATCH_MATMUL, dense::batch_matmul), MATMUL, v(2, 2, 3), v(3, 2, 4))
        .data(Operands::At(&[0, 1])),
    weighted(Descriptor::new(Op::EMBEDDING_LOOKUP, lookup::prepare), TABLE, Version::FIRST, Version::FIRST)
        .data(Operands::At(&[1]))
        .scales(Scales::Selected)
        .int8(Backends::CPU, Version::FIRST)
        .int16(Backends::NONE, Version::FIRST),
    Descriptor::new(Op::CONV_3D, conv::conv_3d).form_version(|_| v(1, 2, 5)),
    Descriptor::new(Op::CONV_3D_TRANSPOSE, transposed::conv_3d_transpose)
        .data(Operands::At(&[2]))
        .form_version(|_| v(1, 2, 6)),
    Descriptor::new(Op::CUSTOM, transposed::transpose_conv_bias)
        .custom(transposed::MEDIAPIPE_NAME)
        .float(Backends::XNNPACK),
];

/// The bounds of a node's fused activation. LiteRT's convolutions and pools ignore one that is not
/// a clamp.
pub fn clamp_of(site: &Site) -> Range {
    super::activation_bounds(site.node.activation()).unwrap_or(Range::ALL)
}
