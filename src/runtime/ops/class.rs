//! The kinds of behaviour that operators share, by which the quantizer treats them alike.

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Class: u8 {
        /// A nonlinearity of neural networks. Signal processing also uses RELU, which is left out.
        const ACTIVATION = 1;
        /// Every runtime applies an activation that is fused into it.
        const TAKES_ACTIVATION = 2;
        /// Its largest inputs decide its result, so clipping would tie them.
        const RANKS = 4;
        /// It picks among its inputs by their order, which any rounding can flip.
        const CHOOSES = 8;
        /// It changes the shape, and neither the elements nor their order.
        const RESHAPES = 16;
    }
}

/// How noise in an input reaches the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoiseGain {
    /// By the rule for its scales: unchanged if it selects, and otherwise in proportion.
    ByScales,
    Unit,
    /// Multiplied by the other input.
    Product,
    /// Averaged over several elements.
    Average,
    /// Several input elements count for each one of the output, or the reverse.
    Sum,
    Sigmoid,
    Tanh,
    /// As much as passes of the signal.
    Rectifier,
}

/// The inputs whose channels, if all were scaled alike, would scale the output's in the same way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Commutes {
    None,
    First,
    All,
    /// Either factor, but not both.
    OneFactor,
    /// All, unless it joins along the channels.
    Concatenation,
    /// The first, unless it reduces the channels.
    Reduction,
    /// The first, if the fill is neutral and the channels keep their places.
    Padding,
}
