//! Seeded ways to pick some of many indices. All give them in rising order.

/// `count` indices spread evenly over `0..len`, or all of them.
pub fn spread(len: usize, count: usize) -> Vec<usize> {
    let count = count.min(len);
    (0..count).map(|i| ((2 * i + 1) as u128 * len as u128 / (2 * count) as u128) as usize).collect()
}

/// At most `count` of `items`, spread evenly.
pub fn spread_over<T: Copy>(items: &[T], count: usize) -> Vec<T> {
    spread(items.len(), count).into_iter().map(|at| items[at]).collect()
}

/// One index from each of `count` equal stretches of `0..len`. Unlike [`spread`], it cannot fall in
/// step with data that repeats.
pub fn stratified(len: usize, count: usize, seed: u64) -> impl Iterator<Item = usize> {
    let count = count.min(len);
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(move |i| rng.usize(i * len / count..(i + 1) * len / count))
}

#[test]
fn strata_do_not_alias() {
    let classes = std::collections::HashSet::<_>::from_iter(stratified(600, 100, 0).map(|i| i % 6));
    assert_eq!(classes.len(), 6);
}
