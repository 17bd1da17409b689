//! Finds the fewest promotions that meet a demand, in few measurements.
//!
//! Each guess takes the error to fall as the estimates do, from the last count that was measured.

/// When to stop, once some count meets the demand.
#[derive(Clone, Copy)]
pub struct Patience {
    /// What the measurements from then on may cost in all.
    pub cost: f64,
    /// A surplus of at most this much is close enough.
    pub close_db: f64,
}

pub struct Bisection<'a> {
    /// The estimated noise for each count of promotions, from none to all.
    noise: &'a [f64],
    patience: Patience,
    /// The most promotions that are known to miss, and the fewest that are known to do.
    too_few: usize,
    enough: Option<usize>,
    last: usize,
    last_shortfall: f64,
    misses: f64,
    cost: f64,
}

impl<'a> Bisection<'a> {
    /// `shortfall` is that without any promotion.
    pub fn new(noise: &'a [f64], shortfall: f64, patience: Patience) -> Self {
        Self {
            noise,
            patience,
            too_few: 0,
            enough: None,
            last: 0,
            last_shortfall: shortfall,
            misses: 0.0,
            cost: 0.0,
        }
    }

    /// The count to measure next, if any is worth it.
    pub fn guess(&self) -> Option<usize> {
        let upper = self.enough.unwrap_or(self.noise.len());
        let is_close = (-self.patience.close_db..=0.0).contains(&self.last_shortfall);
        if upper - self.too_few <= 1 || is_close || self.cost >= self.patience.cost {
            return None;
        }
        let mut aim = self.last_shortfall + self.patience.close_db / 2.0;
        let mut inset = 1;
        match self.enough {
            // Aim further with each miss, as the estimates are evidently too hopeful.
            None => aim += self.misses * self.misses / 2.0,
            // Once the answer is bracketed, a guess must shrink the bracket by a quarter.
            Some(_) => inset = (upper - self.too_few).div_ceil(4),
        }
        let wanted = self.noise[self.last] * 10_f64.powf(-aim / 10.0);
        let count = self.noise.partition_point(|&noise| noise > wanted);
        Some(count.clamp(self.too_few + inset, upper - inset))
    }

    /// Notes a measurement, and says whether it is the best so far. If all promotions together
    /// miss the demand, they are the best.
    pub fn record(&mut self, count: usize, shortfall: f64, cost: f64) -> bool {
        self.last = count;
        self.last_shortfall = shortfall;
        if shortfall > 0.0 {
            self.too_few = count;
            self.misses += 1.0;
        }
        let is_best = shortfall <= 0.0 || count + 1 == self.noise.len();
        if is_best {
            self.enough = Some(count);
        }
        if self.enough.is_some() {
            self.cost += cost;
        }
        is_best
    }
}

#[test]
fn the_fewest_promotions_are_found() {
    // Each of 40 promotions is estimated to gain 1 dB.
    let noise = Vec::from_iter((0..=40).map(|count| 10_f64.powf(-f64::from(count) / 10.0)));
    type Shortfall = fn(f64) -> f64;
    let cases: [(Shortfall, usize, usize); 5] = [
        (|count| 9.6 - count, 10, 1),
        (|count| 9.9 - count / 2.0, 20, 6),
        (|count| 10.0 - 3.0 * count, 4, 6),
        (|count| if count < 33.0 { 1.0 } else { -5.0 }, 33, 14),
        (|count| 50.0 - count, 40, 1),
    ];
    for (case, (shortfall, expected, most_measurements)) in cases.into_iter().enumerate() {
        let mut bisection =
            Bisection::new(&noise, shortfall(0.0), Patience { cost: 9.0, close_db: 0.5 });
        let mut best = None;
        let mut measurements = 0;
        while let Some(count) = bisection.guess() {
            measurements += 1;
            if bisection.record(count, shortfall(count as f64), 1.0) {
                best = Some(count);
            }
        }
        assert_eq!(best, Some(expected), "case {case}");
        assert!(measurements <= most_measurements, "case {case}: {measurements}");
    }
}
