//! Decimals, dates and packed cells, by example and against simpler models.

mod decimal;
mod forms;

/// Runs `check` many times. Set `WASMGRID_SEED` to repeat a run.
fn for_random_cases(mut check: impl FnMut(&mut fastrand::Rng)) {
    let seed = std::env::var("WASMGRID_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("WASMGRID_SEED={seed}");
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..5000).for_each(|_| check(&mut rng));
}
