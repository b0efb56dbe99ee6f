//! The cases of `tilegrad bench`, under criterion: `cargo bench --bench cases -- gpu/matmul`.

#[path = "../src/bin/tilegrad/bench/cases/mod.rs"]
#[expect(dead_code, reason = "criterion has its own measures of work and warm-up")]
mod cases;

use std::time::Duration;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use tilegrad::Device;

use cases::{Case, DEFAULT_CASES};

fn every_case(criterion: &mut Criterion) {
    let gpu = Device::gpu().unwrap_or_else(|error| panic!("{error}"));
    for (kind, device) in [("gpu", gpu), ("cpu", Device::cpu())] {
        let mut group = criterion.benchmark_group(kind);
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(2));
        for case in DEFAULT_CASES.map(|name| name.parse::<Case>().unwrap()) {
            // Set up on first use, so that a case that is filtered out costs nothing.
            let mut ready = None;
            group.bench_function(&case.name, |bencher| {
                let ready = ready.get_or_insert_with(|| case.prepare(&device).unwrap());
                bencher.iter(|| ready.run().unwrap());
            });
        }
    }
}

criterion_group!(benches, every_case);
criterion_main!(benches);
